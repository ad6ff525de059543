"""Routes for what can be run: agents, graphs, flows and tools."""

import asyncio
import re
from typing import Any

from fastapi import APIRouter, Request, Response

from salvor_core import Agent, Graph, InvalidGraph, InvalidValue, Json, Runtime, canonical_json
from salvor_core.toolkit import brief, present, unpack

from . import replies
from .control import Server
from .wire import Refused, read_bytes, reply

router = APIRouter(tags=["catalog"])


def _object_with(*keys: str) -> dict[str, Json]:
    return {"application/json": {"schema": {"type": "object", "required": keys}}}


_TOML = {"application/toml": {"schema": {"type": "string"}}}
_DEFINITION = {"requestBody": {"required": True, "content": _object_with("model") | _TOML}}
_DOCUMENT = {"requestBody": {"required": True, "content": _object_with("schema_version", "nodes")}}
_ANYTHING: Json = {"requestBody": {"content": {"application/json": {"schema": {}}}}}


@router.post(
    "/agents", status_code=201, response_model=replies.AgentRegistered, openapi_extra=_DEFINITION
)
async def register_agent(server: Server, request: Request) -> Response:
    """Register the text of an agent file."""
    content_type = request.headers.get("content-type", "").lower()
    format = next((name for name in ("toml", "json") if name in content_type), None)
    if format is None:
        raise InvalidValue("Send the definition as application/toml or application/json.")
    agent, created = await server.registry.register(format, await read_bytes(request))
    return reply({"agent": agent.hash, "created": created}, 201)


@router.get("/agents", response_model=replies.Agents)
async def list_agents(server: Server) -> Response:
    await server.registry.refresh()
    agents = {(a.hash, a.name or ""): a for _, a in server.runtime.catalog.agents()}
    return reply({"agents": [_named(agents[key]) for key in sorted(agents)]})


@router.get("/agents/{agent:path}", response_model=replies.AgentText)
async def get_agent(server: Server, agent: str) -> Response:
    """The text that was registered, or for an installed agent, what its hash covers."""
    found = await server.registry.find(agent)
    hashed = {"format": "json", "definition": canonical_json(found.definition)}
    return reply(_named(found) | (server.registry.text_of(found) or hashed))


@router.post("/graphs", status_code=201, response_model=replies.GraphSaved, openapi_extra=_DOCUMENT)
async def submit_graph(server: Server, request: Request) -> Response:
    graph = await _read_graph(request)
    created = await server.runtime.graph(graph.hash) is None
    await server.runtime.save_graph(graph)
    return reply({"graph": graph.hash, "created": created}, 201)


@router.post("/graphs/validate", response_model=replies.Validation, openapi_extra=_ANYTHING)
async def validate_graph(request: Request) -> Response:
    """Check a document and store nothing."""
    try:
        graph = await _read_graph(request)
    except InvalidGraph as error:
        return reply({"valid": False, "errors": error.errors})
    return reply(
        {"valid": True, "graph": graph.hash, "summary": graph.summary, "warnings": graph.warnings}
    )


@router.get("/graphs", response_model=replies.Graphs)
async def list_graphs(server: Server) -> Response:
    stored = await server.runtime.store.documents("graph:")
    rows = [
        {"graph": key.removeprefix("graph:"), **Graph.load(unpack(stored[key])).summary}
        for key in sorted(stored)
    ]
    return reply({"graphs": rows})


@router.get("/graphs/{graph_hash}", response_model=replies.GraphDocument)
async def get_graph(server: Server, graph_hash: str) -> Response:
    graph = await find_graph(server.runtime, graph_hash)
    return reply({"graph": graph_hash, "document": graph.to_dict()})


@router.get("/flows", response_model=replies.Flows)
async def list_flows(server: Server) -> Response:
    names = {flow.name for _, flow in server.runtime.catalog.flows()}
    return reply({"flows": [{"flow": name} for name in sorted(names)]})


@router.get("/tools", response_model=replies.Tools)
async def list_tools(server: Server) -> Response:
    """The tools that graphs and agent definitions can name."""
    tools = {tool.name: tool for _, tool in reversed(server.runtime.catalog.tools())}
    return reply({"tools": [tools[name].definition() for name in sorted(tools)]})


async def find_graph(runtime: Runtime, graph_hash: str) -> Graph:
    is_hash = re.fullmatch("sha256:[0-9a-f]{64}", graph_hash)
    if not is_hash or (graph := await runtime.graph(graph_hash)) is None:
        message = f"There is no graph `{brief(graph_hash)}`. Submit it to /v1/graphs first."
        raise Refused(404, "unknown_graph", message)
    return graph


async def _read_graph(request: Request) -> Graph:
    return await asyncio.to_thread(Graph.parse, await read_bytes(request))


def _named(agent: Agent[Any]) -> dict[str, Json]:
    return present(agent=agent.hash, name=agent.name)

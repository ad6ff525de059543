"""Agent definitions in the store, so that an open run finishes on the prompt it started with."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from ..specs import Agent, Attempt, Budgets, Pricing, Tool, ToolCall
from ..values import InvalidValue, Json, SalvorError, hash_value

_described: WeakKeyDictionary[Agent[Any], tuple[str, Json]] = WeakKeyDictionary()


class AgentUnavailable(SalvorError):
    """A run's stored agent cannot be put together from what is installed."""

    code = "unknown_agent"


def describe_agent(agent: Agent[Any]) -> tuple[str, Json]:
    """The key and the document that keep all of an agent but its code and its credentials."""
    if agent not in _described:
        document = {
            "definition": agent.definition,
            "name": agent.name,
            "max_response_tokens": agent.max_response_tokens,
            "settings": agent.settings,
            "record_prompts": agent.record_prompts,
            "own_client": agent.client is not None,
            "agents": {n: describe_agent(t.agent)[1] for n, t in agent.tools.items() if t.agent},
        }
        _described[agent] = f"agent:{agent.hash}:{hash_value(document)[-16:]}", document
    return _described[agent]


def restore_agent(
    document: Json, successor: Agent[Any] | None, find_tool: Callable[[str], Tool] | None
) -> Agent[Any]:
    """The stored agent, with today's code bound to its tools by name.

    `successor` lends its client, tools and output type. Without `find_tool`, missing code is left
    missing, which is enough to replay.
    """
    if successor is not None and describe_agent(successor)[1] == document:
        return successor
    definition = document["definition"]
    lent = successor.tools if successor else {}
    tools = []
    for stored in definition["tools"]:
        name = stored["name"]
        code = (lent.get(name) or find_tool(name)) if find_tool else None
        if code is not None and (misfit := _misfit(stored, code)):
            raise AgentUnavailable(
                f"Agent {document['name'] or hash_value(definition)} cannot go on with its stored"
                f" definition: tool `{name}` {misfit}. Install the old tool, or abandon the run."
            )
        tools.append(_StoredTool(stored, code, document["agents"].get(name)))
    agent: Agent[Any] = Agent(
        definition["model"],
        definition["system_prompt"],
        tools=tools,
        budgets=Budgets(**definition["budgets"]),
        name=document["name"],
        pricing=definition["pricing"] and Pricing(**definition["pricing"]),
        client=successor.client if successor else None,
        max_response_tokens=document["max_response_tokens"],
        output_schema=definition.get("output_schema"),
        settings=document["settings"],
        record_prompts=document["record_prompts"],
    )
    if successor is not None and successor.output_schema == agent.output_schema:
        agent.output = successor.output
    return agent


def _misfit(stored: Json, code: Tool) -> str | None:
    """Why a call that fits the stored definition may not fit today's code."""
    if code.effect != stored["effect"]:
        return f"has changed its effect from {stored['effect']} to {code.effect}"
    old, new = stored["input_schema"], code.input_schema
    if old == new or not (isinstance(old, dict) and isinstance(new, dict)):
        return None
    if added := [name for name in new.get("required", ()) if name not in old.get("required", ())]:
        return f"now requires the argument `{added[0]}`"
    for name, before in old.get("properties", {}).items():
        now = new.get("properties", {}).get(name)
        if now is None and not new.get("additionalProperties"):
            return f"no longer takes the argument `{name}`"
        if _types(now) and not (_types(before) or {"any"}) <= _types(now):
            return f"has changed the type of its argument `{name}`"
    return None


def _types(schema: Json) -> set[str]:
    """The JSON types that a schema allows. Empty if it does not say."""
    if not isinstance(schema, dict):
        return set()
    declared = schema.get("type", [])
    types = {declared} if isinstance(declared, str) else set(declared)
    types = types.union(*map(_types, schema.get("anyOf", ())))
    return types | {"integer"} if "number" in types else types


class _StoredTool(Tool):
    """Shows the model the stored definition, and runs today's code."""

    def __init__(self, stored: Json, code: Tool | None, agent: Json | None) -> None:
        self.name, self.effect = stored["name"], stored["effect"]
        self._stored, self._code = stored, code
        if code is not None:
            self.timeout, self.retries = code.timeout, code.retries
            self.settle_after, self.threaded = code.settle_after, code.threaded
            self.asks_approval, self.agent = code.asks_approval, code.agent
            self.editable = code.editable
        elif agent is not None:
            self.agent = restore_agent(agent, None, None)

    def definition(self) -> dict[str, Json]:
        return dict(self._stored)

    @property
    def description(self) -> str:
        return str(self._stored["description"])

    @property
    def input_schema(self) -> Json:
        return self._stored["input_schema"]

    @property
    def reconciles(self) -> bool:
        return self._code is not None and self._code.reconciles

    def declared_key(self, input: Json) -> str | None:
        return self._code.declared_key(input) if self._code else None

    def check_output(self, output: Json) -> None:
        self._bound().check_output(output)

    def check_names(self, input: Json, exact: bool) -> None:
        self._bound().check_names(input, exact)

    def arguments(self, input: Json) -> Json:
        return self._bound().arguments(input)

    def bind(self, input: Json) -> Attempt:
        return self._bound().bind(input)

    async def needs_approval(self, input: Json, call: ToolCall) -> bool:
        return await self._bound().needs_approval(input, call)

    async def probe(self, input: Json, call: ToolCall) -> object:
        return await self._bound().probe(input, call)

    def _bound(self) -> Tool:
        if self._code is None:
            raise InvalidValue(f"the code of tool `{self.name}` is not installed")
        return self._code

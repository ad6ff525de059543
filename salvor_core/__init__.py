"""Run AI agents and graphs of them durably, on one replayable log."""

from .authoring import GraphBuilder, tool
from .graph import Graph, graph_hash
from .log import Event, Failure, State, Suspend, event_detail, event_kind
from .specs import NOT_PERFORMED, Agent, Budgets, Pricing, Tool, ToolCall, ToolError, hookimpl
from .values import SalvorError, canonical_json, hash_value

__all__ = [
    "NOT_PERFORMED",
    "Agent",
    "Budgets",
    "Event",
    "Failure",
    "Graph",
    "GraphBuilder",
    "Pricing",
    "SalvorError",
    "State",
    "Suspend",
    "Tool",
    "ToolCall",
    "ToolError",
    "canonical_json",
    "event_detail",
    "event_kind",
    "graph_hash",
    "hash_value",
    "hookimpl",
    "tool",
]

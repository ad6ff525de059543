"""The graph engine, written on the public `RunCtx` alone."""

from .errors import (
    AgentHashMismatch,
    BranchDecisionUnmatched,
    EngineError,
    FoldBoundExceeded,
    FoldNoComparableCandidate,
    MapOverNotAList,
    MapTooLong,
    NoBranchCaseMatched,
    NodeError,
    NodeSchemaViolation,
    UnknownAgent,
    UnknownTool,
    UnresolvedReference,
)
from .resolve import Resolver, resolve_graph
from .run import GraphOutcome, run_graph

__all__ = [
    "AgentHashMismatch",
    "BranchDecisionUnmatched",
    "EngineError",
    "FoldBoundExceeded",
    "FoldNoComparableCandidate",
    "GraphOutcome",
    "MapOverNotAList",
    "MapTooLong",
    "NoBranchCaseMatched",
    "NodeError",
    "NodeSchemaViolation",
    "Resolver",
    "UnknownAgent",
    "UnknownTool",
    "UnresolvedReference",
    "resolve_graph",
    "run_graph",
]

"""The graph engine, written on the public `RunCtx` alone.

This package is internal. Import public names from `salvor_core`.
"""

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
    UnclearCondition,
    UnknownAgent,
    UnknownTool,
    UnresolvedReference,
)
from .resolve import Resolver, resolve_graph
from .run import GraphOutcome, run_graph
from .tool import check_arguments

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
    "UnclearCondition",
    "UnknownAgent",
    "UnknownTool",
    "UnresolvedReference",
    "check_arguments",
    "resolve_graph",
    "run_graph",
]

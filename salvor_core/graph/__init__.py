"""Graph documents, validation, expressions, walk order and fork plans. No IO."""

from .expressions import Expression, compare, parse_expression
from .findings import Finding, InvalidGraph, quote
from .fork import ForkError, ForkPlan, RunHazard, WriteHazard, plan_fork
from .graph import Graph, graph_hash, graph_schema
from .mermaid import to_mermaid
from .normalise import MAX_NODES
from .paths import MISSING, ExpressionError, Path, parse_reference
from .plan import ERROR, EXPIRED, REJECTED, Edge, Plan, Step
from .references import Bindings, MissingReference
from .verdicts import answer_violations

__all__ = [
    "ERROR",
    "EXPIRED",
    "MAX_NODES",
    "MISSING",
    "REJECTED",
    "Bindings",
    "Edge",
    "Expression",
    "ExpressionError",
    "Finding",
    "ForkError",
    "ForkPlan",
    "Graph",
    "InvalidGraph",
    "MissingReference",
    "Path",
    "Plan",
    "RunHazard",
    "Step",
    "WriteHazard",
    "answer_violations",
    "compare",
    "graph_hash",
    "graph_schema",
    "parse_expression",
    "parse_reference",
    "plan_fork",
    "quote",
    "to_mermaid",
]

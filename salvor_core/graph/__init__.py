"""Graph documents, validation, expressions, walk order and fork plans. No IO."""

from .answer_schemas import AnswerSchema
from .comparisons import compare, mismatch
from .expressions import Checks, Expression, UnclearTest, parse_expression
from .findings import Finding, InvalidGraph, quote
from .fork import ForkError, ForkPlan, RunHazard, WriteHazard, plan_fork
from .graph import Graph, graph_hash, graph_schema
from .mermaid import to_mermaid
from .normalise import MAX_NODES
from .paths import MISSING, ExpressionError, Path, parse_reference
from .plan import ERROR, EXPIRED, REJECTED, Edge, Plan, Step
from .references import Bindings, MissingReference
from .verdicts import answer_violations, find_no, is_yes, plain_no

__all__ = [
    "ERROR",
    "EXPIRED",
    "MAX_NODES",
    "MISSING",
    "REJECTED",
    "AnswerSchema",
    "Bindings",
    "Checks",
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
    "UnclearTest",
    "WriteHazard",
    "answer_violations",
    "compare",
    "find_no",
    "graph_hash",
    "graph_schema",
    "is_yes",
    "mismatch",
    "parse_expression",
    "parse_reference",
    "plain_no",
    "plan_fork",
    "quote",
    "to_mermaid",
]

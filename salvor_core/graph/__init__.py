"""Graph documents, validation, expressions, walk order and fork plans. No IO.

This package is internal. Import public names from `salvor_core`.
"""

from .answer_schemas import AnswerSchema
from .check_conditions import prefix_advice
from .comparisons import compare, mismatch
from .expressions import Checks, Expression, UnclearTest, parse_expression
from .findings import Finding, InvalidGraph, quote
from .graph import Graph, graph_hash, graph_schema
from .mermaid import to_mermaid
from .normalise import MAX_NODES
from .paths import MISSING, ExpressionError, Path, parse_reference
from .plan import ERROR, EXPIRED, REJECTED, Edge, Plan, Step
from .references import Bindings, MissingReference, keyword
from .verdicts import (
    HOW_TO_ANSWER,
    Part,
    Verdict,
    answer_violations,
    is_amount,
    is_remark,
    parts_of,
    plain_no,
    words_of,
)

__all__ = [
    "ERROR",
    "EXPIRED",
    "HOW_TO_ANSWER",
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
    "Graph",
    "InvalidGraph",
    "MissingReference",
    "Part",
    "Path",
    "Plan",
    "Step",
    "UnclearTest",
    "Verdict",
    "answer_violations",
    "compare",
    "graph_hash",
    "graph_schema",
    "is_amount",
    "is_remark",
    "keyword",
    "mismatch",
    "parse_expression",
    "parse_reference",
    "parts_of",
    "plain_no",
    "prefix_advice",
    "quote",
    "to_mermaid",
    "words_of",
]

"""Why a graph cannot go on. A failed call is not here: that is a `CallFailed`, and parks."""

from collections.abc import Iterable
from typing import Any, ClassVar

from ..graph import quote
from ..log import Failure
from ..specs import Agent
from ..values import SalvorError, brief
from .routing import Refusal

_MOST_LISTED = 50


class EngineError(SalvorError):
    """A graph cannot go on. If `permanent`, every drive would hit it again, so the run fails."""

    code = "engine_error"
    permanent: ClassVar[bool] = False


class UnknownAgent(EngineError):
    """No agent has the name or the hash that was asked for."""

    code = "unknown_agent"

    def __init__(self, wanted: str, known: Iterable[Agent[Any]] = (), note: str = "") -> None:
        by_hash = wanted.startswith("sha256:")
        listed = _listing(
            f"{brief(agent.name or agent.model)} ({agent.hash})"
            if by_hash or not agent.name
            else brief(agent.name)
            for agent in known
        )
        super().__init__(
            f"There is no agent {quote(wanted)}. Install the plugin that offers it, or pass it in"
            f" `agents=`. Known agents: {listed}.{note}"
        )
        self.wanted = wanted


class AgentHashMismatch(EngineError):
    """A resolver answered a hash with an agent that has another."""

    code = "unknown_agent"

    def __init__(self, wanted: str, found: Agent[Any]) -> None:
        super().__init__(
            f"The agent offered for {wanted} is {quote(found.name or found.model)}, whose hash is"
            f" {found.hash}. Offer the definition that the graph names, or update the graph."
        )


class UnknownTool(EngineError):
    """No tool has the name that was asked for."""

    code = "unknown_tool"

    def __init__(self, wanted: str, known: Iterable[str] = (), note: str = "") -> None:
        super().__init__(
            f"There is no tool {quote(wanted)}. Install the plugin that offers it, or pass it in"
            f" `tools=`. Known tools: {_listing(map(brief, known))}.{note}"
        )
        self.wanted = wanted


class NodeError(EngineError):
    """The recorded values do not fit a node. An `error` edge or a collecting map can take this."""

    permanent = True
    refusal: Refusal | None = None  # One that still stood when the node failed.

    def __init__(self, node: str, scope: str | None, problem: str) -> None:
        place = "" if scope is None else f" in {brief(scope)}"
        super().__init__(f"node {quote(node)}{place}: {problem}")
        self.node, self.scope = node, scope

    @property
    def failure(self) -> Failure:
        return Failure("exception", str(self))


class NoBranchCaseMatched(NodeError):
    """None of a branch's cases holds for its value."""

    code = "no_branch_case_matched"


class UnclearCondition(NodeError):
    """A case, `stop_when` or `best_by` cannot be trusted on these values."""

    code = "unclear_condition"


class BranchDecisionUnmatched(NodeError):
    """The model that decides a branch named none of its cases."""

    code = "branch_decision_unmatched"


class MapOverNotAList(NodeError):
    """A map's `over` gave something other than a list."""

    code = "map_over_not_a_list"


class MapTooLong(NodeError):
    """A map's list has more items than the limit allows."""

    code = "limit_exceeded"


class FoldBoundExceeded(NodeError):
    """A fold used up its passes, and `stop_when` never held."""

    code = "fold_bound_exceeded"


class FoldNoComparableCandidate(NodeError):
    """No pass of a fold gave a value that `best_by` can rank."""

    code = "fold_no_comparable_candidate"


class UnresolvedReference(NodeError):
    """A reference in a node leads to no value."""

    code = "unresolved_reference"


class NodeSchemaViolation(NodeError):
    """A node's input or output does not match the schema that it declares."""

    code = "node_schema_violation"


def _listing(entries: Iterable[str]) -> str:
    names = sorted(set(entries))
    more = f" and {len(names) - _MOST_LISTED:,} more" if len(names) > _MOST_LISTED else ""
    return ", ".join(names[:_MOST_LISTED]) + more or "none"

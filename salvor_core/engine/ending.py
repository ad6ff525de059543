"""What a whole walk amounts to, for the map, fold or flow around it."""

from collections.abc import Mapping

from ..graph import EXPIRED, MISSING, REJECTED, Plan, Step
from ..values import Json
from .routing import Visit, gravest, verdict_paths


class Ending(Visit):
    """The result of a walk. `value` is the output of the last node that ran.

    `exit` is set if a node with no ordinary edge after it was refused or expired. That stopped
    nothing inside the walk, so whatever is around the walk must act on it. `refusal` is the first
    refusal of all, wherever it was and whatever followed it.
    """

    appealed = False  # Each refusal led on to somebody who said yes.
    stopped: tuple[Step, ...] = ()  # The nodes that were skipped because of an outcome.
    refusers: tuple[Step, ...] = ()  # The nodes that were refused, or had a refusal inside.
    unhandled = False  # A refusal had no edge or branch to take it.
    hidden: Json = MISSING  # The value of such a refusal, if `value` does not show it.

    @classmethod
    def of_node(cls, visit: Visit) -> "Ending":
        ending = cls(visit.value, visit.exit, visit.failure)
        ending.refusal, ending.approved = visit.refusal, visit.approved
        return ending

    @classmethod
    def of_walk(cls, plan: Plan, visits: Mapping[str, Visit], input: Json) -> "Ending":
        ending, appeals, last = cls(input), 0, 0
        refused: list[tuple[Step, Visit]] = []
        for index, step in enumerate(plan.walk):
            if (visit := visits[step.id]).value is MISSING:
                continue
            ending.value, last = visit.value, index
            if visit.approved:
                ending.approved = True
                appeals |= visit.cleared
            if visit.data is not MISSING and ending.data is MISSING:
                ending.data = visit.data
            if visit.refusal:
                refused.append((step, visit))
        if not refused:
            return ending
        ending.exit = gravest(visit.exit for step, visit in refused if not step.has_edge(None))
        ending.refusal = refused[0][1].refusal
        ending.refusers = tuple(step for step, _ in refused)
        ending.appealed = all(visit.bit & appeals for _, visit in refused)
        ending.stopped = tuple(step for step in plan.walk if visits[step.id].blocked)
        displaced = 0  # The outcomes that skipped a node whose output would have been the walk's.
        for step in plan.walk[last:]:
            displaced |= visits[step.id].blocked
        for step, visit in refused:
            assert visit.refusal is not None
            if visit.exit in (REJECTED, EXPIRED) and not _handled(plan, step, visit):
                ending.unhandled = True
                if visit.bit & displaced or not step.has_edge(None):
                    ending.hidden = visit.refusal.value
                    break
        return ending

    @property
    def reported(self) -> Json:
        """The output for a caller that sees only a value, and so must see a refusal in it."""
        return self.value if self.hidden is MISSING else self.hidden


def _handled(plan: Plan, step: Step, visit: Visit) -> bool:
    return step.has_edge(visit.exit) or any(
        verdict_paths(plan.steps[edge.target], step.id, visit, arrives=True)
        for edge in step.outbound
    )

"""What a whole walk amounts to, for the map, fold or flow around it."""

from collections.abc import Mapping

from ..graph import EXPIRED, MISSING, REJECTED, Plan, Step
from ..values import Json
from .routing import Visit, gravest, verdict_paths


class Ending(Visit):
    """`value` is the last output, and `exit` a refusal or expiry that guards nothing in the walk.

    `refusal` is the first of any, wherever it was and whatever followed it.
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
        walked = [(step, visits[step.id]) for step in plan.walk]
        ran = [(step, visit) for step, visit in walked if visit.value is not MISSING]
        ending = cls(ran[-1][1].value if ran else input)
        approvals = [visit for _, visit in ran if visit.approved]
        ending.approved = bool(approvals)
        ending.data = next((each.data for _, each in ran if each.data is not MISSING), MISSING)
        refused = [(step, visit) for step, visit in ran if visit.refusal]
        if not refused:
            return ending
        ending.exit = gravest(visit.exit for step, visit in refused if not step.has_edge(None))
        ending.refusal = refused[0][1].refusal
        ending.refusers = tuple(step for step, _ in refused)
        appeals = 0
        for visit in approvals:
            appeals |= visit.cleared
        ending.appealed = all(visit.bit & appeals for _, visit in refused)
        ending.stopped = tuple(step for step, visit in walked if visit.blocked)
        last = ran[-1][0]
        displaced = 0  # The outcomes that skipped a node whose output would have been the walk's.
        for _, visit in walked[plan.walk.index(last) :]:
            displaced |= visit.blocked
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
        """The output for a reader that has nothing else by which to tell a refusal."""
        return self.value if self.hidden is MISSING else self.hidden


def _handled(plan: Plan, step: Step, visit: Visit) -> bool:
    return step.has_edge(visit.exit) or any(
        verdict_paths(plan.steps[edge.target], step.id, visit, arrives=True)
        for edge in step.outbound
    )

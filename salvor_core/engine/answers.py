"""What a gate's answer means, given what reads it.

Only a yes goes on to a write, unless the graph reads the answer and so takes it as data. An answer
that is neither is asked for again, and one that says no where nothing reads it is a refusal.
"""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING

from ..graph import (
    HOW_TO_ANSWER,
    MISSING,
    REJECTED,
    Expression,
    Part,
    Step,
    Verdict,
    is_remark,
    parse_expression,
    parts_of,
    quote,
)
from ..values import Json, brief_json
from .downstream import Downstream
from .edits import dropped_edit, missing_value, unusable_value

if TYPE_CHECKING:
    from .walk import Walk

_ADD_VERDICT = 'add "approved": true to go on, or "approved": false to refuse'


class Answer(Verdict):
    """An answer to a gate, judged by what the graph does with it. `shown` is what was reviewed."""

    def __init__(self, walk: Walk, gate: Step, shown: Json, answer: Json) -> None:
        super().__init__(answer, gate.spec["approval_schema"])
        self.walk, self.gate, self.shown = walk, gate, shown
        self._traced: dict[tuple[Part, bool], Downstream] = {}

    def ahead(self, part: Part = (), local: bool = False) -> Downstream:
        if (part, local) not in self._traced:
            self._traced[part, local] = Downstream(self.walk, self.gate, part, local)
        return self._traced[part, local]

    def problem(self) -> str | None:
        """Why the gate must ask again, if it must."""
        if self.no is not None or (not self.is_yes and self.why_refused()):
            return None
        problem = self._contradiction() if self.is_yes else self._unclear()
        if problem is None and (self.is_yes or not self._asks_for_another_pass):
            problem = dropped_edit(self)
        return problem or unusable_value(self) or missing_value(self)

    def why_refused(self) -> str | None:
        """Why an answer with no `approved` stops what the gate guards, if it does."""
        if (no := self.no) is not None:
            return None if self._is_acted_on(no.path) else f"{self._says(no.path)}, which is a no"
        if self._asks_for_another_pass:
            for write in self.ahead(local=True).writes:
                if write.blind:
                    return f"it asks for another pass, and {quote(write.step.id)} does not read it"
        if self.is_sole_negative and self.gate.has_edge(REJECTED):
            return f"{self._says(self.negatives[0])}, which is a no"
        unread = self._unread_negatives
        if unread and (self.is_sole_negative or not self._is_read):
            return f"{self._says(unread[0])}, and nothing reads that"
        return None

    @property
    def is_sole_negative(self) -> bool:
        return len(self.parts) == len(self.negatives) == 1

    def _is_acted_on(self, no: Part) -> bool:
        """Whether every later write in the gate's graph or body reads this no, or depends on it."""
        if self.gate.has_edge(REJECTED):
            return False
        ahead = self.ahead(no, local=True)
        if not ahead.writes:
            return ahead.named or (ahead.handed and self._stop_when is not None)
        return all(w.decided or any(held.named for held in w.held) for w in ahead.writes)

    def _contradiction(self) -> str | None:
        for part in self.refusing:
            if not self.ahead(part).named:
                return f"it approves, but {self._says(part)}. Send only one of the two"
        if not self.asked.takes_objects and isinstance(self.answer, dict):
            ahead = self.ahead()
            if (ahead.named or ahead.handed) and not self.ahead(("approved",)).tested:
                return "the graph reads this answer, so give one that fits the gate's schema"
        return None

    def _unclear(self) -> str | None:
        for part in self._unread_negatives:
            if not self.ahead(part).handed:
                return f"{self._says(part)}, which nothing reads and may be a no; {_ADD_VERDICT}"
        if self.is_ticked or self._is_read or not self.ahead().guards:
            return None
        how = _ADD_VERDICT if isinstance(self.answer, dict) else HOW_TO_ANSWER
        return f"{brief_json(self.answer)} is not a clear yes or no, and nothing reads it; {how}"

    @cached_property
    def _unread_negatives(self) -> list[Part]:
        traced = ((part, self.ahead(part)) for part in self.negatives)
        return [part for part, ahead in traced if ahead.guards and not ahead.named]

    @cached_property
    def _is_read(self) -> bool:
        """Whether the graph takes any of it as data. A remark counts only if it was asked for."""
        for part in parts_of(self.answer):
            if is_remark(part) and part[0] not in self.asked.keys and not self._is_argument(part):
                continue
            ahead = self.ahead(part)
            if ahead.named or (ahead.handed and (not self.asked.is_open or ahead.reaches_effect)):
                return True
        return False

    def _is_argument(self, part: Part) -> bool:
        """Whether a key such as `order_id` is all that a node gets, and so is no remark."""
        return any(
            any(held.exact and held.named for held in call.held)
            and len(call.step.spec.get("input", ())) <= len(call.held)
            for call in self.ahead(part).calls
        )

    @cached_property
    def _stop_when(self) -> Expression | None:
        """The `stop_when` of the fold whose body holds the gate, if there is one."""
        around = self.walk.around
        text = around and around[1].spec.get("stop_when")
        return parse_expression(text) if text else None

    @cached_property
    def _asks_for_another_pass(self) -> bool:
        test = self._stop_when
        if test is None or all(path.read(self.answer) is MISSING for path in test.paths):
            return False
        return not test.holds(self.answer)

    def _says(self, part: Part) -> str:
        return f"{quote(part[0]) if part else 'the answer'} is {brief_json(self.parts[part])}"

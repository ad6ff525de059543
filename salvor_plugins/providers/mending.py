"""Refusals that a client gets past by itself, by sending the request again in another form.

No list can say what every server and gateway takes. A refusal is free and says what is wrong, so
the attempt goes on with that mended. Each mend is tried once, and is kept for the model's later
requests only if a reply came.
"""

import re
from dataclasses import dataclass, field
from enum import Enum

from salvor_core import Json
from salvor_core.toolkit import serialize

from .diagnosis import diagnose
from .failures import Refusal
from .history import signatures_in

_UNKNOWN = r"(unsupported|not supported|not permitted|not allowed|unknown|unrecognized|extra)"
_MOST_REMEMBERED = 100_000


class Mend(Enum):
    """Each value matches the refusals that it may mend. They are tried in this order."""

    NO_THINKING = r"expected .thinking. or|must start with a thinking block"
    EMPTY_REASONING = r"reasoning_content.{0,80}(passed back|missing)|missing .reasoning_content"
    NO_STALE_REASONING = (
        r"bound to (a different|another) conversation|(invalid|corrupted).{0,12}signature"
        r"|signature.{0,20}(not valid|invalid|required)|thinking.{0,120}cannot be modified"
        r"|invalid_encrypted_content|encrypted content.{0,200} could not be decrypted"
        r"|provided without its required"
    )
    NO_REASONING = rf"^(?=.*assistant\.reasoning|.*reasoning_(content|details))(?=.*{_UNKNOWN})"
    NO_INCLUDE = rf"^(?=.*\binclude\b|.*encrypted.content)(?=.*{_UNKNOWN})"
    NO_STREAM_OPTIONS = r"stream_options"
    MAX_COMPLETION_TOKENS = r"use .max_completion_tokens"
    ALTERNATING = (
        r"role .user. .{0,20}role .tool|roles must alternate|first message must"
        r"|tool call ids? (was|should)"
    )
    NOT_STRICT = (
        r"strict|schema|grammar|output_config|(response_|output_|text\.)format|structured.output"
        r"|json.mode|additionalproperties|contains an invalid argument"
    )


@dataclass(frozen=True)
class Mends:
    """The form in which a request is sent."""

    made: frozenset[Mend] = frozenset()
    stale: frozenset[int] = field(default=frozenset(), repr=False)  # Signatures to leave out.

    def __contains__(self, mend: Mend) -> bool:
        return mend in self.made

    def after(self, refusal: Refusal, request: dict[str, Json]) -> "list[Mends]":
        """The forms that may get past this refusal, best first."""
        # A chat template's objection is a 500, and a gateway may have sent its 200 already.
        objects = refusal.status in (400, 422, 500) or (
            refusal.status == 200 and not refusal.retryable
        )
        if not objects or diagnose(refusal.said, refusal.status, attached=False)[0]:
            return []
        said = " ".join(refusal.said[:2000].lower().split())
        return [
            self._adding(mend, request)
            for mend in Mend
            if mend not in self and re.search(mend.value, said)
        ]

    def _adding(self, mend: Mend, request: dict[str, Json]) -> "Mends":
        stale = signatures_in(request["messages"]) if mend is Mend.NO_STALE_REASONING else ()
        return Mends(self.made | {mend}, self.stale.union(stale))


class Lessons:
    """The mends that have worked for one client."""

    def __init__(self) -> None:
        self._by_model: dict[str, frozenset[Mend]] = {}
        self._not_strict: set[tuple[str, int]] = set()  # One schema says nothing of the others.
        self._stale: frozenset[int] = frozenset()

    def mends_for(self, request: dict[str, Json]) -> Mends:
        made = self._by_model.get(request["model"], frozenset())
        if self._not_strict and _tools_of(request) in self._not_strict:
            made |= {Mend.NOT_STRICT}
        return Mends(made, self._stale)

    def give_up_strictness(self, request: dict[str, Json]) -> None:
        self._not_strict.add(_tools_of(request))

    def learn(self, request: dict[str, Json], mends: Mends, stop_reason: str | None) -> None:
        if Mend.NOT_STRICT in mends or stop_reason == "schema_enforcement_failed":
            self.give_up_strictness(request)
        if Mend.NO_STALE_REASONING in mends:
            self._stale = mends.stale | self._stale
            if len(self._stale) > _MOST_REMEMBERED:
                self._stale = frozenset(signatures_in(request["messages"]))
        if lasting := mends.made - {Mend.NOT_STRICT, Mend.NO_STALE_REASONING, Mend.NO_THINKING}:
            self._by_model[request["model"]] = lasting


def _tools_of(request: dict[str, Json]) -> tuple[str, int]:
    return request["model"], hash(serialize(request.get("tools")))

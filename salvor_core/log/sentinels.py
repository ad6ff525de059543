"""How a tool call's failure or suspension is written in the `output` of its completion.

A tool's own output is wrapped when it looks like one of these, so it always comes back as data.
"""

from dataclasses import dataclass

from ..values import Json

_ERROR, _SUSPEND, _PLAIN = "__salvor_error", "__salvor_suspend", "__salvor_output"
_RESERVED = frozenset({_ERROR, _SUSPEND, _PLAIN})

FAILURE_KINDS = frozenset(
    {
        *("handler", "invalid_input", "output_serialization", "key_collision"),
        *("rejected", "model", "budget", "exception", "unconfirmed"),
    }
)


@dataclass(frozen=True)
class Failure:
    """Why a call or an item failed, as plain data.

    `performed` is true when a write went out and only its output is unusable.
    """

    kind: str
    message: str
    attempts: int = 1
    performed: bool = False

    def to_dict(self) -> dict[str, Json]:
        fields = {"attempts": self.attempts, "kind": self.kind, "message": self.message}
        return fields | ({"performed": True} if self.performed else {})

    @classmethod
    def from_dict(cls, data: dict[str, Json]) -> "Failure":
        return cls(data["kind"], data["message"], data["attempts"], data.get("performed") is True)

    def __str__(self) -> str:
        return self.message


@dataclass(frozen=True)
class Suspend:
    """Return this from a tool to park the run. The answer becomes the call's output.

    With a `state`, the call is not over. The tool is called again, as a new recorded attempt under
    the same idempotency key, and finds the state and the answer in its `ToolCall`.
    """

    reason: str
    input_schema: Json = True
    state: Json = None


def encode_failure(failure: Failure) -> Json:
    return {_ERROR: dict(sorted({**failure.to_dict(), "is_error": True}.items()))}


def encode_suspension(suspension: Suspend) -> Json:
    fields = {"input_schema": suspension.input_schema, "reason": suspension.reason}
    return {_SUSPEND: fields | ({} if suspension.state is None else {"state": suspension.state})}


def encode_output(output: Json) -> Json:
    return {_PLAIN: output} if _tag(output) else output


def decode_failure(recorded: Json) -> Failure | None:
    match recorded[_ERROR] if _tag(recorded) == _ERROR else None:
        case {"kind": str(kind), "message": str(), "attempts": int(attempts)} if (
            kind in FAILURE_KINDS and type(attempts) is int and 0 <= attempts < 2**32
        ):
            return Failure.from_dict(recorded[_ERROR])
    return None


def decode_suspension(recorded: Json) -> Suspend | None:
    match recorded[_SUSPEND] if _tag(recorded) == _SUSPEND else None:
        case {"reason": str(reason), "input_schema": schema}:
            return Suspend(reason, schema, recorded[_SUSPEND].get("state"))
    return None


def decode_output(recorded: Json) -> Failure | Suspend | Json:
    """What a completion holds: a `Failure`, a `Suspend`, or the tool's own output."""
    tag = _tag(recorded)
    if tag is None:
        return recorded
    if tag == _PLAIN:
        return recorded[_PLAIN]
    return decode_failure(recorded) or decode_suspension(recorded) or recorded


def _tag(value: Json) -> str | None:
    if type(value) is dict and len(value) == 1 and (key := next(iter(value))) in _RESERVED:
        return str(key)
    return None

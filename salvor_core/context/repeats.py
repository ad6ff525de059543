"""Calls that a model may be making for the second time."""

from typing import NamedTuple

from ..specs import Tool
from ..values import Json, brief, brief_json, hash_value


def defaults_of(tool: Tool) -> dict[str, Json]:
    """They come from the schema and not from the tool's code, which a replay may lack."""
    schema = tool.input_schema
    parameters = schema.get("properties", {}) if isinstance(schema, dict) else {}
    return {
        k: v["default"] for k, v in parameters.items() if isinstance(v, dict) and "default" in v
    }


def call_identity(input: Json, defaults: dict[str, Json]) -> str:
    """What two calls of a tool share if they mean the same."""
    return hash_value(_plain(defaults | input if isinstance(input, dict) else input))


def _plain(value: Json) -> Json:
    """Models spell one value in several ways: 5, 5.0 and "5", or null and nothing."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if type(value) in (int, float):
        return str(int(value) if value == int(value) else value)
    return value


class _Write(NamedTuple):
    tool: str
    input: Json
    error: str
    seq: int  # Of its outcome, or -1 if that was in an earlier run.


class UnconfirmedWrites:
    """The writes of a conversation that answered with an error, and may have acted.

    The next call of such a tool waits for a person. So does any later one with the same arguments,
    since in a batch the next call is about something else. Only an approval that was asked for
    after the error counts.
    """

    def __init__(self) -> None:
        self._writes: list[_Write] = []
        self._latest: dict[str, _Write] = {}  # By tool, until a call of it is approved.
        self.used = False  # Whether it has ever held one.

    def __bool__(self) -> bool:
        return bool(self._writes or self._latest)

    def for_next_run(self) -> "UnconfirmedWrites":
        twin = UnconfirmedWrites()
        twin._writes = [write._replace(seq=-1) for write in self._writes]
        twin._latest = {tool: write._replace(seq=-1) for tool, write in self._latest.items()}
        twin.used = bool(twin)
        return twin

    def to_json(self) -> Json:
        return [list(map(list, self._writes)), list(map(list, self._latest.values()))]

    def restore(self, saved: Json) -> None:
        self._writes = [_Write(*each) for each in saved[0]]
        self._latest = {each[0]: _Write(*each) for each in saved[1]}
        self.used |= bool(self)

    def add(self, tool: str, input: Json, error: str, seq: int) -> None:
        self._writes.append(write := _Write(tool, input, error, seq))
        self._latest[tool], self.used = write, True

    def warning(self, tool: Tool, input: Json) -> str | None:
        """Why a person must approve this call, if they must."""
        if same := self._like(tool, input):
            return f"the same call may have acted already: {brief(same[-1].error, 300)}"
        if write := self._latest.get(tool.name):
            call = brief_json(write.input, 200)
            return f"its call with {call} may have acted: {brief(write.error, 300)}"
        return None

    def approved(self, tool: Tool, input: Json, asked_at: int) -> None:
        if (latest := self._latest.get(tool.name)) and latest.seq < asked_at:
            del self._latest[tool.name]
        for write in self._like(tool, input):
            if write.seq < asked_at:
                self._writes.remove(write)

    def _like(self, tool: Tool, input: Json) -> list[_Write]:
        own = [write for write in self._writes if write.tool == tool.name]
        if not own:
            return []
        identity = call_identity(input, defaults := defaults_of(tool))
        return [write for write in own if call_identity(write.input, defaults) == identity]

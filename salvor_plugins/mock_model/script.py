"""The two script formats. Both answer by the number of messages, so serving keeps no state."""

from os import PathLike
from pathlib import Path
from typing import NamedTuple, NoReturn

from salvor_core import InvalidValue, Json, SalvorError
from salvor_core.toolkit import MAX_VALUE_BYTES, brief, parse_json

from ..providers.blocks import text_of


class Miss(SalvorError):
    """The script has no answer to a request. `code` is the error type on the wire."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class Conversation(NamedTuple):
    responses: dict[int, Json]  # By the number of messages in the request.
    name: str = ""  # Looked for in the system prompt, unless there is a `when`.
    when: str | None = None  # Looked for in the raw body.

    def matches(self, system: str, body: bytes) -> bool:
        return self.name in system if self.when is None else self.when.encode() in body


class Script(NamedTuple):
    conversations: tuple[Conversation, ...]
    miss_type: str = "demo_script"

    def answer(self, request: Json, body: bytes) -> Json:
        system = text_of(request.get("system"))
        matches = [each for each in self.conversations if each.matches(system, body)]
        if not matches:
            names = _names(self.conversations)
            raise Miss("demo_script_no_conversation", f"the request matches none of {names}")
        if len(matches) > 1:
            names = _names(matches)
            raise Miss("demo_script_ambiguous_conversation", f"the request matches all of {names}")
        count, responses = len(request["messages"]), matches[0].responses
        if count not in responses:
            raise Miss(
                self.miss_type,
                f"the script has no turn for a request of {count} messages;"
                f" it answers {brief(', '.join(map(str, responses)))}",
            )
        return responses[count]


def _names(conversations: tuple[Conversation, ...] | list[Conversation]) -> str:
    return "the conversations " + ", ".join(f"`{each.name}`" for each in conversations)


def load_script(path: str | PathLike[str], *, fixture: bool = False) -> Script:
    """Read a `model.json` or a `model-script.json`. With `fixture`, only the first will do."""
    try:
        with Path(path).open("rb") as file:
            document = parse_json(file.read(MAX_VALUE_BYTES + 1), str(path))
    except OSError as error:
        raise InvalidValue(f"cannot read the model script {path}: {error.strerror}") from None
    try:
        if fixture or _is_fixture(document):
            return _fixture(document)
        if isinstance(document, list):
            return Script((Conversation(_turns(document, "$")),))
        if not isinstance(document, dict) or not document:
            _fail("$", "must be a list of responses, or an object of named conversations")
        return Script(tuple(_conversation(name, value) for name, value in document.items()))
    except InvalidValue as error:
        raise InvalidValue(f"{path}: {error}") from None


def _is_fixture(document: Json) -> bool:
    """A conversation may be named `turns` too, but then it lists bare responses."""
    turns = document.get("turns") if isinstance(document, dict) else None
    return isinstance(turns, list) and any(
        isinstance(turn, dict) and turn.keys() & {"messages", "response"} for turn in turns
    )


def _fixture(document: Json) -> Script:
    _keys(document, "$", required=("turns",), optional=("_comment",))
    responses: dict[int, Json] = {}
    for index, turn in enumerate(_filled(document["turns"], "$.turns")):
        where = f"$.turns[{index}]"
        _keys(turn, where, required=("messages", "response"))
        if type(turn["messages"]) is not int or turn["messages"] < 0:
            _fail(f"{where}.messages", "must be a whole number")
        response, where = _response(turn["response"], f"{where}.response"), f"{where}.response"
        _has(response, where, ("id", "model", "role", "content", "usage"))
        _has(response["usage"], f"{where}.usage", ("input_tokens", "output_tokens"))
        responses.setdefault(turn["messages"], response)
    return Script((Conversation(responses),), "fixture_script")


def _conversation(name: str, value: Json) -> Conversation:
    where = f"$.{brief(name)}"
    if not isinstance(value, dict):
        return Conversation(_turns(value, where), name)
    _keys(value, where, required=("turns",), optional=("when",))
    if "when" in value and not (isinstance(value["when"], str) and value["when"]):
        _fail(f"{where}.when", "must be text that is not empty")
    return Conversation(_turns(value["turns"], f"{where}.turns"), name, value.get("when"))


def _turns(turns: Json, where: str) -> dict[int, Json]:
    return {
        2 * index + 1: _response(response, f"{where}[{index}]")
        for index, response in enumerate(_filled(turns, where))
    }


def _response(response: Json, where: str) -> Json:
    _has(response, where, ())
    _has(response.get("usage", {}), f"{where}.usage", ())
    if not isinstance(content := response.get("content", []), list):
        _fail(f"{where}.content", "must be a list of blocks")
    for index, block in enumerate(content):
        _has(block, f"{where}.content[{index}]", ("type",))
    return response


def _filled(value: Json, where: str) -> list[Json]:
    if not isinstance(value, list) or not value:
        _fail(where, "must be a list with at least one turn")
    return value


def _has(value: Json, where: str, required: tuple[str, ...]) -> None:
    if not isinstance(value, dict):
        _fail(where, "must be an object")
    for name in required:
        if value.get(name) is None:
            _fail(where, f"needs `{name}`")


def _keys(
    value: Json, where: str, required: tuple[str, ...], optional: tuple[str, ...] = ()
) -> None:
    _has(value, where, required)
    if unknown := sorted(value.keys() - {*required, *optional}):
        known = ", ".join(required + optional)
        _fail(where, f"has the unknown key `{brief(unknown[0])}`; the keys are {known}")


def _fail(where: str, problem: str) -> NoReturn:
    raise InvalidValue(f"{where} {problem}")

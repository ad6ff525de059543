"""From what a person wrote to the normalised document, or to one finding that says why not."""

import re
from collections.abc import Mapping
from contextlib import suppress

from pydantic_core import ErrorDetails, ValidationError

from ..values import InvalidValue, Json, LimitExceeded, brief, brief_json, parse_json, to_json
from .findings import InvalidGraph, quote

MAX_NODES = 100_000

_PIECE = 64  # Nodes or edges that are validated at once.
_UNIONS = re.compile(r"\.(nodes\[\d+\]|body|join|when)$")


def normalise(document: Mapping[str, Json] | str | bytes, source: str) -> dict[str, Json]:
    try:
        if isinstance(document, str | bytes):
            data = parse_json(document, source)
        else:
            _check_size(document)  # Before the copy as well, to refuse quickly.
            data = to_json(document)
        _check_size(data)
    except InvalidValue as error:
        code = error.code if isinstance(error, LimitExceeded) else "malformed_document"
        raise InvalidGraph([{"code": code, "message": str(error)}], source) from None

    try:
        with suppress(ValidationError):  # Validating it whole says where the mistake is.
            if (normalised := _in_pieces(data)) is not None:
                return normalised
        return _whole(data)
    except ValidationError as error:
        problems = error.errors(include_url=False)
        # A misspelt key is both unknown and missing, and its spelling is the better clue.
        shown = [p for p in problems if _location(p) == _location(problems[0])][:3]
        message = f"{_place(data, _location(shown[0]))}: " + "; ".join(map(_cause, shown))
        raise InvalidGraph([{"code": "malformed_document", "message": message}], source) from None


def _whole(data: Json) -> dict[str, Json]:
    from .document import Document

    return Document.model_validate(data).model_dump(by_alias=True, exclude_none=True)


def _in_pieces(data: Json) -> dict[str, Json] | None:
    """Normalise a large document a few nodes at a time, in place. None if it is not large.

    Each piece replaces its original, and its models are freed before the next are made. Were they
    all alive at once, the garbage collector would double the time that this takes.
    """
    match data:
        case {"nodes": list(nodes), "edges": list(edges)} if len(nodes) > _PIECE:
            empty = data | {"nodes": [], "edges": []}
            for key, items in (("nodes", nodes), ("edges", edges)):
                for start in range(0, len(items), _PIECE):
                    piece = slice(start, start + _PIECE)
                    items[piece] = _whole(empty | {key: items[piece]})[key]
            return _whole(empty) | {"nodes": nodes, "edges": edges}
    return None


def _check_size(document: object) -> None:
    count, pending = 0, [document]
    while pending:
        current = pending.pop()
        nodes = current.get("nodes") if isinstance(current, Mapping) else None
        if not isinstance(nodes, list):
            continue
        count += len(nodes)
        if count > MAX_NODES:
            raise LimitExceeded(f"it has too many nodes; the limit is {MAX_NODES:,} per document")
        for node in nodes:
            if type(node) is dict and node.get("kind") in ("map", "fold"):
                match node:
                    case {"payload": {"body": {"value": body}}}:
                        pending.append(body)


def _place(data: Json, location: tuple[int | str, ...]) -> str:
    """The object at fault, as a path in the document, and the node that it belongs to."""
    path, node, tag_follows = "", "", False
    for step in location:
        if tag_follows:  # pydantic names the member of a union as if it were a key.
            tag_follows = False
            continue
        path += f"[{step}]" if isinstance(step, int) else f".{brief(step, 40)}"
        data = data[step]
        tag_follows = _UNIONS.search(path[-24:]) is not None
        match data:
            case {"payload": {"id": str(name)}}:
                node = f" (node {quote(name)})"
    return (path.removeprefix(".") or "the document") + node


def _location(problem: ErrorDetails) -> tuple[int | str, ...]:
    about_key = problem["type"] in ("missing", "extra_forbidden")
    return problem["loc"][:-1] if about_key else problem["loc"]


def _cause(problem: ErrorDetails) -> str:
    found = brief_json(problem["input"], 40)
    match problem["type"]:
        case "missing":
            return f"{quote(str(problem['loc'][-1]))} is missing"
        case "extra_forbidden":
            return f"{quote(str(problem['loc'][-1]))} is not a known key"
        case "union_tag_not_found":
            return "`kind` is missing"
        case "union_tag_invalid":
            kinds = problem["ctx"]["expected_tags"].replace("'", "`")
            return f"kind {quote(problem['ctx']['tag'])} is not one of {kinds}"
        case "model_type" | "model_attributes_type" | "dict_type":
            return f"expected an object, found {found}"
        case "value_error":
            return str(problem["ctx"]["error"])
    return f"{problem['msg'].replace('Input should be', 'expected')}, found {found}"

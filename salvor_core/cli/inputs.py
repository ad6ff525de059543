"""Reading what a person passes to a command, and the options that several commands share."""

import os
import sys
from collections.abc import Callable
from typing import Any

import click

from ..graph import Graph
from ..values import (
    MAX_VALUE_BYTES,
    InvalidValue,
    Json,
    parse_json,
    parse_toml,
    validate_labels,
)
from ..values.text import check_size, not_utf8

# Shells complete it as a path. The code that reads the file reports any problem.
FILE = click.Path(readable=False)


def read_file(path: str, limit: int = MAX_VALUE_BYTES + 1) -> bytes:
    """Read a file, or standard input for `-`.

    Reading stops one byte past the size limit, which is enough for the parser to refuse it.
    """
    try:
        if path == "-":
            return sys.stdin.buffer.read(limit)
        with open(os.path.expanduser(path), "rb") as file:
            return file.read(limit)
    except OSError as error:
        raise InvalidValue(f"{path or repr(path)} cannot be read: {error.strerror}") from None


def read_text(path: str) -> str:
    check_size(data := read_file(path), _file_name(path))
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise not_utf8(error, _file_name(path)) from None


def names_file(argument: str) -> bool:
    """Whether an argument that may be a file or a run's id is meant as a file."""
    suffixed = argument.lower().endswith((".json", ".jsonl"))
    return suffixed or argument == "-" or (os.path.exists(argument) and not os.path.isdir(argument))


def source_of(argument: str, flag: str) -> str:
    """What to call a JSON argument in an error."""
    return _file_name(argument[1:]) if argument.startswith("@") else flag


def read_json(argument: str, flag: str) -> Json:
    """The value of a flag that takes JSON text, `@FILE` or `@-`."""
    if argument.startswith("@"):
        return parse_json(read_file(argument[1:]), source_of(argument, flag))
    try:
        return parse_json(argument, flag)
    except InvalidValue as error:
        if argument.lstrip().startswith(("{", "[", '"')):
            raise
        hint = "write @ before a file's name, and text in quotes of its own, as '\"Hello\"'"
        raise InvalidValue(f"{error}; {hint}") from None


def read_graph(path: str) -> Graph:
    return Graph.parse(read_file(path), _file_name(path))


def read_messages(path: str) -> list[Json]:
    """A history from elsewhere: a list of messages, or an object that has them as `messages`."""
    from ..loop.imported import accept_messages

    given = parse_json(read_file(path), _file_name(path))
    try:
        return accept_messages(given.get("messages") if isinstance(given, dict) else given)
    except InvalidValue as error:
        raise InvalidValue(f"{_file_name(path)}: {error}") from None


def read_toml(path: str) -> dict[str, Any]:
    return parse_toml(read_file(path), _file_name(path))


def _file_name(path: str) -> str:
    return "standard input" if path == "-" else path


def _labels(_ctx: click.Context, _option: object, pairs: tuple[str, ...]) -> dict[str, str]:
    labels: dict[str, str] = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not (key and equals):
            raise click.BadParameter(f"{pair!r} is not KEY=VALUE.")
        if labels.setdefault(key, value) != value:
            raise click.BadParameter(f"{key!r} is given two values.")
    return validate_labels(labels)


def _user_name() -> str | None:
    import getpass

    try:
        return getpass.getuser()
    except (KeyError, OSError):  # In a container, the user id may have no name.
        return None


def label_option(text: str = "Only runs with this label.") -> Callable[[Any], Any]:
    """Add `--label`. The command gets the values as the dictionary `labels`."""
    return click.option(
        "--label",
        "labels",
        metavar="KEY=VALUE",
        multiple=True,
        callback=_labels,
        help=f"{text} Repeatable.",
    )


json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
quiet_option = click.option("--quiet", "-q", is_flag=True, help="Print no progress.")
detach_option = click.option(
    "--detach", is_flag=True, help="Only record this, and leave the run to a worker."
)
by_option = click.option(
    "--by", metavar="NAME", default=_user_name, help="Who is doing this. [your user name]"
)
agents_option = click.option(
    "--agent",
    "agents",
    type=FILE,
    metavar="FILE",
    multiple=True,
    help="Make an agent file and its tools available. Repeatable.",
)
concurrency_option = click.option(
    "--concurrency",
    type=click.IntRange(min=1),
    default=64,
    metavar="N",
    help="Runs at a time. [64]",
)
recorded_graph_option = click.option(
    "--graph", type=FILE, metavar="FILE", help="Refuse unless this is the run's graph."
)

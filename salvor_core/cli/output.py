"""Writing to a terminal or a pipe. Control characters are escaped, since a terminal obeys them."""

import os
import sys
import traceback
from collections.abc import Iterable, Mapping, Sequence
from typing import TextIO

import click
import msgspec

from ..values import Json, printable, serialize

_BROKEN_PIPE = 141  # What a shell reports for a command that SIGPIPE ended.


def echo(text: str = "") -> None:
    """A result, on standard output. If nobody reads it any more, the command ends quietly."""
    _write_result(printable(text, keep="\n") + "\n")


def echo_piece(text: str) -> None:
    """Part of a result, with no line end added."""
    _write_result(printable(text.replace("\r\n", "\n"), keep="\n\t"))


def echo_json(value: Json) -> None:
    # `echo` writes control characters as `\uXXXX`, so the result is still JSON.
    echo(msgspec.json.format(serialize(value), indent=2).decode())


def echo_table(
    header: Sequence[str], rows: Iterable[Sequence[object]], colours: Mapping[str, str] = {}
) -> None:
    """Aligned columns. On a terminal, a cell whose text is in `colours` has that colour."""
    table = [list(header), *([printable(str(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    tints = colours if in_colour(sys.stdout) else {}

    def pad(cell: str, width: int) -> str:
        shown = click.style(cell, fg=tints[cell]) if cell in tints else cell
        return shown + " " * (width - len(cell))

    _write_result("".join("  ".join(map(pad, row, widths)).rstrip() + "\n" for row in table))


def note(text: str) -> None:
    """A remark, on standard error."""
    write_aside(printable(text, keep="\n") + "\n")


def complain(message: object) -> None:
    note(f"salvor: {printable(str(message))}")


def show_traceback(error: BaseException) -> None:
    note("".join(traceback.format_exception(error)).rstrip())


def write_aside(safe_text: str) -> None:
    """Write escaped text to standard error. If nobody reads it any more, the run still goes on."""
    try:
        sys.stderr.write(safe_text)
        sys.stderr.flush()
    except OSError:
        _discard(sys.stderr)


def is_terminal(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"


def in_colour(stream: TextIO) -> bool:
    return (
        is_terminal(stream) and not os.environ.get("NO_COLOR") and os.environ.get("CLICOLOR") != "0"
    )


def _write_result(safe_text: str) -> None:
    try:
        sys.stdout.write(safe_text)
        sys.stdout.flush()
    except OSError as error:
        _discard(sys.stdout)
        if isinstance(error, BrokenPipeError):
            raise click.exceptions.Exit(_BROKEN_PIPE) from None
        raise click.ClickException(f"The output cannot be written: {error.strerror}.") from None


def _discard(stream: TextIO) -> None:
    """Point a broken stream at the null device, or flushing it at exit would fail again."""
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())

"""What users' code raised, kept for the developer: in the run's log, and once in `logging`."""

import logging
import traceback
from types import TracebackType

from ..specs import ToolError
from ..values import brief, describe_exception, printable, to_json

_LONGEST = 16_000  # Characters. The end has the place and the message, so more of it is kept.

logger = logging.getLogger("salvor")


class Tracebacks:
    """The tracebacks of one call's attempts. One that repeats an earlier one is left out."""

    def __init__(self, run_id: str, source: str) -> None:
        self._run_id, self._source = run_id, source
        self._texts: list[str] = []

    @property
    def text(self) -> str | None:
        return _shorten("\n\n".join(self._texts)) or None

    def add(self, error: BaseException) -> None:
        frames = _from_users_code(error.__traceback__)
        lines = traceback.format_exception(type(error), error, frames)
        if (text := to_json(_shorten("".join(lines).rstrip()))) in self._texts:
            return
        self._texts.append(text)
        level = logging.INFO if isinstance(error, ToolError) else logging.WARNING
        if logger.isEnabledFor(level):
            parts = self._run_id, printable(self._source), brief(describe_exception(error), 600)
            cause = type(error), error, frames
            record = logger.makeRecord(
                logger.name, level, __file__, 0, "In run %s, %s raised %s", parts, cause
            )
            # Formatters use this text in place of their own.
            record.exc_text = printable(text, keep="\n")
            logger.handle(record)


def report_error(run_id: str, source: str, error: BaseException) -> str | None:
    """Log one error, and return its traceback to be recorded."""
    tracebacks = Tracebacks(run_id, source)
    tracebacks.add(error)
    return tracebacks.text


def _from_users_code(frames: TracebackType | None) -> TracebackType | None:
    while frames is not None:
        module = frames.tb_frame.f_globals.get("__name__", "")
        if module.partition(".")[0] not in ("salvor_core", "anyio", "asyncio"):
            break
        frames = frames.tb_next
    return frames


def _shorten(text: str) -> str:
    if len(text) <= _LONGEST:
        return text
    return f"{text[: _LONGEST // 4]}\n  [...]\n{text[-_LONGEST * 3 // 4 :]}"

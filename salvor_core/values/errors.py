"""The root of the error tree."""


class SalvorError(Exception):
    """Base of every refusal. `code` is stable, for programs; the message is for people."""

    code = "error"


class InvalidValue(SalvorError, ValueError):
    """A value cannot be recorded, or does not have the shape that was asked for."""

    code = "bad_request"


class LimitExceeded(InvalidValue):
    """Input is past one of the stated limits."""

    code = "limit_exceeded"


_TRACEBACK = "Traceback (most recent call last)"
_MAX_INNER_ERRORS = 5


def describe_exception(error: BaseException, depth: int = 0) -> str:
    """The error, its causes and its inner errors as one text. A model may see this."""
    parts: list[str] = []
    current: BaseException | None = error
    for _ in range(8):  # The chain of causes may be circular.
        if current is None:
            break
        try:
            text = str(current)
        except Exception:
            text = ""
        if _TRACEBACK in text:  # A process pool makes the worker's traceback the cause.
            if parts:
                break
            text = text.partition(_TRACEBACK)[0].rstrip()
        if isinstance(current, BaseExceptionGroup) and depth < 3:
            inner = current.exceptions[:_MAX_INNER_ERRORS]
            text += f" [{'; '.join(describe_exception(each, depth + 1)[:500] for each in inner)}]"
        name = type(current).__name__
        if not isinstance(current, SalvorError) or not text:
            text = f"{name}: {text}" if text else name
        if not any(text in part for part in parts):
            parts.append(text)
        current = current.__cause__
    return ": ".join(parts)

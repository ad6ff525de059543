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


def describe_exception(error: BaseException) -> str:
    """The error and its causes as one line of plain data."""
    parts: list[str] = []
    current: BaseException | None = error
    for _ in range(8):  # Causes may form a ring.
        if current is None:
            break
        try:
            text = str(current)
        except Exception:
            text = ""
        name = type(current).__name__
        if not isinstance(current, SalvorError) or not text:
            text = f"{name}: {text}" if text else name
        if not any(text in part for part in parts):
            parts.append(text)
        current = current.__cause__
    return ": ".join(parts)

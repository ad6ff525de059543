"""What a provider's refusal means: whether to try again, when, and whether it was paid for."""

import math
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

from salvor_core import Json
from salvor_core.specs import ModelError
from salvor_core.toolkit import as_text, decode

from .diagnosis import diagnose

_OUT_OF_MONEY = ("spend_limit_reached", "insufficient_quota", "billing_error")
_OUR_FAULT = ("invalid", "authentication", "permission", "not_found", "policy", "context", "image")


class Refusal(ModelError):
    """A failure that the server reported. `status` is 200 if it came inside the reply."""

    def __init__(self, message: str, status: int, said: str, **fields: Any) -> None:
        super().__init__(message, **fields)
        self.status, self.said = status, said


def refused(status: int, headers: Mapping[str, str], body: bytes) -> Refusal:
    """The error for a reply whose status is not 2xx."""
    try:
        said = decode(body)
    except (ValueError, RecursionError):
        said = body.decode(errors="replace").strip()
    words, codes = _read(said)
    retryable = status in (408, 409, 429) or status >= 500
    if headers.get("x-should-retry") in ("true", "false"):
        retryable = headers["x-should-retry"] == "true"
    retryable &= not any(code.endswith(_OUT_OF_MONEY) for code in codes)
    request_id = headers.get("request-id") or headers.get("x-request-id")
    return Refusal(
        f"HTTP {status}: {words}" + (f" (request {request_id})" if request_id else ""),
        status,
        words,
        retryable=retryable,
        # Any other 5xx may come from a gateway that gave up on a model still at work.
        billed=status >= 500 and status not in (503, 529),
        retry_after=_retry_after(headers) if retryable else None,
    )


def interrupted(said: Json) -> Refusal:
    """The error for a failure that is reported after HTTP 200."""
    words, codes = _read(said)
    final = any(
        code.endswith(_OUT_OF_MONEY)
        or code in ("400", "401", "402", "403", "404", "413", "422")
        or any(word in code for word in _OUR_FAULT)
        for code in codes
    )
    return Refusal(f"the reply ended in an error: {words}", 200, words, retryable=not final)


def cut_short() -> ModelError:
    return ModelError("the stream ended before the reply did", retryable=True)


def reworded(error: ModelError, message: str, *, attached: bool, replying: bool) -> ModelError:
    """The error for the core. Say whether the request had attachments, and the reply any text."""
    kind, limit = error.kind, error.limit
    if isinstance(error, Refusal):
        kind, limit = diagnose(error.said, error.status, attached)
    retryable, billed = error.retryable, error.billed
    if kind is not None:
        retryable = kind == "slip"
        # A slip is a reply, and is paid for. The other kinds turn the request away.
        billed = kind == "slip" or (billed and replying)
    return ModelError(
        message,
        retryable=retryable,
        billed=billed,
        retry_after=error.retry_after if retryable else None,
        kind=kind,
        limit=limit,
    )


def _read(said: Json) -> tuple[str, list[str]]:
    """The message and the codes of an error, in any of the shapes that servers give it."""
    if isinstance(said, list) and said:  # Gemini wraps it in a list.
        said = said[0]
    error = (said.get("error") or said) if isinstance(said, dict) else said
    if not isinstance(error, dict):
        return as_text(error) or "no details given", []
    details = error.get("details")
    detail = details.get("error_code") if isinstance(details, dict) else None
    codes = [as_text(code) for code in (error.get("type"), error.get("code"), detail) if code]
    message = as_text(error.get("message") or error)
    match error:
        case {"metadata": {"raw": raw}}:  # OpenRouter's own message says only that it failed.
            message += f": {as_text(raw)}"
        case {"n_ctx": int(window)} if str(window) not in message:  # llama.cpp
            message += f" (n_ctx: {window})"
    return f"{message} [{', '.join(codes)}]" if codes else message, codes


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for name, per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            if 0 <= (seconds := float(headers[name]) / per_second) < math.inf:
                return seconds
    with suppress(KeyError, ValueError, OverflowError):
        return max(0.0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return None

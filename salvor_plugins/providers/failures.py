"""What a provider's refusal means: whether to try again, when, and whether it was paid for."""

import math
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime

from salvor_core import Json
from salvor_core.specs import ModelError
from salvor_core.toolkit import as_text, decode

_OUT_OF_MONEY = ("spend_limit_reached", "insufficient_quota", "billing_error")
_OUR_FAULT = ("invalid", "authentication", "permission", "not_found", "policy", "context", "image")


def refused(status: int, headers: Mapping[str, str], body: bytes) -> ModelError:
    """The error for a reply whose status is not 2xx."""
    try:
        said = decode(body)
    except (ValueError, RecursionError):
        said = body.decode(errors="replace").strip()
    message, codes = _read(said)
    retryable = status in (408, 409, 429) or status >= 500
    if headers.get("x-should-retry") in ("true", "false"):
        retryable = headers["x-should-retry"] == "true"
    retryable &= not any(code.endswith(_OUT_OF_MONEY) for code in codes)
    if request_id := headers.get("request-id") or headers.get("x-request-id"):
        message += f" (request {request_id})"
    return ModelError(
        f"HTTP {status}: {message}",
        retryable=retryable,
        # Any other 5xx may come from a gateway that gave up on a model still at work.
        billed=status >= 500 and status not in (503, 529),
        retry_after=_retry_after(headers) if retryable else None,
    )


def interrupted(said: Json) -> ModelError:
    """The error for a failure that is reported after HTTP 200."""
    message, codes = _read(said)
    final = any(
        code.endswith(_OUT_OF_MONEY)
        or code in ("400", "401", "402", "403", "404", "413", "422")
        or any(word in code for word in _OUR_FAULT)
        for code in codes
    )
    return ModelError(f"the reply ended in an error: {message}", retryable=not final)


def cut_short() -> ModelError:
    return ModelError("the stream ended before the reply did", retryable=True)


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
    return f"{message} [{', '.join(codes)}]" if codes else message, codes


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for name, per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            if 0 <= (seconds := float(headers[name]) / per_second) < math.inf:
                return seconds
    with suppress(KeyError, ValueError, OverflowError):
        return max(0.0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return None

"""What can go wrong with a server, and hiding credentials in its messages."""

import re

from salvor_core import Json, SalvorError
from salvor_core.toolkit import printable

from ..redaction import spellings_of

# Anything shorter is a switch such as `1` or `on`, and hiding it would garble every message.
_MIN_SECRET_LENGTH = 4


class McpUnavailable(SalvorError):
    """A server could not be started or reached, so nothing was asked of it."""

    code = "mcp_unavailable"


class SignInNeeded(McpUnavailable):
    """A server wants a person to sign in first."""


class McpCallError(SalvorError):
    """A call failed after it was sent, so it may have had its effect."""

    code = "mcp_call_failed"


class ErrorAnswer(McpCallError):
    """The server itself answered a call with an error."""

    def __init__(self, message: str, rpc_code: int | None = None, data: Json = None) -> None:
        super().__init__(message)
        self.rpc_code, self.data = rpc_code, data


class Redactor:
    """Knows the credentials that one server was given, which it may repeat in its errors."""

    def __init__(self) -> None:
        self._secrets: frozenset[str] = frozenset()
        self._pattern: re.Pattern[str] | None = None

    def hide(self, secret: str) -> None:
        # Standard error is cleaned a line at a time, so each line of a secret is hidden too.
        forms = {*spellings_of(secret), *map(str.strip, secret.splitlines())}
        forms = {form for form in forms if len(form) >= _MIN_SECRET_LENGTH}
        if not forms <= self._secrets:
            self._secrets |= forms
            longest_first = sorted(self._secrets, key=len, reverse=True)
            self._pattern = re.compile("|".join(map(re.escape, longest_first)))

    def clean(self, text: str, keep: str = "") -> str:
        """The text without credentials, and without controls other than those in `keep`."""
        return printable(self._pattern.sub("[hidden]", text) if self._pattern else text, keep)

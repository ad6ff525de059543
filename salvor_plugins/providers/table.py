"""The settings that a user may give a provider. `Settings` holds their defaults."""

import math
from typing import Annotated

from ..validation import Table, Variable, is_identifier, must_be, number, one_of
from .settings import HEADER_NAME, HEADER_VALUE


def _are_headers(headers: dict[str, str]) -> bool:
    return all(HEADER_NAME.fullmatch(k) and HEADER_VALUE.fullmatch(v) for k, v in headers.items())


_Positive = Annotated[int, must_be("a positive whole number", lambda value: value > 0)]
_Retries = Annotated[int, must_be("a whole number, 0 or more", lambda value: value >= 0)]
_Timeout = Annotated[float, number("a positive number", lambda value: 0 < value < math.inf)]
_FieldName = Annotated[str, must_be("the name of a request field", is_identifier)]
_Headers = Annotated[
    dict[str, str], must_be("a table of header names and one-line ASCII values", _are_headers)
]


class ProviderTable(Table):
    base_url: str | None = None
    api_key: str | None = None
    api_key_env: Variable | None = None
    api_key_kind: Annotated[str, one_of("api_key", "oauth")] | None = None
    headers: _Headers | None = None
    max_retries: _Retries | None = None
    timeout_seconds: _Timeout | None = None
    requests_per_minute: _Positive | None = None
    tokens_per_minute: _Positive | None = None
    max_tokens_field: _FieldName | None = None
    context_window: _Positive | None = None
    max_reply_tokens: _Positive | None = None
    prompt_caching: bool | None = None
    attachments: bool | None = None

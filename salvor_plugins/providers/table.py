"""The settings that a user may give a provider. `Settings` holds their defaults."""

import math
import os
from typing import Annotated, Any

from ..validation import Number, Table, Variable, is_identifier, must_be, number, one_of
from .settings import API_VERSION, are_headers

_Key = Annotated[Any, must_be("text or a function", lambda v: isinstance(v, str) or callable(v))]
_Path = Annotated[Any, must_be("a path", lambda value: isinstance(value, str | os.PathLike))]
_Command = Annotated[str | list[str], must_be("a command, or a list of its arguments", bool)]
_Version = Annotated[str, must_be("a version such as 2025-04-01-preview", API_VERSION.fullmatch)]
_Positive = Annotated[int, must_be("a positive whole number", lambda value: value > 0)]
_Retries = Annotated[int, must_be("a whole number, 0 or more", lambda value: value >= 0)]
_Timeout = Annotated[float, number("a positive number", lambda value: 0 < value < math.inf)]
_FieldName = Annotated[str, must_be("the name of a request field", is_identifier)]
_Headers = Annotated[
    dict[str, str], must_be("a table of header names and one-line ASCII values", are_headers)
]


class ProviderTable(Table):
    base_url: str | None = None
    api_version: _Version | None = None
    api_key: _Key = None
    api_key_env: Variable | None = None
    api_key_file: _Path = None
    api_key_command: _Command | None = None
    api_key_seconds: Number | None = None
    api_key_kind: Annotated[str, one_of("api_key", "bearer", "oauth")] | None = None
    headers: _Headers | None = None
    max_retries: _Retries | None = None
    timeout_seconds: _Timeout | None = None
    requests_per_minute: _Positive | None = None
    tokens_per_minute: _Positive | None = None
    input_tokens_per_minute: _Positive | None = None
    output_tokens_per_minute: _Positive | None = None
    max_tokens_field: _FieldName | None = None
    context_window: _Positive | None = None
    max_reply_tokens: _Positive | None = None
    strict: bool | None = None
    prompt_caching: bool | None = None
    attachments: bool | None = None

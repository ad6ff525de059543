"""How to reach a provider. No message here quotes a value, since any might be a misplaced key."""

import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from salvor_core.specs import ConfigError
from salvor_core.toolkit import brief, present
from salvor_plugins.spellings import spellings_of

from ..tables import BOOLEAN, TEXT, URL, VARIABLE, Kind
from .catalog import Provider

_HEADER_NAME = re.compile(r"[A-Za-z0-9_-]+")
_HEADER_VALUE = re.compile(r"[!-~]([ -~]*[!-~])?")
_SECRET_HEADER = re.compile("auth|cookie|key|secret|token", re.IGNORECASE)


@dataclass(frozen=True)
class Settings:
    base_url: str
    max_tokens_field: str
    api_key: str | None = field(default=None, repr=False)
    api_key_env: str | None = None
    api_key_kind: str = "api_key"
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    max_retries: int = 2
    timeout_seconds: float = 300  # Of silence, not for the whole reply.
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None
    prompt_caching: bool = True
    attachments: bool = True

    @classmethod
    def read(cls, provider: Provider, given: Mapping[str, Any]) -> "Settings":
        values = present(**given)
        for name, value in values.items():
            if name not in _RULES:
                raise ConfigError(
                    f"provider `{provider.name}` has no setting `{brief(name)}`;"
                    f" the settings are {', '.join(_RULES)}"
                )
            if not (kind := _RULES[name]).accepts(value):
                raise ConfigError(f"`{name}` of provider `{provider.name}` must be {kind.name}")
        values["base_url"] = _base_url(provider, values.get("base_url"))
        values.setdefault("max_tokens_field", provider.max_tokens_field)
        return cls(**values)


def _text(pattern: re.Pattern[str]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, str) and bool(pattern.fullmatch(value))


def _headers(value: Any) -> bool:
    return (
        isinstance(value, Mapping)
        and all(map(_text(_HEADER_NAME), value))
        and all(map(_text(_HEADER_VALUE), value.values()))
    )


_POSITIVE = Kind("a positive whole number", lambda value: type(value) is int and value > 0)
_RULES = {
    "base_url": TEXT,
    "api_key": TEXT,
    "api_key_env": Kind("the name of an environment variable", VARIABLE.accepts),
    "api_key_kind": Kind("`api_key` or `oauth`", lambda value: value in ("api_key", "oauth")),
    "headers": Kind("a table of header names and one-line ASCII values", _headers),
    "max_retries": Kind("a whole number, 0 or more", lambda v: type(v) is int and v >= 0),
    "timeout_seconds": Kind(
        "a positive number", lambda value: type(value) in (int, float) and 0 < value < math.inf
    ),
    "requests_per_minute": _POSITIVE,
    "tokens_per_minute": _POSITIVE,
    "max_tokens_field": Kind("the name of a request field", VARIABLE.accepts),
    "prompt_caching": BOOLEAN,
    "attachments": BOOLEAN,
}


def _base_url(provider: Provider, given: str | None) -> str:
    source, url = f"`base_url` of provider `{provider.name}`", given
    if url is None and (url := os.environ.get(provider.base_url_env or "", "").strip()):
        source = f"${provider.base_url_env}"
        if provider.name == "ollama" and "://" not in url:  # Ollama's own spelling: host[:port].
            url = f"http://{url}" if re.search(r":\d+(/|$)", url) else f"http://{url}:11434"
    elif given is None:
        url = provider.base_url
    url = (url or "").strip().rstrip("/")
    if not URL.accepts(url):
        raise ConfigError(f"{source} must be a URL that starts with http:// or https://")
    parts = urlsplit(url)
    if "@" in parts.netloc or "?" in url or "#" in url:
        raise ConfigError(
            f"{source} must have no user, password or query, because URLs are logged;"
            " use `api_key_env` or `headers`"
        )
    if provider.api == "messages":
        return url.removesuffix("/v1")
    return url if parts.path else f"{url}/v1"


@dataclass(frozen=True)
class Key:
    secret: str = field(repr=False)
    source: str  # The variable or setting that it came from.


def current_key(provider: Provider, settings: Settings) -> Key | None:
    """Read afresh for each call, so that a rotated key takes effect at once."""
    variables = (settings.api_key_env,) if settings.api_key_env else provider.key_envs
    offers = {"api_key": settings.api_key} | {name: os.environ.get(name) for name in variables}
    for source, value in offers.items():
        if secret := (value or "").strip():
            if not _HEADER_VALUE.fullmatch(secret):
                raise ConfigError(
                    f"the key in {source} has a line break or a character that is not ASCII;"
                    " copy it again"
                )
            return Key(secret, source)
    if provider.vendor and settings.base_url == provider.base_url:
        raise ConfigError(f"provider `{provider.name}` needs a key; set {variables[0]}")
    return None


def redact(text: str, key: Key | None, settings: Settings) -> str:
    """Remove credentials from what a server said, in the spellings that an echo may have."""
    secrets = [v.split()[-1] for name, v in settings.headers.items() if _SECRET_HEADER.search(name)]
    for secret in [key.secret, *secrets] if key else secrets:
        for spelling in sorted(spellings_of(secret), key=len, reverse=True):
            text = text.replace(spelling, "[redacted]")
    return text

"""A provider's key, from wherever the settings say. No message here quotes what a source gave."""

import asyncio
import inspect
import math
import os
import re
import shlex
import subprocess
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from salvor_core.specs import ConfigError, ModelError

from ..redaction import spellings_of
from .catalog import Provider, vendor_at
from .loops import PerLoop
from .settings import HEADER_VALUE, Settings

RENEWAL_SECONDS = 60
_SECRET_HEADER = re.compile("auth|cookie|key|secret|token", re.IGNORECASE)


@dataclass(frozen=True)
class Key:
    secret: str = field(repr=False)
    source: str  # The variable or setting that it came from.
    issued: bool = False  # By a function or a command, as a token that expires is.

    @classmethod
    def read(cls, value: object, source: str, issued: bool = False) -> "Key":
        if not isinstance(value, str) or not value.strip():
            raise ConfigError(f"{source} gave no key; it must give the key alone, as text")
        if not HEADER_VALUE.fullmatch(value.strip()):
            raise ConfigError(
                f"the key in {source} has a line break or a character that is not ASCII;"
                " copy it again"
            )
        return cls(value.strip(), source, issued)


class Keys:
    """Gives the key afresh for each call. Only a command's is kept for a while."""

    def __init__(self, provider: Provider, settings: Settings) -> None:
        self._provider, self._settings = provider, settings
        self._issues = callable(settings.api_key) or settings.api_key_command is not None
        self._kept: Key | None = None
        self._kept_until = -math.inf
        self._renewing = PerLoop(asyncio.Lock)

    def check(self) -> None:
        if not self._issues:
            self._stored()

    def account(self, key: Key | None) -> int:
        """Tells apart those who share a URL, but stays the same when a token is renewed."""
        settings = self._settings
        renewable = settings.api_key_command or settings.api_key_file
        if callable(settings.api_key):
            return id(settings.api_key)
        return hash(str(renewable) if renewable else key and key.secret)

    async def current(self, refused: Key | None = None) -> Key | None:
        """`refused` is a key that the server has just turned down."""
        if not self._issues:
            return self._stored()
        if callable(self._settings.api_key):
            return Key.read(await self._issue("api_key"), "api_key", issued=True)
        async with self._renewing.get():
            if self._kept is refused or time.monotonic() >= self._kept_until:
                printed = await self._issue("api_key_command")
                self._kept = Key.read(printed, "api_key_command", issued=True)
                self._kept_until = time.monotonic() + self._settings.api_key_seconds
            return self._kept

    async def _issue(self, source: str) -> object:
        function = self._settings.api_key
        try:
            async with asyncio.timeout(RENEWAL_SECONDS):
                key = await asyncio.to_thread(function if callable(function) else self._run)
                return await key if inspect.isawaitable(key) else key
        except subprocess.CalledProcessError as error:
            why = f"exited with status {error.returncode}; run it yourself to see why"
        except Exception as error:  # Its text may hold a credential.
            why = f"failed with {type(error).__name__}"
        raise ModelError(
            f"`{source}` of provider `{self._provider.name}` {why}", retryable=True, billed=False
        )

    def _run(self) -> str:
        command = self._settings.api_key_command or ()
        return subprocess.check_output(
            shlex.split(command) if isinstance(command, str) else command,
            stdin=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            timeout=RENEWAL_SECONDS,
            text=True,
        )

    def _stored(self) -> Key | None:
        provider, settings = self._provider, self._settings
        if settings.api_key_file is not None:
            return Key.read(_read_file(settings.api_key_file), "api_key_file")
        own = () if settings.at_another_vendor else provider.key_envs
        variables = (settings.api_key_env,) if settings.api_key_env else own
        offers = {"api_key": settings.api_key} | {name: os.environ.get(name) for name in variables}
        for source, value in offers.items():
            if isinstance(value, str) and value.strip():
                return Key.read(value, source)
        signed = settings.headers.keys() & {"authorization", "api-key", "x-api-key"}
        vendor = provider.vendor if settings.base_url == provider.base_url else None
        if (vendor := vendor or vendor_at(settings.base_url)) and provider.key_envs and not signed:
            advice = f"`api_key_env`, since its `base_url` belongs to `{vendor}`"
            raise ConfigError(
                f"provider `{provider.name}` needs a key; set {next(iter(variables), advice)}"
            )
        return None


def _read_file(path: str | os.PathLike[str]) -> str:
    try:
        with Path(path).expanduser().open(errors="replace") as file:
            return file.read(2**16)
    except (OSError, ValueError) as error:
        why = getattr(error, "strerror", None) or "it is not a path"
    raise ConfigError(f"cannot read `api_key_file`: {why}")


def redact(text: str, keys: Iterable[Key | None], headers: Mapping[str, str]) -> str:
    """Remove credentials from what a server said, in the spellings that an echo may have."""
    secrets = [value.split()[-1] for name, value in headers.items() if _SECRET_HEADER.search(name)]
    secrets += [key.secret for key in keys if key]
    spellings = {spelling for secret in secrets for spelling in spellings_of(secret)}
    for spelling in sorted(spellings, key=len, reverse=True):
        text = text.replace(spelling, "[redacted]")
    return text

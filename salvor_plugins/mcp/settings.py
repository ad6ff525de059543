"""How to reach a server and how to treat its tools."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypedDict

from salvor_core import InvalidValue
from salvor_core.specs import EFFECTS, Effect, check_key_path
from salvor_core.toolkit import brief

from ..tables import BOOLEAN, SECONDS, TEXT, URL, VARIABLE, Kind, MapOf, Shape, one_of

DEFAULT_TIMEOUT = 60.0
DEFAULT_STARTUP_TIMEOUT = 60.0


class ServerOptions(TypedDict, total=False):
    command: str | os.PathLike[str]
    args: Sequence[str | os.PathLike[str]]
    env: Mapping[str, str | os.PathLike[str]]
    inherit_env: Sequence[str]
    cwd: str | os.PathLike[str]
    url: str
    bearer_token_env: str
    name: str
    mode: Literal["auto", "legacy", "modern"]
    timeout_seconds: float
    startup_timeout_seconds: float
    only: Sequence[str]
    effect_overrides: Mapping[str, Effect]
    idempotency_keys: Mapping[str, str]
    approval: bool | Sequence[str]
    errors_final: bool


_WORD = Kind("text", lambda v: isinstance(v, str | os.PathLike) and "\0" not in os.fspath(v))
_APPROVAL = Kind(
    "true, false or a list of tool names",
    lambda v: isinstance(v, bool) or (isinstance(v, list | tuple) and all(map(TEXT.accepts, v))),
)
SERVER_SHAPE: Mapping[str, Shape] = {
    "command": _WORD,
    "args": [_WORD],
    "env": MapOf(_WORD),
    "inherit_env": [VARIABLE],
    "cwd": _WORD,
    "url": URL,
    "bearer_token_env": VARIABLE,
    "name": TEXT,
    "mode": one_of("auto", "legacy", "modern"),
    "timeout_seconds": SECONDS,
    "startup_timeout_seconds": SECONDS,
    "only": [TEXT],
    "effect_overrides": MapOf(one_of(*EFFECTS)),
    "idempotency_keys": MapOf(TEXT),
    "approval": _APPROVAL,
    "errors_final": BOOLEAN,
}
_SCRIPT_SUFFIXES = (".py", ".js", ".mjs", ".cjs", ".ts", ".sh", ".rb", ".jar")


class Target(NamedTuple):
    """What identifies a server. Agents with equal targets share one."""

    name: str | None
    mode: str
    command: str
    args: tuple[str, ...]
    env: tuple[tuple[str, str], ...]
    inherit_env: tuple[str, ...]
    cwd: str
    url: str
    bearer_token_env: str | None

    @property
    def label(self) -> str:
        """Leaves out most arguments and most of a URL, since people put credentials in both."""
        if self.name:
            return brief(self.name)
        if self.url:
            from urllib.parse import urlsplit

            parts = urlsplit(self.url)
            return brief(f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}")
        script = [arg for arg in self.args if arg.endswith(_SCRIPT_SUFFIXES)][:1]
        return brief(" ".join(map(os.path.basename, [self.command, *script])))

    def __repr__(self) -> str:
        return f"MCP server `{self.label}`"


class ServerSettings:
    """One table of the shape `SERVER_SHAPE`. `key` says where it stands in its file."""

    def __init__(self, table: Mapping[str, Any], base_dir: Path, key: str = "") -> None:
        self._prefix = f"{key}." if key else ""
        self._check(table, f"`{key}`" if key else "an MCP server")
        # Fixed now, so that a restart after the process changes directory runs the same server.
        cwd = base_dir / table["cwd"] if "cwd" in table else Path()
        self.target = Target(
            name=table.get("name"),
            mode=table.get("mode", "auto"),
            command=os.fspath(table.get("command", "")),
            args=tuple(map(os.fspath, table.get("args", ()))),
            env=tuple(sorted((k, os.fspath(v)) for k, v in table.get("env", {}).items())),
            inherit_env=tuple(sorted(table.get("inherit_env", ()))),
            cwd=os.path.realpath(cwd) if "command" in table else "",
            url=table.get("url", ""),
            bearer_token_env=table.get("bearer_token_env"),
        )
        self.timeout: float = table.get("timeout_seconds", DEFAULT_TIMEOUT)
        self.startup_timeout: float = table.get("startup_timeout_seconds", DEFAULT_STARTUP_TIMEOUT)
        self.only: Sequence[str] | None = table.get("only")
        self.effect_overrides: Mapping[str, Effect] = table.get("effect_overrides", {})
        self.idempotency_keys: Mapping[str, str] = table.get("idempotency_keys", {})
        self.approval: bool | Sequence[str] = table.get("approval", False)
        self.errors_final: bool = table.get("errors_final", False)

    def named_tools(self) -> list[tuple[str, str]]:
        """Each tool name that the settings mention, after the key that mentions it."""
        mentions = {
            "only": self.only or (),
            "effect_overrides": self.effect_overrides,
            "idempotency_keys": self.idempotency_keys,
            "approval": () if isinstance(self.approval, bool) else self.approval,
        }
        return [(self._prefix + key, name) for key, names in mentions.items() for name in names]

    def _check(self, table: Mapping[str, Any], subject: str) -> None:
        if ("command" in table) == ("url" in table):
            raise InvalidValue(f"{subject} needs exactly one of `command` and `url`")
        if "command" in table and not os.fspath(table["command"]).strip():
            raise InvalidValue(f"`{self._prefix}command` is blank")
        needs = dict.fromkeys(("args", "env", "inherit_env", "cwd"), "command")
        for key, needed in (needs | {"bearer_token_env": "url"}).items():
            if table.get(key) and needed not in table:
                raise InvalidValue(f"`{self._prefix}{key}` goes only with `{needed}`")
        if any(not name or "=" in name or "\0" in name for name in table.get("env", {})):
            raise InvalidValue(f"`{self._prefix}env` has a name that is empty or contains `=`")
        for name, path in table.get("idempotency_keys", {}).items():
            try:
                check_key_path(brief(path, len(path)))
            except InvalidValue as error:
                key = f"{self._prefix}idempotency_keys.{brief(name)}"
                raise InvalidValue(f"`{key}`: {error}") from None

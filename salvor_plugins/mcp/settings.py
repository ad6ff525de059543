"""How to reach a server and how to treat its tools."""

# pydantic copies a default for each instance, so `[]` is safe.
# ruff: noqa: RUF012

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypedDict

from salvor_core import InvalidValue
from salvor_core.specs import EFFECTS, Effect, check_key_path
from salvor_core.toolkit import brief

from ..validation import Seconds, Table, Url, Variable, must_be, one_of


class ServerOptions(TypedDict, total=False):
    """The keys of `ServerTable`, as keyword arguments for type checkers."""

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


def _is_argument(value: object) -> bool:
    return isinstance(value, str | os.PathLike) and "\0" not in os.fspath(value)


_Argument = Annotated[Any, must_be("text", _is_argument)]
_Approval = Annotated[bool | list[str], must_be("true, false or a list of tool names")]


class ServerTable(Table):
    """One `[[mcp_servers]]` of an agent file or of the runtime's config."""

    command: _Argument = None
    args: list[_Argument] = []
    env: dict[str, _Argument] = {}
    inherit_env: list[Variable] = []
    cwd: _Argument = None
    url: Url = ""
    bearer_token_env: Variable | None = None
    name: str | None = None
    mode: Annotated[str, one_of("auto", "legacy", "modern")] = "auto"
    timeout_seconds: Seconds = 60.0
    startup_timeout_seconds: Seconds = 60.0
    only: list[str] | None = None
    effect_overrides: dict[str, Annotated[Effect, one_of(*EFFECTS)]] = {}
    idempotency_keys: dict[str, str] = {}
    approval: _Approval = False
    errors_final: bool = False


class ServersSection(Table):
    """The part of the runtime's config that lists servers."""

    mcp_servers: list[ServerTable] = []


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
    """A `ServerTable` whose keys agree with each other. `key` is its place in its file."""

    def __init__(self, table: ServerTable, base_dir: Path, key: str = "") -> None:
        self._prefix = f"{key}." if key else ""
        self._check(table.given(), f"`{key}`" if key else "an MCP server")
        # Resolved now, so that a restart runs the same server even after a change of directory.
        cwd = Path() if table.cwd is None else base_dir / table.cwd
        self.target = Target(
            name=table.name,
            mode=table.mode,
            command=os.fspath(table.command or ""),
            args=tuple(map(os.fspath, table.args)),
            env=tuple(sorted((name, os.fspath(value)) for name, value in table.env.items())),
            inherit_env=tuple(sorted(table.inherit_env)),
            cwd=os.path.realpath(cwd) if table.command else "",
            url=table.url,
            bearer_token_env=table.bearer_token_env,
        )
        self.timeout = table.timeout_seconds
        self.startup_timeout = table.startup_timeout_seconds
        self.only = table.only
        self.effect_overrides = table.effect_overrides
        self.idempotency_keys = table.idempotency_keys
        self.approval = table.approval
        self.errors_final = table.errors_final

    def named_tools(self) -> list[tuple[str, str]]:
        """A pair (key, tool name) for each tool that the settings mention."""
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


def servers_from(tables: Sequence[ServerTable], base_dir: Path) -> list[ServerSettings]:
    """Check the entries of an `mcp_servers` list without starting anything."""
    return [ServerSettings(table, base_dir, f"mcp_servers[{i}]") for i, table in enumerate(tables)]

"""How to reach a server and how to treat its tools."""

# pydantic copies a default for each instance, so `[]` is safe.
# ruff: noqa: RUF012

import os
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypedDict

from pydantic import BeforeValidator

from salvor_core import InvalidValue
from salvor_core.specs import EFFECTS, ConfigError, Effect, check_key_path
from salvor_core.toolkit import brief

from ..urls import is_http_url
from ..validation import Seconds, Table, Variable, must_be, one_of
from .variables import Variables, has_reference


class OAuthOptions(TypedDict, total=False):
    """The keys of `OAuthTable`, for type checkers."""

    grant: Literal["browser", "client_credentials"]
    issuer: str
    client_id: str
    client_secret: str
    scopes: Sequence[str]
    redirect_uri: str
    token_dir: str | os.PathLike[str]


class ServerOptions(TypedDict, total=False):
    """The keys of `ServerTable`, as keyword arguments for type checkers."""

    command: str | os.PathLike[str]
    args: Sequence[str | os.PathLike[str]]
    env: Mapping[str, str | os.PathLike[str]]
    env_file: str | os.PathLike[str]
    inherit_env: Sequence[str]
    cwd: str | os.PathLike[str]
    url: str
    transport: Literal["http", "sse"]
    bearer_token_env: str
    headers: Mapping[str, str]
    oauth: bool | OAuthOptions
    file: str | os.PathLike[str]
    mcpServers: Mapping[str, Mapping[str, Any]]
    name: str
    mode: Literal["auto", "legacy", "modern"]
    timeout_seconds: float
    max_timeout_seconds: float
    startup_timeout_seconds: float
    prefix: str
    only: Sequence[str]
    without: Sequence[str]
    effect_overrides: Mapping[str, Effect]
    idempotency_keys: Mapping[str, str]
    key_labels: Sequence[str]
    approval: bool | Sequence[str]
    errors_final: bool


def _is_argument(value: object) -> bool:
    return isinstance(value, str | os.PathLike) and "\0" not in os.fspath(value)


_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_SET_BY_TRANSPORT = re.compile(
    r"content-length|transfer-encoding|last-event-id|mcp-(session-id|protocol-version|method|name)",
    re.IGNORECASE,
)
_Argument = Annotated[Any, must_be("text", _is_argument)]
_Approval = Annotated[bool | list[str], must_be("true, false or a list of tool names")]
_Prefix = Annotated[
    str, must_be("up to 32 letters, digits, `_` and `-`", re.compile(r"(?a)[\w-]{0,32}").fullmatch)
]


class OAuthTable(Table):
    grant: Annotated[str, one_of("browser", "client_credentials")] = "browser"
    issuer: str = ""
    client_id: str = ""
    client_secret: str = ""
    scopes: list[str] | None = None
    redirect_uri: str = ""
    token_dir: _Argument = None


def _switch(value: object) -> object:
    return ({} if value else None) if isinstance(value, bool) else value


class ServerTable(Table):
    """One `[[mcp_servers]]` of an agent file or of the runtime's config."""

    command: _Argument = None
    args: list[_Argument] = []
    env: dict[str, _Argument] = {}
    env_file: _Argument = None
    inherit_env: list[Variable] = []
    cwd: _Argument = None
    url: str = ""
    transport: Annotated[str, one_of("http", "sse")] = "http"
    bearer_token_env: Variable | None = None
    headers: dict[str, str] = {}
    oauth: Annotated[OAuthTable | None, BeforeValidator(_switch)] = None
    file: _Argument = None
    mcpServers: dict[str, Any] = {}
    name: str | None = None
    mode: Annotated[str, one_of("auto", "legacy", "modern")] = "auto"
    timeout_seconds: Seconds = 60.0
    max_timeout_seconds: Seconds | None = None
    startup_timeout_seconds: Seconds = 60.0
    prefix: _Prefix | None = None
    only: list[str] | None = None
    without: list[str] = []
    effect_overrides: dict[str, Annotated[Effect, one_of(*EFFECTS)]] = {}
    idempotency_keys: dict[str, str] = {}
    key_labels: list[str] = []
    approval: _Approval = False
    errors_final: bool = False


class ServersSection(Table):
    """The keys that list servers, in the runtime's config or an agent file."""

    mcp_servers: list[ServerTable] = []
    mcpServers: dict[str, Any] = {}


_SCRIPT_SUFFIXES = (".py", ".js", ".mjs", ".cjs", ".ts", ".sh", ".rb", ".jar")
_GOES_WITH = {
    **dict.fromkeys(("args", "env", "env_file", "inherit_env", "cwd"), "command"),
    **dict.fromkeys(("transport", "bearer_token_env", "headers", "oauth"), "url"),
}


class OAuth(NamedTuple):
    """An `OAuthTable` with its variables filled in."""

    grant: str
    issuer: str
    client_id: str
    client_secret: str
    redirect_uri: str
    scopes: tuple[str, ...] | None
    token_dir: str


class Target(NamedTuple):
    """What identifies a server. Agents with equal targets share one. Only `label` may be shown."""

    label: str
    mode: str
    command: str
    args: tuple[str, ...]
    env: tuple[tuple[str, str], ...]
    inherit_env: tuple[str, ...]
    cwd: str
    url: str
    transport: str
    bearer_token_env: str | None
    headers: tuple[tuple[str, str], ...]  # With their references, which each request fills in.
    variables: Variables
    oauth: OAuth | None
    secrets: frozenset[str]

    def __repr__(self) -> str:
        return f"MCP server `{self.label}`"


class ServerSettings:
    """A `ServerTable` whose keys agree with each other. `key` is its place in its file.

    A server from `mcpServers` JSON has `variables`, and may refer to them in any key. Otherwise
    only `headers` and `oauth` may, since a `${...}` in `args` may be meant for a shell.
    """

    def __init__(
        self, table: ServerTable, base_dir: Path, key: str = "", variables: Variables | None = None
    ) -> None:
        self._table, self._variables = table, variables
        # Resolved now, so that a restart runs the same server even after a change of directory.
        self._base_dir, self._own_dir = base_dir.absolute(), Path.cwd()
        self._path = f"{key}." if key else ""
        self._check(table.given(), f"`{key}`" if key else "an MCP server")
        self.label = brief(table.name or _label(table))
        self.timeout = table.timeout_seconds
        self.max_timeout = table.max_timeout_seconds
        self.startup_timeout = table.startup_timeout_seconds
        self.uses_browser = table.oauth is not None and table.oauth.grant == "browser"
        self.prefix = table.prefix or ""
        # Such JSON has no `prefix`, because other clients tell servers' tools apart by themselves.
        self.prefix_on_clash = variables is not None and table.prefix is None
        self.only = table.only
        self.without = table.without
        self.effect_overrides = table.effect_overrides
        self.idempotency_keys, self.key_labels = table.idempotency_keys, table.key_labels
        self.approval = table.approval
        self.errors_final = table.errors_final

    @cached_property
    def target(self) -> Target:
        """Reads the environment, so it is not used until it is time to connect."""
        table, variables = self._table, self._variables or Variables()
        secrets: set[str] = set()

        def filled(key: str, value: str | os.PathLike[str] | None, always: bool = False) -> str:
            text = os.fspath(value or "")
            if self._variables is None and not always:
                return text
            return variables.expand(text, f"`{self._path}{key}`", secrets.add)

        env = {name: filled(f"env.{brief(name)}", value) for name, value in table.env.items()}
        if table.env_file is not None:
            env = self._read_env_file(filled("env_file", table.env_file)) | env
        cwd = self._own_dir if table.cwd is None else self._base_dir / filled("cwd", table.cwd)
        url = filled("url", table.url)
        if table.url and not is_http_url(url):
            raise ConfigError(f"the variables in `{self._path}url` do not give an http(s):// URL")
        for name, value in table.headers.items():
            filled(f"headers.{brief(name)}", value, always=True)  # To fail before connecting.
        oauth = None
        if given := table.oauth:
            texts = ("issuer", "client_id", "client_secret", "redirect_uri", "token_dir")
            values = {key: filled(f"oauth.{key}", getattr(given, key), True) for key in texts}
            if folder := values["token_dir"]:
                values["token_dir"] = str(self._base_dir / os.path.expanduser(folder))
            scopes = None if given.scopes is None else tuple(given.scopes)
            oauth = OAuth(grant=given.grant, scopes=scopes, **values)
            secrets.add(oauth.client_secret)
        return Target(
            label=self.label,
            mode=table.mode,
            command=filled("command", table.command),
            args=tuple(filled(f"args[{i}]", arg) for i, arg in enumerate(table.args)),
            env=tuple(sorted(env.items())),
            inherit_env=tuple(sorted(table.inherit_env)),
            cwd=os.path.realpath(cwd) if table.command else "",
            url=url,
            transport=table.transport,
            bearer_token_env=table.bearer_token_env,
            headers=tuple(sorted(table.headers.items())),
            variables=variables if table.headers else Variables(),
            oauth=oauth,
            secrets=frozenset(secrets),
        )

    def named_tools(self) -> list[tuple[str, str]]:
        """A pair (key, tool name) for each tool that the settings mention."""
        mentions = {
            "only": self.only or (),
            # Other clients keep the name of a disabled tool after its server has dropped it.
            "without": () if self._variables else self.without,
            "effect_overrides": self.effect_overrides,
            "idempotency_keys": self.idempotency_keys,
            "approval": () if isinstance(self.approval, bool) else self.approval,
        }
        return [(self._path + key, name) for key, names in mentions.items() for name in names]

    def _read_env_file(self, name: str) -> dict[str, str]:
        from dotenv import dotenv_values

        try:
            with open(self._base_dir / name, encoding="utf-8-sig") as file:
                values = dotenv_values(stream=file, interpolate=False)
        except (OSError, UnicodeError) as error:
            cause = getattr(error, "strerror", "it is not UTF-8 text")
            raise ConfigError(f"`{self._path}env_file` cannot be read: {cause}") from None
        return {name: value for name, value in values.items() if value is not None}

    def _check(self, table: Mapping[str, Any], subject: str) -> None:
        path = self._path
        if ("command" in table) == ("url" in table):
            raise InvalidValue(f"{subject} needs exactly one of `command` and `url`")
        if "command" in table and not os.fspath(table["command"]).strip():
            raise InvalidValue(f"`{path}command` is blank")
        url = table.get("url")
        if url is not None and not (is_http_url(url) or (self._variables and has_reference(url))):
            raise InvalidValue(f"`{path}url` must be an http:// or https:// URL")
        for key, needed in _GOES_WITH.items():
            if table.get(key) and needed not in table:
                raise InvalidValue(f"`{path}{key}` goes only with `{needed}`")
        if any(not name or "=" in name or "\0" in name for name in table.get("env", {})):
            raise InvalidValue(f"`{path}env` has a name that is empty or contains `=`")
        if table.get("max_timeout_seconds", 1e9) < self._table.timeout_seconds:
            raise InvalidValue(f"`{path}max_timeout_seconds` is less than `timeout_seconds`")
        for name, key_path in table.get("idempotency_keys", {}).items():
            try:
                check_key_path(brief(key_path, len(key_path)))
            except InvalidValue as error:
                raise InvalidValue(f"`{path}idempotency_keys.{brief(name)}`: {error}") from None
        self._check_credentials(subject)

    def _check_credentials(self, subject: str) -> None:
        table, path = self._table, self._path
        for name in table.headers:
            if not _HEADER_NAME.fullmatch(name):
                raise InvalidValue(f"`{path}headers` has a name that HTTP does not allow")
            if _SET_BY_TRANSPORT.fullmatch(name):
                raise InvalidValue(f"`{path}headers.{name}` is a header that the transport sets")
        if sum(map(bool, (authorizes(table.headers), table.bearer_token_env, table.oauth))) > 1:
            raise InvalidValue(
                f"{subject} takes only one of `bearer_token_env`, `oauth` and an `Authorization`"
                " header"
            )
        if oauth := table.oauth:
            # Without an issuer, the MCP server would choose who is sent the secret.
            needed = ["client_id", "issuer"] if oauth.client_secret else []
            if oauth.grant == "client_credentials":
                needed = ["client_id", "client_secret", "issuer"]
            if missing := [key for key in needed if not getattr(oauth, key)]:
                raise InvalidValue(
                    f"`{path}oauth.{missing[0]}` is missing; a client with a secret needs"
                    " `client_id`, `client_secret` and `issuer`, its authorization server's URL"
                )


def authorizes(headers: Mapping[str, str]) -> bool:
    return "authorization" in map(str.lower, headers)


def _label(table: ServerTable) -> str:
    """Leaves out most arguments and most of a URL, since people put credentials in both."""
    if table.url:
        from urllib.parse import urlsplit

        parts = urlsplit(table.url)
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
    script = [arg for arg in map(os.fspath, table.args) if arg.endswith(_SCRIPT_SUFFIXES)][:1]
    return " ".join(map(os.path.basename, [table.command, *script]))

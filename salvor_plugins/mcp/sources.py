"""The servers that settings list, in our own tables or in other clients' `mcpServers` JSON."""

import json
import logging
import re
from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from salvor_core import InvalidValue, Json
from salvor_core.toolkit import brief, parse_json, parse_toml

from ..validation import suggest
from .settings import ServerSettings, ServersSection, ServerTable, authorizes
from .variables import Variables

logger = logging.getLogger("salvor.mcp")

_SOURCES = ("file", "mcpServers")
_OWN_KEYS = ServerTable.model_fields.keys() - {*_SOURCES, "name", "transport"}
_TYPE_KEYS = ("type", "transport", "transportType")
_TRANSPORTS = {"stdio": None, "local": None, "sse": "sse", "http": "http", "streamablehttp": "http"}
_SPELLINGS = {
    **dict.fromkeys(("serverUrl", "httpUrl"), "url"),
    **dict.fromkeys(("disabledTools", "excludeTools"), "without"),
    **dict.fromkeys(("includeTools", "tools"), "only"),
    "envFile": "env_file",
    "auth": "oauth",
}
_OAUTH_SPELLINGS = {
    **dict.fromkeys(("clientId", "CLIENT_ID"), "client_id"),
    **dict.fromkeys(("clientSecret", "CLIENT_SECRET"), "client_secret"),
    "redirectUri": "redirect_uri",
}
# These are about another client's own interface. Clients disagree on the unit of `timeout`.
_IGNORED = {
    *("alwaysAllow", "autoApprove", "description", "dev", "disabled", "enabled", "gallery", "icon"),
    *("name", "sandboxEnabled", "source", "timeout", "trust", "version", *_TYPE_KEYS),
}
_STRING = r'"(?:[^"\\\n]|\\.)*"'
_COMMENT = re.compile(rf"({_STRING})|//[^\r\n]*|/\*[\s\S]*?\*/")
_TRAILING_COMMA = re.compile(rf"({_STRING})|,(?=\s*[]}}])")
_EDITOR_FOLDERS = (".vscode", ".cursor")


def servers_from(section: Mapping[str, Any], base_dir: Path) -> list[ServerSettings]:
    """Check the `mcp_servers` and `mcpServers` of a config or agent file. Starts nothing."""
    listed = ServersSection.read({key: section.get(key) for key in ServersSection.model_fields})
    servers = []
    for index, table in enumerate(listed.mcp_servers):
        servers += servers_of(table, base_dir, f"mcp_servers[{index}]")
    return servers + servers_of(ServerTable(mcpServers=listed.mcpServers), base_dir)


def servers_of(table: ServerTable, base_dir: Path, key: str = "") -> list[ServerSettings]:
    """The server that a table describes, or those in the JSON that it has or names."""
    given, path = table.given(), f"{key}." if key else ""
    if given.keys().isdisjoint(_SOURCES):
        return [ServerSettings(table, base_dir, key)]
    if len(given.keys() & {*_SOURCES, "command", "url"}) > 1:
        subject = f"`{key}`" if key else "an MCP server"
        raise InvalidValue(f"{subject} takes only one of `command`, `url`, `file` and `mcpServers`")
    overrides = {name: value for name, value in given.items() if name not in (*_SOURCES, "name")}
    if "file" not in given:
        variables = Variables.of_editor(str(base_dir.absolute()), {})
        entries = _Entries(table.mcpServers, f"{path}mcpServers", base_dir, variables, {})
        return entries.servers(table.name, overrides)
    file = (base_dir / Path(table.file).expanduser()).absolute()
    document = _read(file)
    try:
        return _entries_of_file(document, file).servers(table.name, overrides)
    except InvalidValue as error:
        raise InvalidValue(f"{brief(str(file), 300)}: {error}") from None


def servers_in_file(file: Path) -> list[ServerSettings]:
    """The servers of a file of any kind: an agent file, settings, or another client's JSON."""
    document = _read(file)
    if isinstance(document, dict) and ("mcp_servers" in document or "model" in document):
        return servers_from(document, file.parent)
    return servers_of(ServerTable(file=file), file.parent)


def _read(file: Path) -> Json:
    source = brief(str(file), 300)
    try:
        data = file.read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise InvalidValue(f"{source} cannot be read: {error.strerror}") from None
    except UnicodeError:
        raise InvalidValue(f"{source} is not UTF-8 text; save it as UTF-8") from None
    if file.suffix.lower() == ".toml":
        return parse_toml(text, source)
    # Editors allow comments and trailing commas. Blanking them keeps each line and column.
    for extra in (_COMMENT, _TRAILING_COMMA):
        text = extra.sub(lambda found: found[1] or re.sub(r"\S", " ", found[0]), text)
    return parse_json(text, source)


def _entries_of_file(document: Json, file: Path) -> "_Entries":
    match document:
        case {"mcpServers": entries}:
            key = "mcpServers"
        case {"servers": entries}:
            key = "servers"
        case {"mcp": {"servers": entries} as document}:  # VS Code's settings.json.
            key = "mcp.servers"
        case _:
            raise InvalidValue("it has neither `mcpServers` nor `servers` at its top level")
    if not isinstance(entries, dict):
        raise InvalidValue(f"`{key}` must be an object with a key for each server")
    inputs, defaults = document.get("inputs"), {}
    for each in inputs if isinstance(inputs, list) else ():
        match each:
            case {"id": str(name), "default": str(value)}:
                defaults[name] = value
    workspace = file.parent.parent if file.parent.name in _EDITOR_FOLDERS else file.parent
    variables = Variables.of_editor(str(workspace), defaults)
    return _Entries(entries, key, workspace, variables, {"cwd": "."})


class _Entries:
    """One `mcpServers` object. `for_commands` has defaults for the servers that we start."""

    def __init__(
        self,
        entries: Mapping[str, Any],
        key: str,
        base_dir: Path,
        variables: Variables,
        for_commands: Mapping[str, Any],
    ) -> None:
        self._entries, self._key, self._base_dir = entries, key, base_dir
        self._variables, self._for_commands = variables, for_commands

    def servers(self, chosen: str | None, overrides: Mapping[str, Any]) -> list[ServerSettings]:
        if chosen is not None and chosen not in self._entries:
            raise InvalidValue(
                f"`{self._key}` has no server `{brief(chosen)}`; {suggest(chosen, self._entries)}"
            )
        servers = []
        for name in self._entries if chosen is None else [chosen]:
            key, entry = f"{self._key}.{brief(name)}", self._entries[name]
            if not isinstance(entry, Mapping):
                raise InvalidValue(f"`{key}` must be an object")
            if _flag(entry, "disabled", False, key) or not _flag(entry, "enabled", True, key):
                if chosen is not None:
                    raise InvalidValue(f"`{key}` is disabled")
                continue
            table = ServerTable.read(self._table(name, _translate(entry, key), overrides), key)
            servers.append(ServerSettings(table, self._base_dir, key, self._variables))
        return servers

    def _table(
        self, name: str, own: dict[str, Any], overrides: Mapping[str, Any]
    ) -> dict[str, Any]:
        table = {**own, **overrides, "name": name}
        if isinstance(own.get("without"), list):  # A tool that either side disables stays so.
            table["without"] = own["without"] + overrides.get("without", [])
        if "command" in table:
            return {**self._for_commands, **table}
        # Other clients sign in whenever a server asks them to.
        headers = table.get("headers")
        has_token = "bearer_token_env" in table or (
            isinstance(headers, dict) and authorizes(headers)
        )
        return {"oauth": not has_token, **table}


def _translate(entry: Mapping[str, Any], key: str) -> dict[str, Any]:
    """Another client's keys as ours. Ours are allowed there too."""
    if _flag(entry, "sandboxEnabled", False, key):
        raise InvalidValue(f"`{key}.sandboxEnabled` asks for a sandbox, and Salvor has none")
    table: dict[str, Any] = {}
    for spelt, value in entry.items():
        name = _SPELLINGS.get(spelt, spelt)
        if value is None or (name in ("command", "url") and value == ""):
            continue
        if name in table:
            raise InvalidValue(f"`{key}` gives `{name}` twice, once as `{spelt}`")
        if name in _OWN_KEYS:
            table[name] = value
        elif name not in _IGNORED:
            _note_unknown(str(name), key)
    if table.get("only") == ["*"]:
        del table["only"]
    if isinstance(table.get("env"), Mapping):
        table["env"] = {k: _as_text(v) for k, v in table["env"].items() if v is not None}
    if isinstance(table.get("args"), list):
        table["args"] = list(map(_as_text, table["args"]))
    if isinstance(table.get("oauth"), Mapping):
        table["oauth"] = _translate_oauth(table["oauth"])
    return table | _transport(entry, table, key)


def _translate_oauth(given: Mapping[str, Any]) -> dict[str, Any] | bool:
    oauth = {_OAUTH_SPELLINGS.get(name, name): value for name, value in given.items()}
    if port := oauth.pop("callbackPort", None):
        oauth["redirect_uri"] = f"http://localhost:{port}/callback"
    if isinstance(oauth.get("scopes"), str):
        oauth["scopes"] = oauth["scopes"].split()
    return oauth if oauth.pop("enabled", True) else False


def _transport(entry: Mapping[str, Any], table: Mapping[str, Any], key: str) -> dict[str, str]:
    spelt = next((name for name in _TYPE_KEYS if entry.get(name) is not None), None)
    if spelt is None:  # Cursor's files name no type, and the old transport's path is customary.
        is_sse = re.search(r"/sse/?(\?|$)", str(table.get("url")))
        return {"transport": "sse"} if is_sse else {}
    kind = re.sub("[-_]", "", str(entry[spelt]).lower())
    if kind not in _TRANSPORTS:
        raise InvalidValue(f'`{key}.{spelt}` must be "stdio", "http" or "sse"')
    transport = _TRANSPORTS[kind]
    if (needed := "url" if transport else "command") not in table:
        raise InvalidValue(f"`{key}` needs `{needed}`, given its `{spelt}`")
    return {"transport": transport} if transport else {}


def _note_unknown(name: str, key: str) -> None:
    """Clients keep adding keys, so only what looks like a slip, such as `aproval`, is refused."""
    known = [*_OWN_KEYS, *_SPELLINGS, "disabled"]
    if close := get_close_matches(name[:100].lower(), known, 1, cutoff=0.8):
        raise InvalidValue(f"unknown key `{key}.{brief(name)}`; did you mean `{close[0]}`?")
    if not name.startswith(("_", "$", "/")):  # The usual stand-ins for a comment.
        if re.search("(requir|need|ask).*(approv|confirm)", name, re.IGNORECASE):
            raise InvalidValue(f"unknown key `{key}.{brief(name)}`; did you mean `approval`?")
        logger.warning("`%s.%s` is not a key that Salvor knows, and is ignored", key, brief(name))


def _flag(entry: Mapping[str, Any], name: str, default: bool, key: str) -> bool:
    value = entry.get(name)
    if not isinstance(value, bool | None):
        raise InvalidValue(f"`{key}.{name}` must be true or false")
    return default if value is None else value


def _as_text(value: object) -> object:
    return json.dumps(value) if isinstance(value, int | float) else value

"""The keys of an agent file, and which of them reach outside the definition."""

from collections.abc import Iterator, Mapping
from typing import Any

from salvor_core import InvalidValue
from salvor_core.toolkit import brief

from ..mcp import SERVER_SHAPE
from ..tables import (
    BOOLEAN,
    NUMBER,
    SECONDS,
    TABLE,
    TEXT,
    URL,
    VARIABLE,
    Kind,
    Shape,
    checked,
    one_of,
    whole,
)

_COUNT = whole(0, 2**64 - 1)
_NOT_BLANK = Kind("text that is not blank", lambda value: TEXT.accepts(value) and value.strip())
_NAME = Kind(
    "text of 1 to 64 characters, not blank", lambda v: _NOT_BLANK.accepts(v) and len(v) <= 64
)

_SHAPE: Mapping[str, Shape] = {
    "model": _NOT_BLANK,
    "name": _NAME,
    "system_prompt": TEXT,
    "system_prompt_path": _NOT_BLANK,
    "output_schema": TABLE,
    "output_schema_path": _NOT_BLANK,
    "max_response_tokens": whole(1, 2**32 - 1),
    "record_prompts": BOOLEAN,
    "tools": [TEXT],
    "settings": TABLE,
    "llm": {
        "base_url": URL,
        "base_url_env": VARIABLE,
        "api_key_env": VARIABLE,
        "api_key_kind": one_of("api_key", "oauth"),
        "max_retries": whole(0, 2**32 - 1),
        "timeout_seconds": SECONDS,
    },
    "budgets": {"steps": _COUNT, "tokens": _COUNT, "cost_usd": NUMBER, "wall_time_seconds": NUMBER},
    "pricing": {
        "input_per_mtok": NUMBER,
        "output_per_mtok": NUMBER,
        "cache_read_per_mtok": NUMBER,
        "cache_write_per_mtok": NUMBER,
    },
    "mcp_servers": [SERVER_SHAPE],
}

_READS, _NAMES, _CHOOSES = "reads a file", "names an environment variable", "chooses a URL"
_REACH = {
    "system_prompt_path": _READS,
    "output_schema_path": _READS,
    "base_url": _CHOOSES,
    "base_url_env": _NAMES,
    "api_key_env": _NAMES,
    "command": "starts a command",
    "url": _CHOOSES,
}


def check_keys(document: object) -> dict[str, Any]:
    """The definition without its nulls, once each key is known and has its type."""
    if isinstance(document, dict):
        if document.get("wasm_tools"):
            raise InvalidValue(
                "`wasm_tools` is not supported; offer these tools from an MCP server or a package"
            )
        document = {key: value for key, value in document.items() if key != "wasm_tools"}
        _refuse_strays(document)
    table: dict[str, Any] = checked(document, _SHAPE)
    if "model" not in table:
        raise InvalidValue("`model` is missing")
    for key in ("system_prompt", "output_schema"):
        if key in table and f"{key}_path" in table:
            raise InvalidValue(f"give `{key}` or `{key}_path`, not both")
    for key in ("input_per_mtok", "output_per_mtok"):
        if table.get("pricing") and key not in table["pricing"]:
            raise InvalidValue(f"`pricing.{key}` is missing; give both prices or neither")
    return table


def _refuse_strays(document: dict[str, Any]) -> None:
    """In TOML, a key that is added at the end of a file falls into the last table."""
    for name in ("llm", "budgets", "pricing", "mcp_servers"):
        value = document.get(name)
        for table in value if isinstance(value, list) else [value]:
            for key in table if isinstance(table, dict) else ():
                if key in _SHAPE and key not in SERVER_SHAPE:
                    raise InvalidValue(
                        f"unknown key `{key}` in `{name}`; it belongs at the top level, which in"
                        " TOML is above the first [table]"
                    )


def refuse_outside_reach(table: Mapping[str, Any]) -> None:
    """Hold a definition that came from a stranger to what it can say in its own text."""
    for key, deed in _outside_reach(table):
        raise InvalidValue(
            f"`{brief(key)}` {deed}, which only a trusted definition may do"
            " (`salvor serve --trust-agent-definitions`)"
        )


def _outside_reach(table: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    servers = {f"mcp_servers[{i}].": each for i, each in enumerate(table.get("mcp_servers", ()))}
    for prefix, part in {"": table, "llm.": table.get("llm", {}), **servers}.items():
        yield from ((prefix + key, _REACH[key]) for key in part if key in _REACH)
    # Providers have settings of their own that make them call out, as to a remote MCP server.
    pending = [("settings", table.get("settings"))]
    for key, value in pending:
        if isinstance(value, dict):
            pending += [(brief(f"{key}.{name}", 200), item) for name, item in value.items()]
        elif isinstance(value, list):
            pending += [(brief(f"{key}[{i}]", 200), item) for i, item in enumerate(value)]
        elif isinstance(value, str) and value.lstrip().lower().startswith(("http:", "https:")):
            yield key, _CHOOSES

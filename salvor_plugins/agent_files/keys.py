"""The keys of an agent file, and which of them reach outside the definition."""

# pydantic copies a default for each instance, so `[]` is safe.
# ruff: noqa: RUF012

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from salvor_core import InvalidValue
from salvor_core.toolkit import brief

from ..mcp import ServerTable
from ..validation import Number, Seconds, Table, Url, Variable, must_be, one_of, whole

_Count = Annotated[int, whole(0, 2**64 - 1)]
_NotBlank = Annotated[str, must_be("text that is not blank", str.strip)]
_Name = Annotated[
    str, must_be("text of 1 to 64 characters, not blank", lambda v: v.strip() and len(v) <= 64)
]
_History = Annotated[
    Literal["auto", "never"] | int,
    must_be('"auto", "never" or a number of tokens from 500', lambda v: type(v) is str or v >= 500),
]


class LlmTable(Table):
    base_url: Url | None = None
    base_url_env: Variable | None = None
    api_key_env: Variable | None = None
    api_key_kind: Annotated[str, one_of("api_key", "oauth")] | None = None
    max_retries: Annotated[int, whole(0, 2**32 - 1)] | None = None
    timeout_seconds: Seconds | None = None


class BudgetsTable(Table):
    steps: _Count | None = None
    tokens: _Count | None = None
    cost_usd: Number | None = None
    wall_time_seconds: Number | None = None


class PricingTable(Table):
    input_per_mtok: Number | None = None
    output_per_mtok: Number | None = None
    cache_read_per_mtok: Number | None = None
    cache_write_per_mtok: Number | None = None


class AgentTable(Table):
    """The top level of an agent file."""

    model: _NotBlank
    name: _Name | None = None
    system_prompt: str | None = None
    system_prompt_path: _NotBlank | None = None
    output_schema: dict[str, Any] | None = None
    output_schema_path: _NotBlank | None = None
    max_response_tokens: Annotated[int, whole(1, 2**32 - 1)] | None = None
    record_prompts: bool | None = None
    fallback: _NotBlank | None = None
    history: _History = "auto"
    tools: list[str] = []
    handoffs: list[_NotBlank] = []
    settings: dict[str, Any] | None = None
    llm: LlmTable = LlmTable.model_construct()
    budgets: BudgetsTable = BudgetsTable.model_construct()
    pricing: PricingTable = PricingTable.model_construct()
    mcp_servers: list[ServerTable] = []
    mcpServers: dict[str, Any] = {}


_READS, _NAMES, _CHOOSES = "reads a file", "names an environment variable", "chooses a URL"
_REACH = {
    "system_prompt_path": _READS,
    "output_schema_path": _READS,
    "base_url": _CHOOSES,
    "base_url_env": _NAMES,
    "api_key_env": _NAMES,
    "command": "starts a command",
    "url": _CHOOSES,
    "file": _READS,
    "mcpServers": "starts commands or chooses URLs",
}


def is_path(handoff: str) -> bool:
    return handoff.lower().endswith((".toml", ".json"))


def check_keys(document: object) -> AgentTable:
    """Check that each key is known, has its type and agrees with the others."""
    if isinstance(document, dict):
        if document.get("wasm_tools"):
            raise InvalidValue(
                "`wasm_tools` is not supported; offer these tools from an MCP server or a package"
            )
        document = {key: value for key, value in document.items() if key != "wasm_tools"}
        _refuse_misplaced_keys(document)
    table = AgentTable.read(document)
    given, prices = table.given(), table.pricing.given()
    for key in ("system_prompt", "output_schema"):
        if key in given and f"{key}_path" in given:
            raise InvalidValue(f"give `{key}` or `{key}_path`, not both")
    for key in ("input_per_mtok", "output_per_mtok"):
        if prices and key not in prices:
            raise InvalidValue(f"`pricing.{key}` is missing; give both prices or neither")
    return table


def _refuse_misplaced_keys(document: dict[str, Any]) -> None:
    """In TOML, a key that is added at the end of a file falls into the last table."""
    for name in ("llm", "budgets", "pricing", "mcp_servers"):
        value = document.get(name)
        for table in value if isinstance(value, list) else [value]:
            for key in table if isinstance(table, dict) else ():
                if key in AgentTable.model_fields and key not in ServerTable.model_fields:
                    raise InvalidValue(
                        f"unknown key `{key}` in `{name}`; it belongs at the top level, which in"
                        " TOML is above the first [table]"
                    )


def refuse_outside_reach(table: AgentTable) -> None:
    """Refuse an untrusted definition that uses files, commands, variables or URLs."""
    for key, action in _outside_reach(table):
        raise InvalidValue(
            f"`{brief(key)}` {action}, which only a trusted definition may do"
            " (`salvor serve --trust-agent-definitions`)"
        )


def _outside_reach(table: AgentTable) -> Iterator[tuple[str, str]]:
    servers = {f"mcp_servers[{i}].": each for i, each in enumerate(table.mcp_servers)}
    for prefix, part in {"": table, "llm.": table.llm, **servers}.items():
        yield from ((prefix + key, _REACH[key]) for key in part.given() if key in _REACH)
    yield from ((f"handoffs[{i}]", _READS) for i, to in enumerate(table.handoffs) if is_path(to))
    # Providers have settings of their own that make them call out, as to a remote MCP server.
    pending: list[tuple[str, Any]] = [("settings", table.settings)]
    for key, value in pending:
        if isinstance(value, dict):
            pending += [(brief(f"{key}.{name}", 200), item) for name, item in value.items()]
        elif isinstance(value, list):
            pending += [(brief(f"{key}[{i}]", 200), item) for i, item in enumerate(value)]
        elif isinstance(value, str) and value.lstrip().lower().startswith(("http:", "https:")):
            yield key, _CHOOSES

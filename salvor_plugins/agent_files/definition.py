"""A checked agent definition, and the agent that it builds."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self, TypeAlias

from salvor_core import Agent, Budgets, InvalidValue, Json, Pricing, Tool
from salvor_core.specs import Config, ConfigError, ModelClient, ModelError, OnText
from salvor_core.toolkit import brief, parse_json, present, require_schema, to_json

from ..mcp import servers_from, tools_of
from ..urls import is_http_url
from .keys import check_keys, is_path, refuse_outside_reach
from .reading import decode, located, parse_table, read_text

FindTool: TypeAlias = Callable[[str], Tool]

_SUMMARISED_IF_SET = ("fallback", "history", "handoffs")


class Definition:
    """An agent file's contents, checked as far as is possible without servers or tools."""

    def __init__(
        self, text: str | bytes, format: str, source: str, base_dir: Path, *, trusted: bool
    ) -> None:
        self._source, self._base_dir = source, base_dir
        self._handoffs: list[Definition | str] = []
        with located(source):
            self._table = table = check_keys(parse_table(decode(text), format, source))
            with located("`settings`"):
                self._settings = to_json(table.settings)
            if not trusted:
                refuse_outside_reach(table)
            self._servers = servers_from(table.given(), base_dir)
            self._prompt = self._inline_or_file("system_prompt", str)
            self._schema = self._inline_or_file("output_schema", _parse_schema)
            if self._schema is not None:
                require_schema(to_json(self._schema), "`output_schema`")
            self._budgets = Budgets(**{f"max_{k}": v for k, v in table.budgets.given().items()})
            prices = table.pricing.given()
            self._pricing = Pricing(**prices) if prices else None

    @classmethod
    def read(cls, path: Path, seen: dict[str, str | None] | None = None) -> Self:
        with located(str(path)):
            text = read_text(path)
        format = "json" if path.suffix.lower() == ".json" else "toml"
        definition = cls(text, format, str(path), path.parent, trusted=True)
        seen = {} if seen is None else seen
        seen[os.path.realpath(path)] = definition._table.name
        return definition.with_handoffs(seen)

    def with_handoffs(self, seen: dict[str, str | None]) -> Self:
        """Read the files that it hands off to. `seen` has the agent's name for each one so far.

        A file is read once, and after that stands for its name. So files may hand back and forth.
        """
        for target in self._table.handoffs:
            if not is_path(target):
                self._handoffs.append(target)
                continue
            path = self._base_dir / target
            with located(f"{self._source}: `handoffs`"):
                is_new = "\0" in target or os.path.realpath(path) not in seen
                definition = self.read(path, seen) if is_new else None
                if (name := seen[os.path.realpath(path)]) is None:
                    raise InvalidValue(f"{path} needs a `name`, to be handed a conversation")
                self._handoffs.append(definition or name)
        return self

    def summary(self) -> dict[str, Json]:
        return {
            "name": self._table.name,
            "model": self._table.model,
            "system_prompt": self._prompt is not None,
            "output_schema": self._schema is not None,
            "budgets": present(**self._budgets.to_dict()),
            "pricing": self._pricing and self._pricing.to_dict(),
            "tools": self._table.tools,
            "mcp_servers": [server.label for server in self._servers],
            **{k: v for k, v in self._table.given().items() if k in _SUMMARISED_IF_SET},
        }

    def build(
        self,
        find_tool: FindTool | None,
        config: Config | None,
        *,
        connect: bool = True,
        client: ModelClient | None = None,
    ) -> Agent[Any]:
        table = self._table
        with located(self._source):
            handoffs = [
                to
                if isinstance(to, str)
                else to.build(find_tool, config, connect=connect, client=client)
                for to in self._handoffs
            ]
            tools = [_find(name, find_tool) for name in table.tools]
            tools += tools_of(self._servers if connect else ())
            _refuse_duplicate_names(tools)
            return Agent(
                table.model,
                self._prompt,
                tools=tools,
                budgets=self._budgets,
                name=table.name,
                pricing=self._pricing,
                client=client or self._client(config),
                handoffs=handoffs,
                fallback=None if client else table.fallback,  # A script stands for every model.
                history=None if table.history == "never" else table.history,
                max_response_tokens=table.max_response_tokens,
                output_schema=self._schema,
                settings=self._settings,
                record_prompts=table.given().get("record_prompts", _records_by_default()),
            )

    def _inline_or_file(self, key: str, parse: Callable[[str], Json]) -> Json:
        given = self._table.given()
        if f"{key}_path" not in given:
            return given.get(key)
        path = self._base_dir / given[f"{key}_path"]
        with located(f"`{key}_path`: {path}"):
            return parse(read_text(path))

    def _client(self, config: Config | None) -> ModelClient | None:
        """The client that `[llm]` describes. Without that table it is None: the runtime chooses."""
        llm = self._table.llm.given()
        variable = llm.pop("base_url_env", "")
        if url := os.environ.get(variable, "").strip():
            if not is_http_url(url):
                raise InvalidValue(
                    f"`llm.base_url_env`: {variable} must hold an http:// or https:// URL"
                )
            llm["base_url"] = url
        if not llm:
            return None
        from ..providers import client_for

        try:
            return client_for(self._table.model, config=config, **llm)
        except ConfigError as error:
            if "base_url" in llm:
                raise
            return _Unreachable(f"{self._source}: {error}")


class _Unreachable(ModelClient):
    """Lets a file be loaded and hashed on a machine that is not set up to run it."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def check(self) -> None:
        raise ConfigError(self._reason)

    async def complete(self, request: dict[str, Json], on_text: OnText) -> Json:
        raise ModelError(self._reason, billed=False)


def _parse_schema(text: str) -> Json:
    schema = parse_json(text, "the schema")
    if not isinstance(schema, dict):
        raise InvalidValue("the schema must be a JSON object")
    require_schema(schema, "the schema")
    return schema


def _find(name: str, find_tool: FindTool | None) -> Tool:
    with located("`tools`"):
        if find_tool is None:
            raise InvalidValue(f"pass `find_tool` to say where `{brief(name)}` comes from")
        try:
            return find_tool(name)
        except KeyError:
            raise InvalidValue(f"there is no tool named `{brief(name)}`") from None


def _refuse_duplicate_names(tools: list[Tool]) -> None:
    seen = set()
    for tool in tools:
        if tool.name in seen:
            raise InvalidValue(
                f"two tools are named `{brief(tool.name)}`; take one out of `tools`, give a server"
                " a `prefix`, or choose among its tools with `only`"
            )
        seen.add(tool.name)


def _records_by_default() -> bool:
    return os.environ.get("SALVOR_RECORD_PROMPTS", "").strip().lower() in ("1", "true", "yes")

"""One tool of a server, and what each way of failing says about whether it ran."""

import asyncio
import logging
import re
from collections.abc import Sequence

import mcp_types as types

from salvor_core import (
    InvalidValue,
    Json,
    SchemaViolation,
    Tool,
    ToolCall,
    ToolError,
    Violation,
    canonical_json,
    validate_against_schema,
)
from salvor_core.specs import Attempt, Effect, UnusableOutput, key_at_path
from salvor_core.toolkit import brief, join_violations

from ..validation import suggest
from . import pool
from .errors import ErrorAnswer, McpCallError, McpUnavailable
from .settings import ServerSettings

logger = logging.getLogger("salvor.mcp")


def connect(servers: Sequence[ServerSettings]) -> list[Tool]:
    listings = [pool.submit(pool.server_for(each.target).list_tools, each) for each in servers]
    tools: list[Tool] = []
    for settings, listing in zip(servers, listings, strict=True):
        listed = listing.result()
        names = {tool.name for tool in listed}
        for key, name in settings.named_tools():
            if name not in names:
                raise InvalidValue(
                    f"`{key}` names `{brief(name)}`, which {settings.target} does not list;"
                    f" {suggest(name, names)}"
                )
        wanted = names if settings.only is None else set(settings.only)
        tools += [McpTool(tool, settings) for tool in listed if tool.name in wanted]
    return tools


class McpTool(Tool):
    def __init__(self, listed: types.Tool, settings: ServerSettings) -> None:
        self._listed, self._settings = listed, settings
        self._warned = False
        self.name = name = listed.name
        self.effect = settings.effect_overrides.get(name) or _hinted_effect(listed.annotations)
        approval = settings.approval
        self.asks_approval = approval if isinstance(approval, bool) else name in approval
        # Connecting and calling have separate timeouts, so a slow start leaves no write in doubt.
        # This overall timeout is only a backstop. It allows for both twice, as we reconnect once.
        self.timeout = 2 * (settings.startup_timeout + settings.timeout)

    @property
    def description(self) -> str:
        return self._listed.description or ""

    @property
    def input_schema(self) -> Json:
        return self._listed.input_schema

    @property
    def output_schema(self) -> Json | None:
        return self._listed.output_schema

    def declared_key(self, input: Json) -> str | None:
        path = self._settings.idempotency_keys.get(self.name)
        return None if path is None else key_at_path(self.name, path, input)

    def check_names(self, input: Json, exact: bool) -> None:
        """The server gets every key, so only its own schema can say that one is unknown."""
        closed = self.input_schema.get("additionalProperties") is False
        super().check_names(input, exact and closed)

    def bind(self, input: Json) -> Attempt:
        if input is None or isinstance(input, dict):
            violations = self._violations(input or {}, self.input_schema)
        else:
            violations = [Violation("$", "an MCP tool takes an object")]
        if violations:
            raise SchemaViolation(f"the input for tool `{brief(self.name)}`", violations)

        async def attempt(call: ToolCall) -> Json:
            try:
                return await self._call(input, call.idempotency_key)
            except McpUnavailable as error:
                raise ToolError(str(error)) from None
            except McpCallError as error:
                raise self._judge(error) from None

        return attempt

    async def _call(self, arguments: Json, key: str) -> Json:
        server = pool.server_for(self._settings.target)
        pending = pool.submit(server.call, self._settings, self.name, arguments, key)
        result = await asyncio.wrap_future(pending)
        if result.get("isError"):
            text = "\n".join(item["text"] for item in result["content"] if "text" in item)
            text = text or "the MCP tool reported an error with no message"
            raise ErrorAnswer(server.redactor.clean(text, keep="\n\t"))
        if problem := self._output_problem(result):
            problem = server.redactor.clean(problem)
            raise UnusableOutput(f"{self._settings.target} ran the tool, but {problem}")
        return result

    def _output_problem(self, result: dict[str, Json]) -> str | None:
        if self.output_schema is None:
            return None
        if "structuredContent" not in result:
            return "sent no `structuredContent` for its output schema"
        violations = self._violations(result["structuredContent"], self.output_schema)
        return f"broke its output schema: {join_violations(violations)}" if violations else None

    def _judge(self, error: McpCallError) -> Exception:
        answered = isinstance(error, ErrorAnswer)
        if answered and self._settings.errors_final:
            return ToolError(str(error), retry=False)
        if self.effect != "write":
            return McpCallError(str(error))
        override = f'effect_overrides = {{ {canonical_json(brief(self.name, 128))} = "read" }}'
        advice = f"If the tool changes nothing, set `{override}` for its server"
        if answered:
            advice += "; if this server's errors mean that nothing happened, `errors_final = true`"
        return McpCallError(f"{str(error).rstrip('.')}. The write may have happened. {advice}.")

    def _violations(self, value: Json, schema: Json) -> list[Violation]:
        try:
            return validate_against_schema(value, schema)
        except (InvalidValue, re.error) as error:
            # Servers in other languages use patterns that Python cannot read. They check for
            # themselves, and refusing every call would help nobody.
            if not self._warned:
                self._warned = True
                name, reason = brief(self.name), brief(str(error), 300)
                logger.warning("a schema of MCP tool `%s` cannot be checked: %s", name, reason)
            return []


def _hinted_effect(hints: types.ToolAnnotations | None) -> Effect:
    if hints and hints.read_only_hint:
        return "read"
    return "idempotent" if hints and hints.idempotent_hint else "write"

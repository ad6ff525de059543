"""One tool of a server, and what each way of failing says about whether it ran."""

import asyncio
import logging
import re
from collections.abc import Mapping

import mcp_types as types

from salvor_core import (
    InvalidValue,
    Json,
    SchemaViolation,
    Suspend,
    Tool,
    ToolCall,
    ToolError,
    Violation,
    canonical_json,
    validate_against_schema,
)
from salvor_core.specs import (
    Attempt,
    Effect,
    Unconfirmed,
    UnusableOutput,
    check_key_path,
    key_at_path,
)
from salvor_core.toolkit import as_text, brief, join_violations, serialize

from . import pool
from .errors import ErrorAnswer, McpCallError, McpUnavailable
from .settings import ServerSettings

logger = logging.getLogger("salvor.mcp")

_NEVER_RAN = (types.METHOD_NOT_FOUND, types.INVALID_PARAMS)


class McpTool(Tool):
    """`name` is ours. The server and its settings know the tool by the name that it listed."""

    def __init__(self, name: str, listed: types.Tool, settings: ServerSettings) -> None:
        self._listed, self._settings = listed, settings
        self._warned = False
        self._key_path = settings.idempotency_keys.get(listed.name)
        try:
            if self._key_path is not None:
                check_key_path(self._key_path, listed.input_schema)
        except InvalidValue as error:  # A server may take arguments that it does not list.
            logger.warning("for MCP tool `%s`, the %s", brief(name), error)
        self.name, hints = name, listed.annotations
        self.effect = settings.effect_overrides.get(listed.name) or _hinted_effect(hints)
        approval = settings.approval
        self.asks_approval = approval if isinstance(approval, bool) else listed.name in approval
        closed_world = hints is not None and hints.open_world_hint is False
        self._errors_final = settings.errors_final or closed_world or self.effect == "read"
        # Connecting and calling have separate timeouts, so a slow start leaves no write in doubt.
        # This overall timeout is only a backstop. It allows for reconnecting and asking again.
        self.timeout = 4 * (settings.startup_timeout + (settings.max_timeout or settings.timeout))

    @property
    def identity(self) -> object:
        """The server, what it says of the tool, and every setting that bears on a call."""
        settings = self._settings
        return (
            *(settings.target, self._listed.name, serialize(self.definition())),
            *(self.asks_approval, self._key_path, tuple(settings.key_labels), self._errors_final),
            *(settings.timeout, settings.max_timeout, settings.startup_timeout),
        )

    @property
    def description(self) -> str:
        return self._listed.description or ""

    @property
    def input_schema(self) -> Json:
        return self._listed.input_schema

    @property
    def output_schema(self) -> Json | None:
        return self._listed.output_schema

    @property
    def declares_key(self) -> bool:
        return self._key_path is not None

    def declared_key(self, input: Json) -> str | None:
        path = self._key_path
        return None if path is None else key_at_path(self.name, path, input)

    def key_in_run(self, input: Json, labels: Mapping[str, str]) -> str | None:
        key, names = self.declared_key(input), self._settings.key_labels
        if key is None or not names:
            return key
        if missing := [name for name in names if not labels.get(name)]:
            raise InvalidValue(
                f"tool `{self.name}` has `{brief(missing[0])}` among its key_labels, and the run"
                " has no such label"
            )
        return f"{key}:{canonical_json({name: labels[name] for name in names})}"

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

        async def attempt(call: ToolCall) -> Json | Suspend:
            try:
                return await self._call(input, call)
            except McpUnavailable as error:
                raise ToolError(str(error)) from None
            except McpCallError as error:
                raise self._judge(error) from None

        return attempt

    async def _call(self, arguments: Json, call: ToolCall) -> Json | Suspend:
        server = pool.server_for(self._settings.target)
        pending = pool.submit(server.call, self._settings, self._listed.name, arguments, call)
        result = await asyncio.wrap_future(pending)
        if isinstance(result, Suspend):
            return result
        if result.get("isError"):
            raise ErrorAnswer(server.redactor.clean(_error_text(result), keep="\n\t"))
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
        if isinstance(error, ErrorAnswer):
            if self._errors_final or error.rpc_code in _NEVER_RAN:
                return ToolError(str(error), retry=False)
            return Unconfirmed(str(error))
        if self.effect != "write":
            return McpCallError(str(error))
        name = canonical_json(brief(self._listed.name, 128))
        return McpCallError(
            f"{str(error).rstrip('.')}. The write may have happened. If the tool changes nothing,"
            f' set `effect_overrides = {{ {name} = "read" }}` for its server.'
        )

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


def _error_text(result: dict[str, Json]) -> str:
    parts = (item.get("resource", item) for item in result["content"])
    if text := "\n".join(part["text"] for part in parts if part.get("text")):
        return text
    if structured := result.get("structuredContent"):
        return as_text(structured)
    return "the MCP tool reported an error with no message"


def _hinted_effect(hints: types.ToolAnnotations | None) -> Effect:
    if hints and hints.read_only_hint:
        return "read"
    return "idempotent" if hints and hints.idempotent_hint else "write"

"""A server's list of tools. An entry that cannot be used is left out, and the others stay."""

from dataclasses import dataclass, field
from typing import Any

import mcp_types as types
from mcp import Client
from mcp.shared.exceptions import MCPError
from mcp.shared.inbound import find_invalid_x_mcp_header
from mcp_types.methods import validate_server_result
from mcp_types.version import MODERN_PROTOCOL_VERSIONS
from pydantic import ValidationError

from salvor_core import InvalidValue, Json
from salvor_core.toolkit import brief, json_path, require_schema, to_json

from .errors import McpUnavailable


@dataclass
class Listing:
    tools: dict[str, types.Tool] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)  # The reason, by the tool's name.
    instructions: str = ""

    async def read(self, client: Client) -> None:
        """Fetch every page. The client must pass each through `screen`."""
        self.instructions = client.session.instructions or ""
        cursor, seen = None, set()
        while True:
            before = len(self.tools), len(self.left_out)
            try:
                page = await client.list_tools(cursor=cursor)
            except MCPError as error:
                if cursor == "" and type(error) is MCPError:
                    return
                raise
            # An empty cursor is a cursor, but some servers mean the end by it. Given it back, they
            # refuse it or start again.
            started_again = cursor == "" and before == (len(self.tools), len(self.left_out))
            cursor = page.next_cursor
            if cursor is None or (started_again and cursor in seen):
                return
            if cursor in seen:
                raise McpUnavailable("its list of tools repeats a page without end")
            seen.add(cursor)

    def screen(self, page: dict[str, Any], version: str) -> dict[str, Any]:
        """Take in a page, and return it without the entries for which the SDK would refuse it."""
        if not isinstance(page.get("tools"), list):
            return page
        empty, kept = {**page, "tools": []}, []
        validate_server_result("tools/list", version, empty)
        for entry in page["tools"]:
            name = entry.get("name") if isinstance(entry, dict) else None
            name = name if isinstance(name, str) else "(no name)"
            try:
                tool = _usable_tool(entry, empty, version)
                if self.tools.setdefault(name, tool) != tool:
                    raise InvalidValue("the server lists two different tools of that name")
                kept.append(entry)
            except InvalidValue as error:
                self.left_out[name] = brief(str(error), 300)
            if name in self.left_out:  # Nothing says which of two entries a call would reach.
                self.tools.pop(name, None)
        return {**page, "tools": kept}


def _usable_tool(entry: Json, empty_page: dict[str, Any], version: str) -> types.Tool:
    to_json(entry)
    try:
        validate_server_result("tools/list", version, {**empty_page, "tools": [entry]})
        tool = types.Tool.model_validate(entry, by_name=False)
    except ValidationError as error:
        problem = error.errors()[0]
        place = json_path(
            problem["loc"][2:] if problem["loc"][:1] == ("tools",) else problem["loc"]
        )
        raise InvalidValue(f"its entry is not valid MCP: {place}: {problem['msg']}") from None
    if tool.execution and tool.execution.task_support == "required":
        raise InvalidValue("it can be called only as an MCP task, which Salvor does not support")
    try:
        require_schema(tool.input_schema, "its input schema")
    except InvalidValue as error:
        # Providers refuse a whole request for one invalid schema. A pattern that only Python
        # cannot read is not invalid.
        if not str(error).endswith("is not a 'regex'"):
            raise
    modern = version in MODERN_PROTOCOL_VERSIONS
    if modern and (reason := find_invalid_x_mcp_header(tool.input_schema)):
        raise InvalidValue(f"its `x-mcp-header` is not valid: {reason}")
    return tool

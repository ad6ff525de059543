"""A server built with the MCP SDK: on stdio, or on HTTP at the listening socket it is handed."""

import os
import socket
import sys

import anyio
import uvicorn
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp_types import ToolAnnotations

server = MCPServer("desk", instructions="Add before you refund.")
READ = ToolAnnotations(read_only_hint=True)
waiting = []


@server.tool(annotations=READ)
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@server.tool(annotations=ToolAnnotations(idempotent_hint=True))
def whoami(ctx: Context) -> dict[str, object]:
    request = ctx.request_context
    return {"pid": os.getpid(), "meta": request.meta, "protocol": request.protocol_version}


@server.tool()
def refund(order: str) -> str:
    raise ToolError(f"no order {order}")


@server.tool(annotations=READ)
async def meet(count: int) -> int:
    """Return only once `count` calls are here together."""
    waiting.append(None)
    while len(waiting) < count:
        await anyio.sleep(0.01)
    return count


@server.tool(annotations=READ)
def large(size: int) -> str:
    return "x" * size


@server.tool()
async def busy(ctx: Context) -> str:
    """Report progress for ever."""
    while True:
        await ctx.report_progress(1)
        await anyio.sleep(0.02)


@server.tool(annotations=READ)
def headers(ctx: Context) -> dict[str, str]:
    return dict(ctx.request_context.request.headers)


@server.tool()
def crash() -> str:
    os._exit(1)


def guarded(app):
    async def check_token(scope, receive, send):
        token = os.environ.get("REQUIRED_TOKEN")
        given = dict(scope.get("headers", ())).get(b"authorization", b"").decode()
        if scope["type"] == "http" and token and given != f"Bearer {token}":
            await send({"type": "http.response.start", "status": 401})
            await send({"type": "http.response.body", "body": given.encode()})
        else:
            await app(scope, receive, send)

    return check_token


if __name__ == "__main__":
    if len(sys.argv) > 1:
        app = server.sse_app() if os.environ.get("SSE") else server.streamable_http_app()
        config = uvicorn.Config(guarded(app), log_level="error")
        uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
    else:
        server.run()

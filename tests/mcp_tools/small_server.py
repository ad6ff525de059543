"""A hand-written server: `initialize`, `tools/list` and `tools/call`, one request at a time.

It notes each start and each call in the folder that it is given. The other arguments are quirks.
"""

import json
import os
import sys
import time
from pathlib import Path

folder, quirks = Path(sys.argv[1]), sys.argv[2:]
OBJECT = {"type": "object"}
PAYMENT = {"type": "object", "properties": {"cents": {"type": "integer"}}, "required": ["cents"]}
TOOLS = [
    {"name": "pay", "description": "Pay.", "inputSchema": PAYMENT},
    {"name": "look", "inputSchema": OBJECT, "annotations": {"readOnlyHint": True}},
    {"name": "put", "inputSchema": OBJECT, "annotations": {"idempotentHint": True}},
    {"name": "count", "inputSchema": OBJECT, "outputSchema": PAYMENT},
    {"name": "spell", "inputSchema": OBJECT | {"properties": {"word": {"pattern": r"^\p{L}+$"}}}},
]
if (folder / "tools.json").exists():
    TOOLS = json.loads((folder / "tools.json").read_text())
if (folder / "more_tools.json").exists():
    TOOLS += json.loads((folder / "more_tools.json").read_text())


def note(name, line):
    with open(folder / name, "a") as file:
        print(line, file=file)


def call(params):
    """The arguments say how to behave."""
    arguments = params.get("arguments", {})
    note("ledger", params["name"])
    if "first" in arguments and "requestState" not in params:
        return arguments["first"]
    then = arguments.get("then")
    if then == "exit":
        print("out of \x1b[31mmemory", os.environ.get("API_KEY", ""), file=sys.stderr)
        sys.exit(3)
    if then == "hang":
        time.sleep(600)
    if then == "ignore":
        return None
    if then == "leak":
        print(os.environ["API_KEY"], flush=True)
        text = f"key {os.environ['API_KEY']} is wrong"
        return {"result": {"content": [{"type": "text", "text": text}], "isError": True}}
    seen = {"params": params, "env": dict(os.environ), "cwd": os.getcwd(), "pid": os.getpid()}
    return arguments.get("reply") or {"result": {"content": [], "structuredContent": seen}}


def answer(method, params):
    if method == "initialize" and "modern" in quirks:
        return {"error": {"code": -32601, "message": "Method not found"}}
    if method == "server/discover" and "modern" in quirks:
        return {"result": {"supportedVersions": ["2026-07-28"], "capabilities": {"tools": {}}}}
    if method == "initialize":
        info = {"name": "small", "version": "1"}
        return {"result": {"protocolVersion": "2024-11-05", "capabilities": {}, "serverInfo": info}}
    if method == "tools/list":
        cursors = [None, "" if "empty-cursor" in quirks else "2", *map(str, range(4, 99, 2))]
        cursor = None if "endless" in quirks else params.get("cursor")
        start = 2 * cursors.index(cursor) if cursor in cursors else 0
        more = {"nextCursor": ""} if "empty-at-end" in quirks else {}
        if start + 2 < len(TOOLS):
            more = {"nextCursor": cursors[start // 2 + 1]}
        return {"result": {"tools": TOOLS[start : start + 2], **more}}
    return {"tools/call": call}[method](params)  # Any other request is the end of it.


note("starts", os.getpid())
if (folder / "broken").exists():
    sys.exit(f"cannot log in with {os.environ.get('API_KEY')}")
for line in sys.stdin:
    request = json.loads(line)
    if "id" not in request or "mute" in quirks:
        continue
    if reply := answer(request["method"], request.get("params", {})):
        if "modern" in quirks and "result" in reply:
            usual = {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"}
            reply["result"] = usual | reply["result"]
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)

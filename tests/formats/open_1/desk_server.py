"""The MCP server behind the stored runs. It adds each refund to the file that it is given."""

import json
import sys

OBJECT = {"type": "object"}
REFUND = {
    "type": "object",
    "properties": {"order": {"type": "string"}, "cents": {"type": "integer"}},
    "required": ["order"],
}
READ = {"inputSchema": OBJECT, "annotations": {"readOnlyHint": True}}
TOOLS = [
    {"name": "desk_refund", "description": "Refund an order.", "inputSchema": REFUND},
    *({"name": name, **READ} for name in ("desk_text", "desk_total", "desk_photo", "desk_broken")),
]
TOTAL = {"total": 250, "order": "A1", "lines": {"lamp": 200, "bulb": 50}}
RESULTS = {
    "desk_refund": {"content": [{"type": "text", "text": "refunded"}]},
    "desk_text": {"content": [{"type": "text", "text": "A1"}, {"type": "text", "text": "shipped"}]},
    "desk_total": {"structuredContent": TOTAL, "content": []},
    "desk_photo": {"content": [{"type": "image", "mimeType": "image/png", "data": "iVBORw0KGgo="}]},
    "desk_broken": {"content": [{"type": "text", "text": "no such order"}], "isError": True},
}


def answer(method, params):
    if method == "initialize":
        info = {"name": "desk", "version": "1"}
        return {"protocolVersion": "2024-11-05", "capabilities": {}, "serverInfo": info}
    if method == "tools/list":
        return {"tools": TOOLS}
    if params["name"] == "desk_refund":
        with open(sys.argv[1], "a") as ledger:
            print(f"desk {params['arguments']['order']}", file=ledger)
    return RESULTS[params["name"]]


for line in sys.stdin:
    request = json.loads(line)
    if "id" in request:
        result = answer(request["method"], request.get("params", {}))
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)

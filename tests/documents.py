"""Short ways to write graph documents in tests."""


def node(kind, id, **payload):
    return {"kind": kind, "payload": {"id": id, **payload}}


def call(id, tool="echo", **payload):
    return node("tool", id, tool=tool, **payload)


def gate(id, **payload):
    return node("gate", id, **{"approval_schema": {}, **payload})


def branch(id, cases, **payload):
    def when(text):
        return {"kind": "expression", "value": text} if text else {"kind": "model_decision"}

    written = [{"name": name, "when": when(text)} for name, text in cases.items()]
    return node("branch", id, cases=written, **payload)


def _body(body):
    return {"kind": "node" if isinstance(body, str) else "subgraph", "value": body}


def each(id, body, over="$", concurrency=1, **payload):
    return node("map", id, body=_body(body), over=over, concurrency=concurrency, **payload)


def fold(id, body, stop_when, max_iterations=3, **payload):
    payload = {"join": {"kind": "last"}, **payload}
    return node(
        "fold", id, body=_body(body), stop_when=stop_when, max_iterations=max_iterations, **payload
    )


def document(*nodes, edges="", **fields):
    """`edges` reads like "a>b b>c:label"."""
    written = []
    for edge in edges.split():
        ends, _, label = edge.partition(":")
        source, target = ends.split(">")
        written.append({"from": source, "to": target, "label": label or None})
    return {"schema_version": 1, "nodes": list(nodes), "edges": written, **fields}

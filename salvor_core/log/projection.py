"""The graph projection: where a run stands in its top-level graph. It never fails."""

from collections.abc import Iterable

from ..values import Json
from .events import Event, present


def project_graph(events: Iterable[Event]) -> dict[str, Json]:
    """`graph_hash`, `nodes` in order of first mention, `current_node?` and `forked_from?`.

    An iteration that runs in its own lane gains `finished` as soon as it ends, because joins wait
    for the whole map.
    """
    head: dict[str, Json] = {}
    nodes: dict[str, dict[str, Json]] = {}
    iterations: dict[tuple[str, str], dict[int, dict[str, Json]]] = {}
    by_lane: dict[str, dict[str, Json]] = {}
    entered: dict[str, None] = {}
    for event in events:
        kind, payload = event.kind, event.payload
        if kind == "GraphRunStarted":
            head = payload
        elif kind == "LaneFinished" and event.lane in by_lane:
            by_lane.pop(event.lane)["finished"] = True
        if "node" not in payload or "scope" in payload or kind == "Suspended":
            continue
        name = payload["node"]
        node = nodes.setdefault(name, {"node": name, "state": "entered"})
        if kind == "NodeEntered":
            node["state"] = "entered"
            entered[name] = None
        elif kind == "NodeExited":
            node.update(present(state="exited", outcome=payload.get("outcome")))
            entered.pop(name, None)
        elif kind == "NodeSkipped":
            node.update(state="skipped", reason=payload["reason"])
        elif kind == "BranchTaken":
            node["branch_case"] = payload["case"]
        elif kind == "MapFannedOut":
            node["map"] = {"items": payload["items"], "iterations": []}
            iterations.pop(("map", name), None)
        else:
            loop = "map" if kind.startswith("Map") else "fold"
            empty = {"items": None} if loop == "map" else {}
            progress = node.setdefault(loop, {**empty, "iterations": []})
            if kind == "FoldConverged":
                progress["converged"] = {k: payload[k] for k in ("winner_index", "reason")}
            elif kind.endswith("Started"):
                child = present(child_run=payload.get("child_run"))
                entry = {"index": payload["index"], **child, "joined": False}
                progress["iterations"].append(entry)
                iterations.setdefault((loop, name), {}).setdefault(payload["index"], entry)
                if loop == "map":
                    by_lane[event.lane] = entry
            elif joined := iterations.get((loop, name), {}).get(payload["index"]):
                joined["joined"] = True
    return {
        "graph_hash": head.get("graph_hash"),
        "nodes": list(nodes.values()),
        **present(current_node=next(reversed(entered), None), forked_from=head.get("forked_from")),
    }

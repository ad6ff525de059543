"""The graph projection: where a run stands in its top-level graph. It never fails."""

from collections.abc import Iterable, Mapping
from typing import Final

from ..values import Json
from .events import AnyEvent, present

_NODE_EVENTS: Final = (
    "NodeEntered",
    "NodeExited",
    "NodeSkipped",
    "BranchTaken",
    "MapFannedOut",
    "MapIterationStarted",
    "MapIterationJoined",
    "FoldIterationStarted",
    "FoldIterationJoined",
    "FoldConverged",
)


def project_graph(events: Iterable[AnyEvent]) -> dict[str, Json]:
    """`graph_hash`, `nodes` in order of first mention, `current_node?` and `forked_from?`.

    An iteration that runs in its own lane gains `finished` as soon as it ends, because joins wait
    for the whole map.
    """
    head: Mapping[str, object] = {}
    nodes: dict[str, dict[str, Json]] = {}
    iterations: dict[tuple[str, str], dict[int, dict[str, Json]]] = {}
    by_lane: dict[str, dict[str, Json]] = {}
    entered: dict[str, None] = {}
    for event in events:
        if event.kind == "GraphRunStarted":
            head = event.payload
        elif event.kind == "LaneFinished" and event.lane in by_lane:
            by_lane.pop(event.lane)["finished"] = True
        if event.kind not in _NODE_EVENTS or event.payload.get("scope") is not None:
            continue
        name = event.payload["node"]
        node = nodes.setdefault(name, {"node": name, "state": "entered"})
        if event.kind == "NodeEntered":
            node["state"] = "entered"
            entered[name] = None
        elif event.kind == "NodeExited":
            node.update(present(state="exited", outcome=event.payload.get("outcome")))
            entered.pop(name, None)
        elif event.kind == "NodeSkipped":
            node.update(state="skipped", reason=event.payload["reason"])
        elif event.kind == "BranchTaken":
            node["branch_case"] = event.payload["case"]
        elif event.kind == "MapFannedOut":
            node["map"] = {"items": event.payload["items"], "iterations": []}
            iterations.pop(("map", name), None)
        else:
            loop = "map" if event.kind.startswith("Map") else "fold"
            empty = {"items": None} if loop == "map" else {}
            progress = node.setdefault(loop, {**empty, "iterations": []})
            if event.kind == "FoldConverged":
                winner, reason = event.payload["winner_index"], event.payload["reason"]
                progress["converged"] = {"winner_index": winner, "reason": reason}
            elif event.kind.endswith("Started"):
                child = present(child_run=event.payload.get("child_run"))
                entry = {"index": event.payload["index"], **child, "joined": False}
                progress["iterations"].append(entry)
                iterations.setdefault((loop, name), {}).setdefault(entry["index"], entry)
                if loop == "map":
                    by_lane[event.lane] = entry
            elif joined := iterations.get((loop, name), {}).get(event.payload["index"]):
                joined["joined"] = True
    return {
        "graph_hash": head.get("graph_hash"),
        "nodes": list(nodes.values()),
        **present(current_node=next(reversed(entered), None), forked_from=head.get("forked_from")),
    }

"""A graph as a Mermaid flowchart, with a run's progress if one is given."""

import re
from collections.abc import Iterator, Mapping
from itertools import count

from ..values import Json, brief, short_hash
from .graph import Graph
from .plan import OUTCOME_LABELS, Plan, Step

_SHAPES = {
    "agent": ("([", "])"),
    "tool": ("[", "]"),
    "gate": ("{{", "}}"),
    "delay": ("((", "))"),
    "branch": ("{", "}"),
    "map": ("[[", "]]"),
    "fold": ("[[", "]]"),
}
_STYLES = {
    "done": "fill:#dcfce7,stroke:#15803d,color:#052e16",
    "open": "fill:#fef9c3,stroke:#a16207,stroke-width:3px,color:#422006",
    "diverted": "fill:#fee2e2,stroke:#b91c1c,color:#450a0a",
    "skipped": "fill:#f4f4f5,stroke:#a1a1aa,stroke-dasharray:4,color:#52525b",
}
_CLASS_OF_STATE = {"exited": "done", "entered": "open", "skipped": "skipped"}


def to_mermaid(graph: Graph, projection: Mapping[str, Json] | None = None) -> str:
    """`projection` is what `project_graph` returns for a run of this graph."""
    progress = {node["node"]: node for node in projection["nodes"]} if projection else {}
    lines = list(_draw(graph.plan, progress, count()))
    if progress:
        lines += [f"classDef {name} {style}" for name, style in _STYLES.items()]
    return "flowchart TD\n" + "".join(f"    {line}\n" for line in lines)


def _draw(plan: Plan, progress: Mapping[str, Json], numbers: Iterator[int]) -> Iterator[str]:
    # Ids are any text, so the chart uses its own.
    keys = {name: f"n{next(numbers)}" for name in plan.steps}
    for step in plan.declared:
        key, (opening, closing) = keys[step.id], _SHAPES[step.kind]
        lines, style = [step.spec.get("name", step.id), _describe(step)], ""
        if state := progress.get(step.id):
            lines.append(_describe_progress(state))
            style = ":::" + ("diverted" if "outcome" in state else _CLASS_OF_STATE[state["state"]])
        yield f'{key}{opening}"{"<br/>".join(map(_escape, lines))}"{closing}{style}'
        if isinstance(step.body, Step):
            yield f"{key} -.- {keys[step.body.id]}"
        elif step.body is not None:
            yield f'subgraph {key}_body ["{_escape(f"body of {step.id}")}"]'
            yield from (f"    {line}" for line in _draw(step.body, {}, numbers))
            yield "end"
            yield f"{key} -.- {key}_body"
    for edge in plan.edges:
        source, target, label = edge.source, edge.target, edge.label
        is_outcome = label in OUTCOME_LABELS and not plan.steps[source].has_case(label)
        text = f'|"{_escape(label)}"|' if label else ""
        yield f"{keys[source]} {'-.->' if is_outcome else '-->'}{text} {keys[target]}"


def _describe(step: Step) -> str:
    spec = step.spec
    match step.kind:
        case "agent":
            return f"agent {spec['agent'] if 'agent' in spec else short_hash(spec['agent_hash'])}"
        case "tool":
            return f"tool {spec['tool']}"
        case "delay":
            return f"delay {spec['seconds']} s"
        case "map":
            return f"map over {spec['over']}"
        case "fold":
            return f"fold until {spec['stop_when']}"
    return step.kind


def _describe_progress(state: Mapping[str, Json]) -> str:
    word = state.get("outcome") or _CLASS_OF_STATE[state["state"]]
    if "branch_case" in state:
        return f"{word}: {state['branch_case']}"
    if fan := state.get("map"):
        finished = sum(item["joined"] or "finished" in item for item in fan["iterations"])
        return f"{word}: {finished} of {len(fan['items'] or ())} items"
    if fold := state.get("fold"):
        return f"{word}: pass {len(fold['iterations'])}"
    return str(word)


def _escape(text: str) -> str:
    """Mermaid reads quotes, HTML, Markdown and directives in a label, but not as entity codes."""
    return re.sub(r"[^\w ,.-]|(?<!\w)_", lambda match: f"#{ord(match[0])};", brief(text))

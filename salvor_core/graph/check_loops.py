"""A warning about tools that a loop calls whatever its gate is answered."""

from ..values import brief
from .findings import Report, quote
from .plan import Plan, Step


def check_ungated_tools(step: Step, report: Report) -> None:
    """Only a warning, since a pass may well be meant to save or send its draft."""
    if step.kind != "fold" or not isinstance(body := step.body, Plan):
        return
    gated: set[str] = set()
    for inner in body.walk:
        asks = any(each.kind == "gate" for each in inner.with_body())
        if asks or any(edge.source in gated for edge in inner.inbound):
            gated.add(inner.id)
    free = (each for inner in body.walk if inner.id not in gated for each in inner.with_body())
    if gated and (tools := [each.id for each in free if each.kind == "tool"]):
        message = (
            f"every pass calls {brief(', '.join(map(quote, tools)), 200)}, a refused one too; a"
            " write that needs the approval belongs after the gate, or after the fold"
        )
        report.warn("tool_before_loop_gate", message, node=step.id, tools=tools)

"""A span's name, attributes and error, under OpenTelemetry's conventions for generative AI."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from salvor_core import Event, Json, decode_failure, decode_output
from salvor_core.toolkit import (
    HEADS,
    as_text,
    ordered_json,
    present,
    short_hash,
    wait_kind,
    worst_case_of,
)

from .outline import Span, closes

_LONGEST_CONTENT = 32_768  # Characters. A collector drops a whole batch that is too large.
_PROVIDERS = {"gemini": "gcp.gemini", "mistral": "mistral_ai", "xai": "x_ai"}
_CACHED = ("cache_creation", "cache_read")
_ENDINGS = {"RunFailed": "run_failed", "RunAbandoned": "abandoned"}


@dataclass
class Description:
    name: str
    attributes: dict[str, Any]
    content: dict[str, Json] = field(default_factory=dict)  # Exported only if the user asks.
    error: str | None = None  # Its type.
    message: str | None = None  # It may quote the run's data, so it counts as content.
    client: bool = False

    def all_attributes(self, with_content: bool) -> dict[str, Any]:
        content = present(**self.content) if with_content else {}
        texts = {name: as_text(value)[:_LONGEST_CONTENT] for name, value in content.items()}
        return present(**self.attributes, **texts, **{"error.type": self.error})


def describe(span: Span) -> Description:
    opening, closing = span.opening, span.closing
    if span.settles is not None:
        about = _tool(span.settles, closing)
        about.name = f"settle {span.settles.payload['tool']}"
        del about.attributes["gen_ai.operation.name"]
    elif opening.kind in HEADS:
        about = _run(opening, closing)
    else:
        about = _BY_KIND.get(opening.kind, _wait)(opening, closing)
    about.attributes |= {
        "salvor.run.id": opening.run_id,
        "salvor.seq": opening.seq,
        "salvor.lane": opening.lane or None,
    }
    if closing.kind in _ENDINGS:
        about.error = _ENDINGS[closing.kind]
        about.message = closing.payload.get("error") or closing.payload.get("reason")
    return about


def _program(kind: str, name: str, digest: str | None) -> Description:
    name = short_hash(name) if name.startswith("sha256:") else name
    if kind == "agent":
        operation, names = "invoke_agent", {"gen_ai.agent.name": name, "gen_ai.agent.id": digest}
    else:
        operation, names = "invoke_workflow", {"gen_ai.workflow.name": name}
    attributes = {"gen_ai.operation.name": operation, "salvor.program.kind": kind, **names}
    return Description(f"{operation} {name}", attributes)


def _run(head: Event, end: Event) -> Description:
    fields = head.payload
    kind = {"RunStarted": "agent", "GraphRunStarted": "graph", "FlowRunStarted": "flow"}[head.kind]
    digest = fields.get("agent_def_hash") or fields.get("graph_hash")
    about = _program(kind, fields.get("name") or fields.get("flow") or digest or "", digest)
    about.attributes |= {f"salvor.label.{k}": v for k, v in fields.get("labels", {}).items()}
    about.content = {"salvor.input": fields["input"], "salvor.output": end.payload.get("output")}
    return about


def _child(start: Event, end: Event) -> Description:
    kind, _, name = start.payload["program"].partition(" ")
    about = _program(kind, name, start.payload.get("hash"))
    about.content = {"salvor.input": start.payload["input"]}
    about.error = None if closes(end, start) else "unfinished"
    return about


def _node(start: Event, end: Event) -> Description:
    node = start.payload["node"]
    outcome = end.payload.get("outcome") if closes(end, start) else "unfinished"
    attributes = {
        "salvor.node.id": node,
        "salvor.node.scope": start.payload.get("scope"),
        "salvor.node.outcome": outcome,
    }
    error = outcome if outcome in ("error", "unfinished") else None
    return Description(f"node {node}", attributes, error=error)


def _wait(start: Event, end: Event) -> Description:
    kind = wait_kind(start)
    outcome = {"Resumed": "answered", "WaitExpired": "expired"}.get(end.kind)
    attributes = {"salvor.wait.kind": kind, "salvor.wait.outcome": outcome}
    content = {
        "salvor.input": start.payload.get("reason"),
        "salvor.output": end.payload.get("input"),
    }
    return Description(f"wait {kind}", attributes, content)


def _tool(intent: Event, end: Event) -> Description:
    call, outcome = intent.payload, end.payload
    attributes = {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": call["tool"],
        "gen_ai.tool.type": "function",
        "salvor.tool.effect": call["effect"],
        "salvor.tool.settled_by": outcome.get("settled_by"),
        "salvor.tool.deduplicated": "deduplicated_from" in outcome or None,
        "salvor.redone": outcome.get("redone"),
    }
    about = Description(f"execute_tool {call['tool']}", attributes)
    about.content["gen_ai.tool.call.arguments"] = ordered_json(call["input"])
    if end.kind == "ToolCallInDoubt":
        about.error, about.message = "in_doubt", outcome["error"]
    elif end.kind == "ToolCallNotPerformed" or outcome.get("performed") is False:
        about.error = "not_performed"
    elif failure := decode_failure(outcome.get("output")):
        about.error, about.message = failure.kind, failure.message
    elif "output" in outcome:
        output = decode_output(outcome["output"])
        about.content["gen_ai.tool.call.result"] = getattr(output, "reason", output)
    return about


def _model(intent: Event, end: Event) -> Description:
    provider, model = _split(intent.payload.get("model", ""))
    response = end.payload.get("response", {})
    usage, reason = response.get("usage", {}), _text(response.get("stop_reason"))
    cached = {f"gen_ai.usage.{k}.input_tokens": usage.get(f"{k}_input_tokens") for k in _CACHED}
    # The convention counts cached tokens as input, which the Messages API does not.
    read = usage["input_tokens"] + sum(filter(None, cached.values())) if usage else None
    cut_off = end.kind in _ENDINGS
    attributes = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": provider,
        "gen_ai.request.model": model,
        "gen_ai.response.id": _text(response.get("id")),
        "gen_ai.response.model": _text(response.get("model")),
        "gen_ai.response.finish_reasons": reason and [reason],
        "gen_ai.usage.input_tokens": read,
        "gen_ai.usage.output_tokens": usage.get("output_tokens"),
        **cached,
        "salvor.cost_usd": worst_case_of(intent) if cut_off else end.payload.get("cost_usd"),
        "salvor.redone": end.payload.get("redone"),
    }
    about = Description(f"chat {model}".strip(), attributes, client=True)
    if end.kind == "ModelCallFailed":
        about.error, about.message = "model", end.payload["error"]
    if response:
        reply = {"role": "assistant", "parts": _parts(response["content"]), "finish_reason": reason}
        about.content["gen_ai.output.messages"] = [reply]
    if request := intent.payload.get("request_body"):
        about.content["gen_ai.system_instructions"] = _parts(request.get("system", [])) or None
        about.content["gen_ai.input.messages"] = [
            {"role": message["role"], "parts": _parts(message["content"])}
            for message in request["messages"]
        ]
    return about


def _split(model: str) -> tuple[str, str]:
    """The provider and the model, from a model string such as `openai:gpt-5`."""
    prefix, colon, name = model.partition(":")
    if colon:
        return _PROVIDERS.get(prefix, prefix), name
    return "anthropic" if model.startswith("claude") else "unknown", model


def _parts(content: Json) -> list[Json]:
    return (
        [{"type": "text", "content": content}]
        if isinstance(content, str)
        else [*map(_part, content)]
    )


def _part(block: Json) -> Json:
    match block:
        case {"type": "text", "text": text}:
            return {"type": "text", "content": text}
        case {"type": "thinking", "thinking": text}:
            return {"type": "reasoning", "content": text}
        case {"type": "tool_use", "id": id, "name": name, "input": input}:
            return {"type": "tool_call", "id": id, "name": name, "arguments": input}
        case {"type": "tool_result", "tool_use_id": id}:
            return {"type": "tool_call_response", "id": id, "response": block.get("content")}
    return {"type": block.get("type")}


def _text(value: Json) -> str | None:
    return value if isinstance(value, str) else None


_BY_KIND = {
    "ChildStarted": _child,
    "NodeEntered": _node,
    "ToolCallRequested": _tool,
    "ModelCallRequested": _model,
}

"""A span's name, attributes and error, under OpenTelemetry's conventions for generative AI."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from salvor_core import (
    AnyEvent,
    Event,
    Failure,
    Json,
    Suspend,
    decode_output,
    kinds,
)
from salvor_core.toolkit import (
    HEADS,
    Head,
    Opening,
    present,
    short_hash,
    wait_kind,
    worst_case_of,
)

from .content import fitted_json, fitted_text
from .outline import Span, closes

_PROVIDERS = {
    "azure": "azure.ai.openai",
    "gemini": "gcp.gemini",
    "mistral": "mistral_ai",
    "xai": "x_ai",
}
_FINISH_REASONS = {
    None: "stop",
    "end_turn": "stop",
    "stop_sequence": "stop",
    "pause_turn": "stop",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "refusal": "content_filter",
    "tool_use": "tool_call",
}
_CACHED = ("cache_creation", "cache_read")
_FAILURES = ("ModelCallFailed", "BudgetExceeded", "LaneFailed")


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
        texts = {name: fitted_text(value) for name, value in content.items()}
        return present(**self.attributes, **texts, **{"error.type": self.error})


def describe(span: Span, conversation: str) -> Description:
    opening, closing = span.opening, span.closing
    if span.settles is not None and span.settles.kind == "ToolCallRequested":
        about = _tool(span.settles, closing)
        about.name = f"settle {span.settles.payload['tool']}"
        del about.attributes["gen_ai.operation.name"]
    elif opening.kind in HEADS:
        about = _run(opening, closing)
    elif opening.kind == "ChildStarted":
        about = _child(opening, closes(closing, opening))
    elif opening.kind == "HandedOff":
        about = _program("agent", opening.payload["agent"], opening.payload["hash"])
        about.error = "unfinished" if closing.kind in _FAILURES else None
    elif opening.kind == "NodeEntered":
        about = _node(opening, closing if closes(closing, opening) else None)
    elif opening.kind == "ToolCallRequested":
        about = _tool(opening, closing)
        if opening.payload["tool"] == "salvor_instructions":  # Recorded like a tool, but not one.
            text = about.content.get("gen_ai.tool.call.result")
            about = Description(
                "instructions", {}, {"salvor.output": text}, about.error, about.message
            )
    elif opening.kind == "ModelCallRequested":
        about = _model(opening, closing)
    else:
        assert opening.kind in ("Suspended", "BudgetExceeded")
        about = _wait(opening, closing)
    operation = about.attributes.get("gen_ai.operation.name")
    if operation == "invoke_agent":
        provider, model = _split(span.model or "")
        about.attributes |= {
            "gen_ai.provider.name": provider,
            "gen_ai.request.model": model or None,
        }
    about.attributes |= {
        "gen_ai.conversation.id": operation and conversation,
        "gen_ai.tool.call.id": span.call_id,
        "salvor.run.id": opening.run_id,
        "salvor.seq": opening.seq,
        "salvor.lane": opening.lane or None,
    }
    if closing.kind == "RunFailed":
        about.error, about.message = "run_failed", closing.payload["error"] or None
    elif closing.kind == "RunAbandoned":
        about.error, about.message = "abandoned", closing.payload.get("reason")
    return about


def _program(kind: str, name: str, digest: str | None) -> Description:
    name = short_hash(name) if name.startswith("sha256:") else name
    if kind == "agent":
        operation, names = "invoke_agent", {"gen_ai.agent.name": name, "gen_ai.agent.id": digest}
    else:
        operation, names = "invoke_workflow", {"gen_ai.workflow.name": name}
    attributes = {"gen_ai.operation.name": operation, "salvor.program.kind": kind, **names}
    return Description(f"{operation} {name}", attributes)


def _run(head: Head, end: AnyEvent) -> Description:
    if head.kind == "RunStarted":
        digest = head.payload["agent_def_hash"]
        about = _program("agent", head.payload.get("name") or digest, digest)
    elif head.kind == "GraphRunStarted":
        about = _program("graph", head.payload["graph_hash"], None)
    else:
        about = _program("flow", head.payload["flow"], None)
    labels = head.payload.get("labels", {})
    about.attributes |= {f"salvor.label.{name}": value for name, value in labels.items()}
    output = end.payload["output"] if end.kind == "RunCompleted" else None
    about.content = {"salvor.input": head.payload["input"], "salvor.output": output}
    return about


def _child(start: Event[kinds.ChildStarted], finished: bool) -> Description:
    kind, _, name = start.payload["program"].partition(" ")
    about = _program(kind, name, start.payload.get("hash"))
    about.content = {"salvor.input": start.payload["input"]}
    about.error = None if finished else "unfinished"
    return about


def _node(start: Event[kinds.NodeEntered], end: AnyEvent | None) -> Description:
    node = start.payload["node"]
    outcome = end.payload.get("outcome") if end and end.kind == "NodeExited" else "unfinished"
    attributes = {
        "salvor.node.id": node,
        "salvor.node.scope": start.payload.get("scope"),
        "salvor.node.outcome": outcome,
    }
    error = outcome if outcome in ("error", "unfinished") else None
    return Description(f"node {node}", attributes, error=error)


def _wait(start: Opening, end: AnyEvent) -> Description:
    kind = wait_kind(start)
    outcome = {"Resumed": "answered", "WaitExpired": "expired"}.get(end.kind)
    attributes = {"salvor.wait.kind": kind, "salvor.wait.outcome": outcome}
    content = {
        "salvor.input": start.payload["reason"] if start.kind == "Suspended" else None,
        "salvor.output": end.payload["input"] if end.kind == "Resumed" else None,
    }
    return Description(f"wait {kind}", attributes, content)


def _tool(intent: Event[kinds.ToolCallRequested], end: AnyEvent) -> Description:
    call = intent.payload
    attributes = {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": call["tool"],
        "gen_ai.tool.type": "function",
        "salvor.tool.effect": call["effect"],
    }
    about = Description(f"execute_tool {call['tool']}", attributes)
    input = call["input"]  # Always as JSON, though content that is text or null would not be.
    about.content["gen_ai.tool.call.arguments"] = (
        input if isinstance(input, dict | list) else fitted_json(input)
    )
    if end.kind in ("ToolCallCompleted", "ToolCallNotPerformed"):
        about.attributes["salvor.tool.settled_by"] = end.payload.get("settled_by")
    if end.kind == "ToolCallCompleted":
        about.attributes["salvor.tool.deduplicated"] = "deduplicated_from" in end.payload or None
        about.attributes["salvor.redone"] = end.payload.get("redone")
    if end.kind == "ToolCallInDoubt":
        about.error, about.message = "in_doubt", end.payload["error"]
    elif end.kind == "ToolCallNotPerformed" or (
        end.kind == "WriteResolved" and not end.payload["performed"]
    ):
        about.error = "not_performed"
    elif end.kind in ("ToolCallCompleted", "WriteResolved"):
        output = decode_output(end.payload.get("output"))
        if isinstance(output, Failure):
            about.error, about.message = output.kind, output.message
        else:
            result = output.reason if isinstance(output, Suspend) else output
            about.content["gen_ai.tool.call.result"] = result
    return about


def _model(intent: Event[kinds.ModelCallRequested], end: AnyEvent) -> Description:
    provider, model = _split(intent.payload.get("model", ""))
    response = end.payload["response"] if end.kind == "ModelCallCompleted" else {}
    usage, reason = response.get("usage", {}), _text(response.get("stop_reason"))
    cached = {f"gen_ai.usage.{k}.input_tokens": usage.get(f"{k}_input_tokens") for k in _CACHED}
    # The convention counts cached tokens as input, which the Messages API does not.
    read = usage["input_tokens"] + sum(filter(None, cached.values())) if usage else None
    if end.kind in ("ModelCallCompleted", "ModelCallFailed"):
        cost, redone = end.payload.get("cost_usd"), end.payload.get("redone")
    else:  # The run ended with the call still open.
        cost, redone = worst_case_of(intent), None
    attributes = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": provider,
        "gen_ai.request.model": model,
        "gen_ai.request.max_tokens": _max_tokens(intent.payload),
        "gen_ai.response.id": _text(response.get("id")),
        "gen_ai.response.model": _text(response.get("model")),
        "gen_ai.response.finish_reasons": reason and [reason],
        "gen_ai.usage.input_tokens": read,
        "gen_ai.usage.output_tokens": usage.get("output_tokens"),
        "gen_ai.usage.reasoning.output_tokens": _reasoning_tokens(usage),
        **cached,
        "salvor.cost_usd": cost,
        "salvor.purpose": intent.payload.get("purpose"),
        "salvor.redone": redone,
    }
    about = Description(f"chat {model}".strip(), attributes, client=True)
    if end.kind == "ModelCallFailed":
        about.error, about.message = "model", end.payload["error"]
        if text := end.payload.get("text"):  # What it had written when it was stopped.
            response, reason = {"content": text}, "stopped"
    if response:
        finish = _FINISH_REASONS.get(reason, "error")
        reply = {"role": "assistant", "parts": _parts(response["content"]), "finish_reason": finish}
        about.content["gen_ai.output.messages"] = [reply]
    if request := intent.payload.get("request_body"):
        about.content["gen_ai.system_instructions"] = _parts(request.get("system", [])) or None
        about.content["gen_ai.input.messages"] = [
            {"role": message["role"], "parts": _parts(message["content"])}
            for message in request["messages"]
        ]
    return about


def _max_tokens(call: Json) -> Json:
    return call.get("max_tokens") or call.get("request_body", {}).get("max_tokens")


def _reasoning_tokens(usage: Json) -> int | None:
    match usage.get("output_tokens_details"):
        case {"reasoning_tokens": int(count)} | {"thinking_tokens": int(count)}:
            return count
    return None


def _split(model: str) -> tuple[str, str]:
    """The provider and the model, from a model string such as `openai:gpt-5`."""
    prefix, colon, name = model.partition(":")
    if colon:
        provider = prefix.removesuffix("-chat")  # That names an API, as in `openai-chat`.
        return _PROVIDERS.get(provider, provider), name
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

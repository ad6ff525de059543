"""Which of an agent's settings make a call cost more. `ModelClient.surcharges` has the kinds.

Vendors keep adding fields, so we list the harmless ones and assume that any other raises the rate.
"""

from collections.abc import Iterator, Mapping

from salvor_core import Json
from salvor_core.specs import Surcharge, SurchargeKind
from salvor_core.toolkit import as_text

_HARMLESS = {
    *("temperature", "top_p", "top_k", "min_p", "seed", "stop", "stop_sequences", "logit_bias"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty", "repeat_penalty"),
    *("logprobs", "top_logprobs", "include", "verbosity", "chat_template_kwargs"),
    *("thinking", "reasoning", "reasoning_effort", "output_config", "response_format", "text"),
    *("tool_choice", "parallel_tool_calls", "max_tool_calls", "truncation", "stream_options"),
    *("cache_control", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    *("metadata", "user", "safety_identifier", "store", "diagnostics", "server_timeout_minutes"),
}
# Settings, and fields inside harmless ones, that cost nothing more while they have these values.
_BY_VALUE: dict[str, tuple[SurchargeKind, tuple[Json, ...]]] = {
    "service_tier": ("rate", ("auto", "default", "standard", "standard_only", "flex")),
    "speed": ("rate", ("standard",)),
    "inference_geo": ("rate", ("global",)),
    "cache_control.ttl": ("rate", ("5m",)),
    "prompt_cache_options.ttl": ("rate", ("30m",)),
    "reasoning.mode": ("tokens", ("standard",)),
    "reasoning.experimental": ("tokens", ()),
    "modalities": ("fee", (["text"],)),
}
_KINDS: dict[str, SurchargeKind] = {
    # Input that the server holds or adds, and output past the limit.
    **dict.fromkeys(("previous_response_id", "conversation", "thread", "mcp_servers"), "tokens"),
    **dict.fromkeys(("functions", "prediction", "best_of", "n_cmpl", "n_predict"), "tokens"),
    # Other models, other media, and the server's own tools.
    **dict.fromkeys(("fallbacks", "models", "prompt", "compaction", "audio", "container"), "fee"),
    **dict.fromkeys(("web_search_options", "search_parameters", "plugins"), "fee"),
}
_TOOLS_WITH_NO_FEE = ("function", "custom", "web_fetch_", "mcp", "tool_search")


def surcharges_of(settings: Mapping[str, Json], api: str) -> Iterator[Surcharge]:
    for path, (kind, standard) in _BY_VALUE.items():
        name, _, inner = path.partition(".")
        value = _field(settings.get(name), inner) if inner else settings.get(name)
        if value is not None and value not in standard:
            yield kind, path, as_text(value)
    for name, value in settings.items():
        if name == "stream_options" and api == "chat" and not _field(value, "include_usage"):
            yield "fee", name, ""  # Hidden reasoning would go uncounted.
        elif name in _HARMLESS or name in _BY_VALUE or value in (None, []):
            continue
        elif name == "tools":
            for tool in value if isinstance(value, list) else [value]:
                sort = as_text(_field(tool, "type") or "custom")
                yield "tokens" if sort.startswith(_TOOLS_WITH_NO_FEE) else "fee", name, sort
        elif name == "context_management":  # `usage` leaves out the tokens of a compaction.
            yield "fee" if "compact" in as_text(value) else "tokens", name, ""
        else:
            yield _KINDS.get(name, "rate"), name, ""  # The value might hold a credential.


def _field(table: Json, name: str) -> Json:
    return table.get(name) if isinstance(table, Mapping) else None

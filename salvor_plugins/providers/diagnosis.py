"""Which failures an agent can get past, told from each server's own words.

Few servers give these failures a code, and gateways pass on the text of the server behind them. So
every pattern is tried on every provider's errors. A pattern's group is the limit in tokens.
"""

import re

from salvor_core.specs import ModelErrorKind

_N = r"`?(\d[\d,]{0,11})"
_REPLY_FIELD = r"max_?(?:completion_|output_?|new_)?tokens"

_SLIP = (
    r"(?:tool_use|output_parse|json_validate)_failed",  # Groq
    r"malformed_(?:function_call|response|tool_use)|unexpected_tool_call",  # Gemini, Bedrock
    r"failed to parse (?:input at pos|tool call)|invalid diff: ",  # llama.cpp
    r"model produced (?:invalid|output that does not match)",  # OpenAI, llama.cpp
    r"error parsing tool call|failed to generate tool.calls?",  # Ollama, Cerebras
    r"unexpected tokens remaining in message header",  # vLLM
)
_REPLY_LIMIT = (
    rf"{_REPLY_FIELD}: \d+ > {_N}",  # Anthropic
    rf"supports at most {_N} (?:completion|output) tokens",  # OpenAI, Azure
    rf"(?<!\+ `){_REPLY_FIELD}.{{0,80}}?(?:less than or equal to|<=|at most) {_N}",  # OpenAI, Groq
    rf"range of {_REPLY_FIELD} (?:is|should be) \[\d+, ?{_N}",  # DeepSeek, Qwen
    rf"{_REPLY_FIELD} value of \d+ but the supported range is .{{0,30}}? to {_N}",  # Gemini
    rf"exceeds (?:the )?model(?:'s)? (?:maximum output tokens|limit of) \(?{_N}",  # Ollama, Bedrock
)
_TOO_LONG = (
    rf"(?:too long: \d+ tokens|exceed context limit: \d+ \+ \d+) > {_N}",  # Anthropic
    rf"{_N} maximum context length",  # Mistral
    # OpenAI, Azure, DeepSeek, OpenRouter, vLLM, SGLang, xAI, Fireworks, LM Studio
    rf"(?:context|maximum (?:prompt|input|model)) (?:length|window)(?: is| of| only|:)* \(?{_N}",
    rf"(?:exceed the configured limit of|model token limit:) {_N}",  # OpenAI, Moonshot
    rf"(?:number of tokens allowed|available context size|exceed model maximum) \(?{_N}",
    rf"(?:n_ctx: |max_model_len\D{{1,20}}|(?:while|input tokens,) limit is ){_N}",
    rf"tokens \+ `max_new_tokens` must be <=? {_N}",  # Together
    r"context_length_exceeded|exceed_context_size|request_too_large",
    r"(?:prompt|input)[ _](?:is )?too[ _]long|maximum number of tokens allowed",
    r"exceed\w* .{0,30}context (?:window|length|size|limit)|context \w+ (?:has been )?exceeded",
    r"'(?:messages|input)[^']*': (?:string|array) too long|reduce the length of the messages",
)
_RETIRED = (
    r"model_(?:not_found|decommissioned|not_available)|\b(?:invalid|unknown)[_ ]model\b",
    r"deploymentnotfound|^model: .*not_found_error",  # Azure, Anthropic
    r"not a valid model|no endpoints found for",  # OpenRouter
    r"\bmodel(?:s/\S+| \S+)? (?:is |was |has been |does )?"
    r"(?:not found|not exist|no longer (?:available|supported)|decommissioned|deprecated|retired)",
)
_ATTACHMENT = re.compile(
    r"image|pdf|\bdocument\b|media.type|mime|multi-?modal|vision|base64|content must be a string"
    r"|\bfiles?\b|file_(?:data|url)|invalid_file|content(?:\[\])?[ .]type|while downloading"
)
_ABOUT_TOOLS = re.compile(r"\btools[.\[]|schema")
_A_RATE = re.compile(r"per min|per day|\btp[md]\b|rate.limit")

# A slip comes first, because its message may quote whatever the model wrote.
_PATTERNS: dict[ModelErrorKind, tuple[str, ...]] = {
    "slip": _SLIP,
    "reply_limit": _REPLY_LIMIT,
    "too_long": _TOO_LONG,
    "retired": _RETIRED,
}


def is_slip(said: str) -> bool:
    return diagnose(said, 200, attached=False)[0] == "slip"


def diagnose(said: str, status: int, attached: bool) -> tuple[ModelErrorKind | None, int | None]:
    """The kind of failure and the limit that it states. `attached`: the request had attachments."""
    said = said[:4000].lower()
    if status in (401, 402, 429):
        return None, None
    for kind, patterns in _PATTERNS.items():
        if kind != "slip" and _A_RATE.search(said):  # Groq reports tokens a minute as a 413.
            return None, None
        for pattern in patterns:
            if found := re.search(pattern, said):
                limit = int(found[1].replace(",", "")) if found.groups() else 0
                limit -= said.startswith(" (exclusive)", found.end())
                return kind, limit if limit > 0 else None
    if status == 413:
        return "too_long", None
    if attached and status <= 500 and _ATTACHMENT.search(said) and not _ABOUT_TOOLS.search(said):
        return "attachment", None
    if re.search(rf"{_REPLY_FIELD}.{{0,40}}(?:too (?:large|high)|exceeds|above max)", said):
        return "reply_limit", None
    return None, None

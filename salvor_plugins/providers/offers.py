"""How a request's tools and its structured answer are put to a provider, and read back.

The loop offers an output schema as the tool `salvor_answer`. It can be the provider's own output
format as well, which leaves the model no way to end in prose. The tool stays on offer, since the
loop's corrections name it and a gateway may ignore the format. Most compatible servers cannot call
tools under a format, so they get it in the tool's place, and only where no call can be wanted.
A reply in the format is recorded as a call of the tool.
"""

import re
from collections import Counter
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from salvor_core import Json
from salvor_core.specs import ANSWER_TOOL, OnText
from salvor_core.toolkit import decode, serialize

from .blocks import THINKING, tool_input
from .schemas import with_plain_root
from .strict import Rules, Strict, strict_form, within, without_nulls

_JSON_OPENING = re.compile(
    r"""\s* (```(json)?\s | \{ \s* ("|\}|$)
        | \[ \s* (["{\[\]] | $ | (-?[\d.]+|true|false) \s* (,|\]\s*$)))""",
    re.VERBOSE,
)


class Strictness(NamedTuple):
    """What a model can be held to."""

    rules: Rules
    tools: bool = False
    format: bool = False


@dataclass(frozen=True)
class Offer:
    """It is shared between requests, so nothing in it may be changed."""

    tools: list[Json]  # In the shape of Messages, with `strict` where it applies.
    format: Json = None  # The schema of the reply's text.
    strict: bool = False
    nullable: dict[str, Json] = field(default_factory=dict)  # Schemas, by the tool's name.

    def restore(self, response: dict[str, Json]) -> None:
        """Make the response what the loop would have got without strictness."""
        content = response["content"]
        called = any(block["type"] == "tool_use" for block in content)
        if self.format and response["stop_reason"] == "end_turn" and not called:
            answer = tool_input(text := "".join(b["text"] for b in content if b["type"] == "text"))
            if text.strip() and "invalid_arguments" not in answer:
                content[:] = [block for block in content if block["type"] != "text"]
                content.append({"type": "tool_use", "id": "", "name": ANSWER_TOOL, **answer})
                response["stop_reason"] = "tool_use"
        for block in content:
            if block["type"] in THINKING and self.strict:
                block["strict"] = True  # How the tools were sent when it was signed.
            elif block["type"] == "tool_use" and block["name"] in self.nullable:
                block["input"] = without_nulls(block["input"], self.nullable[block["name"]])


def offer_for(request: dict[str, Json], strictness: Strictness) -> Offer:
    tools, settings = request.get("tools") or [], request.get("settings") or {}
    if strictness.format:
        # The user's own format wins, and Anthropic's web search cites, which a format cannot.
        chosen = settings.keys() & {"response_format", "tool_choice", "tools"} or any(
            "format" in (settings.get(name) or ()) for name in ("text", "output_config")
        )
        first = len(tools) == 1 and all(m["role"] != "assistant" for m in request["messages"])
        strictness = strictness._replace(format=not chosen and (strictness.tools or first))
    return _offer(serialize(tools), strictness)


@lru_cache(maxsize=128)
def _offer(written: bytes, strictness: Strictness) -> Offer:
    rules, tools = strictness.rules, decode(written)
    used: Counter[str] = Counter()
    made_strict: dict[str, Json] = {}
    output = None

    def admit(strict: Strict) -> bool:
        if fits := within(used + strict.counts, rules.per_request):
            used.update(strict.counts)
        return fits

    for tool in sorted(tools, key=lambda tool: tool["name"] != ANSWER_TOOL):  # It is served first.
        if not isinstance(schema := tool.get("input_schema"), dict):
            continue  # One of the provider's own tools.
        tool["input_schema"] = with_plain_root(schema)
        wanted = (strictness.tools or strictness.format) and "strict" not in tool
        if not wanted or (strict := strict_form(schema, rules)) is None:
            continue
        if strictness.tools and admit(strict):
            tool |= {"input_schema": strict.schema, "strict": True}
            made_strict[tool["name"]] = strict.source
        if strictness.format and tool["name"] == ANSWER_TOOL and admit(strict):
            output, made_strict[ANSWER_TOOL] = strict.schema, strict.source
    offered = [] if output and not strictness.tools else tools
    return Offer(offered, output, bool(made_strict), made_strict if rules.all_required else {})


class ChatText:
    """Passes a reply's text on, except what may be the JSON of a structured answer."""

    def __init__(self, request: dict[str, Json], on_text: OnText) -> None:
        self._on_text = on_text
        self._holding = any(tool.get("name") == ANSWER_TOOL for tool in request.get("tools") or ())
        self._held: list[str] = []
        self._opening = ""
        self.began = False

    def add(self, text: str) -> None:
        self.began = True
        if self._holding:
            self._held.append(text)
            self._opening = self._opening or text.lstrip()[:1]
            if self._opening in ("", "{", "[", "`"):
                return
            self._holding, text = False, "".join(self._held)
        self._on_text(text)

    def end(self) -> None:
        """Pass on what was held back, if it has turned out to be prose."""
        text = "".join(self._held)
        if self._holding and self._opening and not _JSON_OPENING.match(text):
            self._on_text(text)

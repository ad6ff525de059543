"""A model that holds requests to a provider's rules, and has a small window."""

import json

from salvor_core import ModelError
from salvor_core.specs import ModelLimits
from salvor_core.testing import ScriptedModel


def blocks(message):
    content = message["content"]
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def tokens_in(request):
    """Four characters are a token, and an image is 1,000."""
    text = json.dumps([request.get("system"), request.get("tools"), request["messages"]])
    return len(text) // 4 + 1000 * text.count('"type": "image"')


def is_summary(request):
    return "Summarise the record" in (request.get("system") or "")


def broken_rule(messages):
    roles = [message["role"] for message in messages]
    if roles != ["user", "assistant"] * (len(roles) // 2) + ["user"]:
        return f"roles do not alternate: {roles}"
    owed = []
    for message in messages:
        parts = blocks(message)
        answered = [block.get("tool_use_id") for block in parts[: len(owed)]]
        if not parts or answered != owed or any("tool_use_id" in b for b in parts[len(owed) :]):
            return f"the results do not match the calls {owed}: {message}"
        owed = [block["id"] for block in parts if block["type"] == "tool_use"]
    return None


class StrictModel(ScriptedModel):
    """`answer` gets each request that fits, but those for a summary.

    `knows` is how the window can be found out: from `limits`, from a `refusal`, or `never`.
    """

    def __init__(self, answer, window=4000, knows="limits"):
        super().__init__(self._answer)
        self.answer, self.window, self.knows = answer, window, knows
        self.taken, self.summaries, self.refusals = [], [], 0

    async def limits(self, model):
        return ModelLimits(window=self.window if self.knows == "limits" else None)

    def _answer(self, request):
        assert not (rule := broken_rule(request["messages"])), rule
        if (tokens := tokens_in(request)) + request["max_tokens"] > self.window:
            self.refusals += 1
            limit = None if self.knows == "never" else self.window
            raise ModelError("too long", billed=False, kind="too_long", limit=limit)
        (self.summaries if is_summary(request) else self.taken).append(request)
        reply = f"SUMMARY {len(self.summaries)}" if is_summary(request) else self.answer(request)
        reply = reply if isinstance(reply, dict) else {"content": reply}
        return reply | {"usage": {"input_tokens": tokens, "output_tokens": 20}}


def last_result(request):
    """The content of the last block of the request, as text."""
    block = blocks(request["messages"][-1])[-1]
    content = block.get("content", block.get("text"))
    return content if isinstance(content, str) else json.dumps(content)

"""An agent to chat with. It calls the tool that a message names, and otherwise echoes."""

import asyncio
import json
from pathlib import Path

from salvor_core import Agent, ModelError, Suspend, hookimpl, tool
from salvor_core.specs import ModelClient
from salvor_core.testing import ScriptedModel, calls

ESCAPES = "\x1b]0;title\x07\x1b[2J\x9b1m\r"


async def held():
    while Path("hold").exists():
        await asyncio.sleep(0.01)


def record(line):
    with open("ledger", "a") as file:
        file.write(f"{line}\n")


@tool(approval=True)
def refund(memo: str = "") -> str:
    record(f"refund {memo}".strip())
    return "refunded"


@tool
async def wire() -> str:
    record("wire")
    await held()
    return "wired"


@tool
def lost() -> str:
    raise ConnectionResetError(ESCAPES)


@tool(effect="read")
def form():
    fields = {"code": {"type": "string"}, "count": {"type": "integer"}, "note": {"type": "string"}}
    schema = {"type": "object", "properties": fields, "required": ["code", "count"]}
    return Suspend(f"Which?{ESCAPES}", schema)


class Parrot(ModelClient):
    async def complete(self, request, on_text):
        content = request["messages"][-1]["content"]
        last = {"text": content} if isinstance(content, str) else content[-1]
        said = last.get("text") or f"result {last['content']}"
        word, _, rest = said.partition(" ")
        if word == "slowly":
            on_text("One moment")
            await held()
            word, _, rest = rest.partition(" ")
            reply = ["One moment", *self.reply(request, word, rest, said)]
            return await ScriptedModel(lambda _: reply).complete(request, lambda _: None)
        [reply] = self.reply(request, word, rest, said)
        return await ScriptedModel(lambda _: reply).complete(request, on_text)

    def reply(self, request, word, rest, said):
        if any(offer["name"] == word for offer in request.get("tools", ())):
            return calls(word, json.loads(rest or "{}"))
        if word == "long" and request["max_tokens"] <= 100:
            return [{"content": "It began", "stop_reason": "max_tokens"}]
        if word == "flaky" and not Path("mended").exists():
            raise ModelError("the model is down", billed=False)
        if word == "mute" or "reply was empty" in said:
            return ["Found my voice." if Path("mended").exists() else ""]
        return [ESCAPES if word == "escapes" else f"re: {said} #{len(request['messages'])}"]


billing = Agent("m", "Bills.", name="billing", client=Parrot())
desk = Agent(
    "m",
    name="desk",
    tools=[refund, wire, lost, form],
    handoffs=[billing],
    client=Parrot(),
    max_response_tokens=100,
    instructions=lambda call: "Be brief.",
)
typed = Agent("m", name="typed", output_schema={"type": "object"}, client=Parrot())


@hookimpl
def salvor_agents():
    return [desk, typed]

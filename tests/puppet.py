"""A model whose every word a test gives it. As a program, it drives run `r` from standard input."""

import asyncio
import sys
from collections import defaultdict

from salvor_core import Agent, Runtime, flow
from salvor_core.testing import ScriptedModel


class Puppet(ScriptedModel):
    """Has a line of cues for each prompt, so that lanes can speak in any order."""

    def __init__(self):
        super().__init__([])
        self.cues = defaultdict(asyncio.Queue)
        self.agent = agent = Agent("m", name="desk", client=self)

        @flow
        async def chorus(ctx, prompts):
            return await ctx.map(lambda lane, prompt: lane.run(agent, prompt), prompts)

        self.chorus = chorus

    def say(self, text, to="hi"):
        self.cues[to].put_nowait(text)

    def end(self, reply, to="hi"):
        """Give the reply that is to be recorded, or an error to raise."""
        self.cues[to].put_nowait([reply])

    async def complete(self, request, on_text):
        cues = self.cues[request["messages"][0]["content"]]
        while isinstance(cue := await cues.get(), str):
            on_text(cue)
        return await ScriptedModel(cue).complete(request, lambda _: None)


async def main(store):
    puppet = Puppet()
    async with Runtime.open(store) as runtime:
        running = asyncio.create_task(runtime.start(puppet.agent, "hi", run_id="r"))
        said = ""
        while line := (await asyncio.to_thread(sys.stdin.readline)).rstrip("\n"):
            puppet.say(line)
            said += line
        puppet.end(said)
        await running


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))

"""Streamed text behind a pooler."""

import asyncio

from postgres_server import execute
from puppet import Puppet

from salvor_core import Runtime


async def test_text_streams_through_a_pooler_and_is_unlogged(postgres_url, pooled):
    puppet, url = Puppet(), pooled(postgres_url)
    async with Runtime.open(url) as runtime, Runtime.open(url) as other:
        await runtime.start(puppet.agent, "hi", run_id="r", detach=True)
        running, stream = asyncio.create_task(runtime.recover("r")), other.stream_text("r")
        for word in ("one ", "two"):
            puppet.say(word)
            assert (await anext(stream)).text == word
        puppet.end("one two")
        assert [item async for item in stream] == []
        await running
    assert execute(postgres_url, "SELECT FROM salvor.text") == []
    persistence = "SELECT relpersistence FROM pg_class WHERE oid = 'salvor.text'::regclass"
    assert execute(postgres_url, persistence) == [("u",)]

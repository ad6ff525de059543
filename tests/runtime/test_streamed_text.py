"""Text reaches readers in any process as it is written, with no gap and no repeat."""

import asyncio
import subprocess
import sys
from contextlib import aclosing

import puppet as puppet_program
import pytest
from puppet import Puppet
from world import until

from salvor_core import (
    Agent,
    AttemptRestarted,
    Event,
    InvalidValue,
    ModelError,
    Runtime,
    TextDelta,
    flow,
    tool,
)
from salvor_core.runtime import run_uuid
from salvor_core.runtime.text.replies import Replies
from salvor_core.specs import StoreError, TextKey, TextPiece
from salvor_core.testing import ScriptedModel, calls
from salvor_plugins.memory import MemoryStore


class Screen:
    """What a user would see of a stream. Each delta must start just where its reply stands."""

    def __init__(self, stream, replies=()):
        self.stream, self.replies, self.restarts, self.last = stream, dict(replies), 0, None

    def take(self, item):
        if isinstance(item, AttemptRestarted):
            self.replies.pop(item.seq, None)
            self.restarts += 1
        elif isinstance(item, TextDelta):
            assert item.text and item.offset == len(self.replies.get(item.seq, ""))
            self.replies[item.seq], self.last = self.replies.get(item.seq, "") + item.text, item

    async def shows(self, *texts):
        async with asyncio.timeout(60):
            while sorted(self.replies.values()) != sorted(texts):
                self.take(await anext(self.stream))

    async def finally_shows(self):
        async with asyncio.timeout(60):
            async for item in self.stream:
                self.take(item)
        return sorted(self.replies.values())

    def resumed(self, runtime):
        offset = self.last.offset + len(self.last.text)
        return Screen(runtime.stream_text("r", from_seq=self.last.seq, offset=offset), self.replies)


async def kept(store):
    async with aclosing(store.open_text()) as buffer:
        return list(await buffer.keys())


async def nothing_is_kept(store):
    return not await kept(store)


@pytest.fixture
def puppet():
    return Puppet()


@pytest.fixture
async def other(reopen):
    async with reopen() as other:
        yield other


@pytest.fixture(params=["here", "elsewhere"])
def reader(request, runtime, other):
    return runtime if request.param == "here" else other


async def begin(runtime, program, input="hi"):
    await runtime.start(program, input, run_id="r", detach=True)
    return asyncio.create_task(runtime.recover("r"))


@pytest.mark.parametrize("verb", ["stream", "stream_text"])
async def test_early_and_late_readers_get_each_word_and_the_recorded_rest(
    runtime, reader, puppet, verb
):
    running = await begin(runtime, puppet.agent)
    early = Screen(getattr(reader, verb)("r"))
    for word, so_far in [("Né ", "Né "), ("\0🙂", "Né \0🙂")]:
        puppet.say(word)
        await early.shows(so_far)
    late = Screen(getattr(reader, verb)("r"))
    await late.shows("Né \0🙂")
    puppet.end("Né \0🙂 and more")
    for screen in (early, late):
        assert await screen.finally_shows() == ["Né \0🙂 and more"]
        assert (screen.restarts, screen.last.agent) == (0, "desk")
    await running
    await until(lambda: nothing_is_kept(runtime.store))


@pytest.mark.parametrize("ending", [ModelError("cut", retryable=True, retry_after=1e-9), "Right"])
async def test_text_that_the_log_does_not_bear_out_is_withdrawn(runtime, reader, puppet, ending):
    running = await begin(runtime, puppet.agent)
    screen = Screen(reader.stream_text("r"))
    puppet.say("Wrong")
    await screen.shows("Wrong")
    seen = dict(screen.replies), screen.last
    puppet.end(ending)
    puppet.end("Right")
    assert (await screen.finally_shows(), screen.restarts) == (["Right"], 1)
    await running
    if ending != "Right":
        screen.replies, screen.last = seen
        assert await screen.resumed(reader).finally_shows() == ["Right"]


async def test_a_reader_resumes_after_its_last_delta(runtime, reader, puppet):
    running = await begin(runtime, puppet.agent)
    first = Screen(reader.stream_text("r"))
    puppet.say("one ")
    await first.shows("one ")
    await first.stream.aclose()
    puppet.say("two ")
    second = first.resumed(reader)
    await second.shows("one two ")
    puppet.end("one two three")
    assert await second.finally_shows() == ["one two three"]
    await running
    afterwards = first.resumed(reader)
    assert await afterwards.finally_shows() == ["one two three"]
    assert afterwards.last.text == "two three"
    assert [item async for item in afterwards.resumed(reader).stream] == []
    assert second.restarts == afterwards.restarts == 0


async def test_a_stream_from_a_later_position_leaves_out_earlier_replies(runtime):
    @tool(effect="read")
    def look() -> int:
        return 1

    model = ScriptedModel([["Looking.", calls("look")], "Found."])
    await runtime.start(Agent("m", tools=[look], client=model), "hi", run_id="r")
    first, second = [item async for item in runtime.stream_text("r")]
    for start, expected in [
        ({"from_seq": second.seq}, ["Found."]),
        ({"from_seq": first.seq + 1}, ["Found."]),
        ({"from_seq": first.seq, "offset": 4}, ["ing.", "Found."]),
        ({"offset": {first.seq: 8, second.seq: 1}}, ["ound."]),
    ]:
        assert [item.text async for item in runtime.stream_text("r", **start)] == expected
    for start in [{"offset": 3}, {"offset": -1}, {"from_seq": "1"}, {"offset": {"1": 2}}]:
        with pytest.raises(InvalidValue, match="offset"):
            await anext(runtime.stream_text("r", **start))


@pytest.mark.parametrize("last", "ab")
async def test_lanes_speak_at_once_and_resume(runtime, reader, puppet, last):
    running = await begin(runtime, puppet.chorus, ["a", "b"])
    screen = Screen(reader.stream_text("r"))
    puppet.say("a1", to="a")
    puppet.say("b1", to="b")
    await screen.shows("a1", "b1")
    puppet.say("2", to=last)
    await screen.shows(*(f"{lane}1{'2' * (lane == last)}" for lane in "ab"))
    offsets = {seq: len(text) for seq, text in screen.replies.items()}
    exact = Screen(reader.stream_text("r", offset=offsets), screen.replies)
    by_last_delta = screen.resumed(reader)
    puppet.end("a123", to="a")
    puppet.end("b123", to="b")
    for each in (screen, exact, by_last_delta):
        assert await each.finally_shows() == ["a123", "b123"]
    assert (screen.restarts, exact.restarts, by_last_delta.restarts) == (0, 0, 1)
    await running


@pytest.fixture
async def killed(store_url, runtime):
    """A screen that shows half a reply, whose driver has been killed since."""
    command = [sys.executable, puppet_program.__file__, store_url]
    with subprocess.Popen(command, stdin=subprocess.PIPE, text=True) as driver:
        try:
            print("Half", file=driver.stdin, flush=True)
            await until(lambda: runtime.list())
            screen = Screen(runtime.stream_text("r", until_ended=True))
            await screen.shows("Half")
        finally:
            driver.kill()
    assert len(await kept(runtime.store)) == 1
    return screen


async def test_a_killed_drivers_text_is_withdrawn_and_removed(runtime, other, puppet, killed):
    await other.lend("r", puppet.agent)
    recovering = asyncio.create_task(other.recover("r"))
    puppet.say("Whole")
    await killed.shows("Whole")
    puppet.end("Whole.")
    assert (await killed.finally_shows(), killed.restarts) == (["Whole."], 1)
    await recovering
    await until(lambda: nothing_is_kept(runtime.store))


async def test_abandoning_removes_a_killed_drivers_text(runtime, killed):
    await runtime.abandon("r")
    assert await killed.finally_shows() == ["Half"]
    await until(lambda: nothing_is_kept(runtime.store))


@pytest.mark.parametrize(("offset", "rest"), [(0, ["Half a"]), (4, [" a"]), (6, [])])
def test_the_text_that_an_interrupted_call_keeps_counts_as_its_reply(offset, rest):
    replies = Replies(1, offset)
    intent = Event("r", 1, 0, "ModelCallRequested", {})
    stopped = Event("r", 2, 0, "ModelCallFailed", {"seq": 1, "error": "stopped", "text": "Half a"})
    assert [item.text for event in (intent, stopped) for item in replies.on_event(event)] == rest


def test_a_reply_that_is_recorded_only_to_be_asked_for_again_is_withdrawn():
    replies, response = Replies(1, 3), {"content": [{"type": "text", "text": "Cut o"}]}
    intent = Event("r", 1, 0, "ModelCallRequested", {})
    cut = Event("r", 2, 0, "ModelCallCompleted", {"seq": 1, "response": response, "retrying": True})
    shown = [item for event in (intent, cut) for item in replies.on_event(event)]
    assert shown == [AttemptRestarted("r", 1, intent.lane)]


async def leave_behind(store, name):
    async with aclosing(store.open_text()) as buffer:
        await buffer.write([TextPiece(TextKey(run_uuid(name), 1), 0, b"left by a crash")])


async def test_leftovers_go_with_their_run_or_when_anything_next_streams(runtime, puppet):
    for name in "abc":
        await runtime.start(Agent("m", client=ScriptedModel(["Hi."])), "hi", run_id=name)
        await leave_behind(runtime.store, name)
    await runtime.delete("a")
    await runtime.prune(["b"])
    assert await kept(runtime.store) == [(run_uuid("c"), 1)]
    running = await begin(runtime, puppet.agent)
    puppet.say("one")

    async def only_the_live_reply_is_kept():
        return [key.run_id for key in await kept(runtime.store)] == [run_uuid("r")]

    await until(only_the_live_reply_is_kept)
    puppet.end("one")
    await running


@pytest.mark.parametrize("garbage", [b"", b"\0" * 40, b"\x03\0\0\0sums of another call"])
async def test_text_may_be_lost_or_damaged_at_any_time(runtime, other, puppet, garbage):
    running = await begin(runtime, puppet.agent)
    early = Screen(other.stream_text("r"))
    puppet.say("one ")
    await early.shows("one ")
    async with aclosing(other.store.open_text()) as buffer:
        [key] = await buffer.keys()
        await buffer.drop([key])
        await buffer.write([TextPiece(key, 0, garbage)] if garbage else [])
    await early.stream.aclose()
    late = Screen(other.stream_text("r"))
    reading = asyncio.create_task(late.finally_shows())
    puppet.say("two")
    await asyncio.sleep(0.1)  # Time to read it, if it wrongly would.
    puppet.end("one two")
    assert (await reading, late.restarts) == (["one two"], 0)
    await running


class Watched(MemoryStore):
    """Counts what is asked of it. Its next writes of text raise what is in `trouble`."""

    def __init__(self):
        super().__init__()
        self.writes, self.looks, self.trouble = [], 0, []

    async def runs(self, query):
        self.looks += query.run_id is not None
        return await super().runs(query)

    def open_text(self):
        buffer, store = super().open_text(), self

        class Buffer:
            async def write(self, pieces):
                store.writes.append(pieces)
                if store.trouble:
                    await store.trouble.pop()()
                await buffer.write(pieces)

            def __getattr__(self, name):
                return getattr(buffer, name)

        return Buffer()


async def test_quick_replies_write_nothing_and_a_burst_is_one_write(puppet):
    class SlowDisk(Watched):
        def append_now(self, commits):
            return None

        async def append(self, commits):
            await asyncio.sleep(0.06)
            return await super().append(commits)

    async with Runtime.open(store := SlowDisk()) as runtime:
        await runtime.start(Agent("m", client=ScriptedModel(["Over at once."])), "hi")
        assert store.writes == []
        running = await begin(runtime, puppet.agent)
        for _ in range(500):
            puppet.say("x")
        await until(lambda: store.writes)
        puppet.end("x" * 500)
        await running
    assert (len(store.writes), await kept(store)) == (1, [])


async def refuse():
    raise StoreError("the disk is full")


@pytest.mark.parametrize("trouble", [refuse, lambda: asyncio.Future()])
async def test_a_write_of_text_that_fails_or_hangs_holds_no_run_up(puppet, trouble):
    store = Watched()
    store.trouble.append(trouble)
    async with Runtime.open(store) as runtime, Runtime.open(store.another_driver()) as other:
        running = await begin(runtime, puppet.agent)
        puppet.say("one ")
        await until(lambda: store.writes)
        screen = Screen(other.stream_text("r"))
        if trouble is refuse:  # It is tried again.
            puppet.say("two")
            await screen.shows("one two")
        puppet.end("one two")
        assert ((await running).output, await screen.finally_shows()) == ("one two", ["one two"])


async def test_a_store_without_a_buffer_gives_a_reply_at_a_time(puppet):
    class Plain(MemoryStore):
        def open_text(self):
            return None

    store = Plain()
    async with Runtime.open(store) as runtime, Runtime.open(store.another_driver()) as other:
        running = await begin(runtime, puppet.agent)
        here, elsewhere = Screen(runtime.stream_text("r")), Screen(other.stream_text("r"))
        puppet.say("one ")
        await here.shows("one ")
        puppet.end("one two")
        await elsewhere.shows("one two")
        assert elsewhere.last.offset == 0
        await running
        await runtime.delete("r")


async def test_many_idle_streams_doze_and_text_wakes_them(puppet, monkeypatch):
    monkeypatch.setattr("salvor_core.runtime.subscriptions._IDLE_POLLS_PER_SECOND", 0.01)

    @flow
    async def later(ctx, _):
        await ctx.signal("go")
        return await ctx.run(puppet.agent, "hi")

    store = Watched()
    async with Runtime.open(store.another_driver()) as runtime, Runtime.open(store) as other:
        await runtime.start(later, run_id="r")
        screens = [Screen(other.stream_text("r", until_ended=True)) for _ in range(20)]
        showing = asyncio.gather(*(screen.shows("Awake") for screen in screens))
        await asyncio.sleep(0.2)
        assert store.looks == len(screens)
        running = asyncio.create_task(runtime.signal("r", "go"))
        puppet.say("Awake")
        await showing
        puppet.end("Awake.")
        assert [await screen.finally_shows() for screen in screens] == [["Awake."]] * 20
        await running

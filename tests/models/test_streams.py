"""Splitting events, and replies of the wrong shape."""

from itertools import pairwise

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from models.standin import Raw, sse
from models.vendors import Chat, Messages, chunk

from salvor_core.specs import ModelError
from salvor_plugins.providers import client
from salvor_plugins.providers.sse import EventSplitter

STREAM = (
    "\ufeffdata: one\r\n\r\n: a comment\n\nevent: x\ndata:two\u2028é\x85\rdata: lines\r\r"
    "data:\n\nid: 1\r\ndata: three\r\ndata: more\n\r\ndata: cut off\n"
).encode()


@settings(derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow])
@given(st.lists(st.integers(0, len(STREAM))))
def test_events_do_not_depend_on_where_the_chunks_end(cuts):
    splitter, edges = EventSplitter(), [0, *sorted(cuts), len(STREAM)]
    events = [e for a, b in pairwise(edges) for e in splitter.feed(STREAM[a:b])]
    assert events == [b"one", "two\u2028é\x85\nlines".encode(), b"three\nmore"]


def reply(*blocks, **fields):
    message = {"content": list(blocks), "stop_reason": "end_turn"} | fields
    return [{"type": "message_start", "message": message}, {"type": "message_stop"}]


@pytest.mark.parametrize(
    "events",
    [
        ["<html>"],
        ["[" * 5000],
        [[1]],
        reply()[:1] + reply(),
        reply({"text": "no type"}),
        reply({"type": "tool_use", "id": "a", "name": 1}),
        reply({"type": "tool_result"}),
        reply(stop_reason=[1]),
        reply(usage={"input_tokens": -1}),
        reply(usage={"cache_read_input_tokens": "7"}),
        reply(usage={"cache_creation": "x"}),
        reply(usage={"server_tool_use": {"web_search_requests": 1.5}}),
    ],
)
async def test_a_reply_that_could_not_be_priced_or_resent_is_a_failed_attempt(link, events):
    model = link(Messages())
    model.server.queued.append(Raw(sse(events)))
    with pytest.raises(ModelError, match="not what this API sends") as raised:
        await model.ask()
    assert raised.value.retryable and raised.value.billed


async def test_a_native_key_that_is_not_ours_is_ignored(link):
    model = link(Chat())
    await model.ask([{"role": "assistant", "content": [{"type": "reasoning", "native": True}]}])
    assert model.server.requests[0]["messages"] == [{"role": "assistant", "content": ""}]


async def test_a_character_split_between_two_deltas_is_joined(link):
    model = link(Chat())
    halves = [f'{{"choices":[{{"delta":{{"content":"\\u{half}"}}}}]}}' for half in ("d83d", "de42")]
    model.server.queued.append(Raw(sse([*halves, chunk({}, "stop")])))
    assert (await model.ask())["content"] == [{"type": "text", "text": "🙂"}]


async def test_an_endless_reply_is_cut_off_at_the_limit(link, monkeypatch):
    monkeypatch.setattr(client, "MAX_REPLY_BYTES", 2**20)
    model = link(Chat())
    model.server.queued.append(Raw(b"data: " + b"x" * 2**21, ending="hang"))
    with pytest.raises(ModelError, match="limit of 1 MB"):
        await model.ask()

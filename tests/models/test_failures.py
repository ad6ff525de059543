"""Refusals, cut streams, and keys."""

import logging
import socket
import time
import traceback
from email.utils import formatdate

import pytest
from models.standin import Raw, failure, sse
from models.vendors import KEY, Chat, Messages, Responses, chunk

from salvor_core.specs import ConfigError, ModelError
from salvor_plugins.providers import client_for


async def error_of(model, *answers):
    model.server.queued.extend(answers)
    with pytest.raises(ModelError) as raised:
        await model.ask()
    return raised.value


async def events_of(model):
    await model.ask()
    return list(model.server.vendor.events(model.server.requests[-1]))


@pytest.mark.parametrize(
    ("answer", "retryable", "billed"),
    [
        (failure(400), False, False),
        (failure(404), False, False),
        (failure(408), True, False),
        (failure(409), True, False),
        (failure(429), True, False),
        (failure(500), True, True),
        (failure(503), True, False),
        (failure(529), True, False),
        (Raw(b"<html>\xff gateway</html>", 504), True, True),
        (Raw(b'[{"error": {"code": 429, "message": "no"}}]', 429), True, False),
        (Raw(b"{", 429, ending="drop"), True, False),
        (Raw(b"", 307, {"location": "/elsewhere"}), False, False),
        (failure(400, headers={"x-should-retry": "true"}), True, False),
        (failure(500, headers={"x-should-retry": "false"}), False, True),
        (failure(429, details={"error_code": "workspace_spend_limit_reached"}), False, False),
        (failure(429, code="insufficient_quota"), False, False),
    ],
)
async def test_a_refusal_says_whether_to_retry_and_whether_it_cost(link, answer, retryable, billed):
    model = link(Messages())
    error = await error_of(model, answer)
    assert (error.retryable, error.billed) == (retryable, billed)
    assert f"HTTP {answer.status}" in str(error)
    assert len(model.server.requests) == 1


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"retry-after": "7"}, 7),
        ({"retry-after": "7", "retry-after-ms": "1500"}, 1.5),
        ({"retry-after": "Sun, 06 Nov 1994 08:49:37 GMT"}, 0),
        ({"retry-after": "nan"}, None),
        ({"retry-after": "-1"}, None),
        ({"retry-after": "soon"}, None),
    ],
)
async def test_retry_after_is_read_in_each_spelling(link, headers, seconds):
    assert (await error_of(link(Chat()), failure(429, headers=headers))).retry_after == seconds


async def test_retry_after_may_be_a_date(link):
    headers = {"retry-after": formatdate(time.time() + 7200, usegmt=True)}
    assert 3600 < (await error_of(link(Chat()), failure(429, headers=headers))).retry_after <= 7200


@pytest.mark.parametrize("ending", ["clean", "drop"])
async def test_a_stream_cut_after_any_event_is_a_failed_attempt(link, vendor, ending):
    model = link(vendor([("weather", '{"city": "Paris"}')]))
    events = await events_of(model)
    # A server that closes its body in good order after the finish reason has said everything.
    needed = len(events) - 2 if vendor is Chat and ending == "clean" else len(events)
    for count in range(needed):
        body = sse(events[:count]) + sse(events[count : count + 1])[:-1]
        error = await error_of(model, Raw(body, ending=ending))
        assert error.retryable and error.billed


async def test_done_does_not_stand_in_for_the_end_of_a_reply(link, vendor):
    model = link(vendor())
    events = await events_of(model)
    assert "ended before" in str(await error_of(model, Raw(sse([*events[:3], "[DONE]"]))))


@pytest.mark.parametrize("ending", ["drop", "hang"])
async def test_a_whole_reply_counts_whatever_the_connection_does_next(link, ending):
    model = link(Messages())
    model.server.queued.append(Raw(sse(await events_of(model)), ending=ending))
    assert (await model.ask())["stop_reason"] == "end_turn"


@pytest.mark.parametrize(
    ("vendor", "event", "retryable"),
    [
        (Messages, {"type": "error", "error": {"type": "overloaded_error", "message": "X"}}, True),
        (Messages, {"type": "error", "error": {"type": "permission_error", "message": "X"}}, False),
        (Chat, {"error": {"code": 500, "message": "X"}}, True),
        (Chat, {"error": {"code": 400, "message": "X"}}, False),
        (Chat, {"error": "X"}, True),
        (Chat, {"choices": [{"finish_reason": "error", "error": {"message": "X"}}]}, True),
        (Responses, {"type": "error", "code": "server_error", "message": "X"}, True),
        (
            Responses,
            {
                "type": "response.failed",
                "response": {"error": {"code": "invalid_prompt", "message": "X"}},
            },
            False,
        ),
    ],
)
async def test_an_error_after_http_200_fails_the_attempt(link, vendor, event, retryable):
    model = link(vendor())
    events = await events_of(model)
    error = await error_of(model, Raw(sse([*events[:3], event, *events[3:]])))
    assert "error: X" in str(error)
    assert (error.retryable, error.billed) == (retryable, True)


async def test_silence_ends_the_attempt(link):
    model = link(Chat(), timeout_seconds=0.2)
    error = await error_of(model, Raw(sse([chunk({"content": "a"})]), ending="hang"))
    assert error.retryable


async def test_a_refused_connection_costs_nothing():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        client = client_for("ollama:m", base_url=f"http://127.0.0.1:{reserved.getsockname()[1]}")
        with pytest.raises(ModelError, match="cannot connect") as raised:
            await client.complete({"model": "m", "max_tokens": 1, "messages": []}, print)
    assert raised.value.retryable and not raised.value.billed


async def test_an_error_is_one_short_printable_line(link):
    message = str(await error_of(link(Chat()), failure(400, "\x1b[2J\n" + "long " * 5000)))
    assert len(message) < 800 and message.isprintable()


def everything_about(error):
    assert error.__context__ is None or error.__suppress_context__
    return "".join(traceback.format_exception(error)) + repr(error)


@pytest.mark.parametrize(
    "echo",
    [
        failure(401, f"bad key {KEY}"),
        failure(400, "x" * 575 + KEY),  # Where the message is cut.
        failure(400, headers={"request-id": KEY}),
        Raw(f"<p>{KEY}</p>".encode(), 502),
        Raw(sse([{"type": "error", "error": {"message": KEY}}])),
        Raw(sse([f"not JSON: {KEY}"])),
        Raw(sse([{"type": "content_block_delta", "index": KEY, "delta": {}}])),
    ],
)
async def test_a_key_that_the_server_echoes_is_in_no_error_or_log_line(link, vendor, echo, caplog):
    caplog.set_level(logging.INFO)
    model = link(vendor())
    said = everything_about(await error_of(model, echo))
    assert KEY[:10] not in said + caplog.text + repr(model.client) + repr(model.client.settings)


async def test_a_secret_header_is_kept_out_of_errors_too(link):
    model = link(Chat(), headers={"X-Gateway-Auth": "Bearer gw-made-up"})
    error = await error_of(model, failure(403, "gw-made-up has expired"))
    assert model.server.headers[0]["x-gateway-auth"] == "Bearer gw-made-up"
    assert "[redacted] has expired" in str(error)


async def test_the_key_is_read_for_each_call_and_trimmed(link, vendor, monkeypatch):
    model = link(vendor(), api_key=None, api_key_env="MY_KEY")
    monkeypatch.setenv("MY_KEY", "stale")
    assert "check the key in MY_KEY" in str(await error_of(model))
    monkeypatch.setenv("MY_KEY", f" {KEY}\r\n")
    assert (await model.ask())["stop_reason"] == "end_turn"


@pytest.mark.parametrize("key", ["sk-first\nsecond", "sk-first\u200b", "sk-first\udcff"])
async def test_a_key_that_cannot_be_a_header_is_refused_unquoted(link, key):
    model = link(Messages(), api_key=key)
    with pytest.raises(ConfigError, match="line break") as raised:
        model.client.check()
    error = await error_of(model)
    assert "sk-first" not in everything_about(raised.value) + everything_about(error)
    assert not error.billed and not model.server.requests

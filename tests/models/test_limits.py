"""Rate limits and pauses, on a clock that moves only while a call waits."""

import asyncio

import pytest
from models.standin import failure
from models.vendors import KEY, Chat, Messages

from salvor_core.specs import ModelError
from salvor_core.testing import ManualClock
from salvor_plugins.providers import client_for
from salvor_plugins.providers.limits import Load, RateLimiter


def timed(limiter):
    clock = limiter.clock = ManualClock()
    start = clock.now()
    return lambda: round((clock.now() - start) / 1e9)


def second_client(model):
    model.client = client_for(model.model, base_url=model.server.url, api_key=KEY)


async def test_a_request_limit_holds_for_every_client_of_the_server(link):
    model = link(Chat(), requests_per_minute=2)
    elapsed = timed(model.client.limiter)
    await model.ask()
    second_client(model)
    times = [(await model.ask(), elapsed())[1] for _ in range(4)]
    await model.client.close()
    assert times == [0, 60, 60, 120]


async def test_a_token_limit_counts_what_calls_really_used(link):
    model = link(Chat(), tokens_per_minute=1000)  # A call reserves some 550, and uses 127.
    elapsed = timed(model.client.limiter)
    assert [(await model.ask(), elapsed())[1] for _ in range(5)] == [0, 0, 0, 0, 60]


async def test_a_call_that_was_turned_away_uses_no_tokens(link):
    model = link(Chat(), tokens_per_minute=600)
    elapsed = timed(model.client.limiter)
    model.server.queued.append(failure(503))
    with pytest.raises(ModelError):
        await model.ask()
    await model.ask()
    assert elapsed() == 0


async def test_calls_go_in_order_and_one_larger_than_the_limit_goes_alone():
    limiter, admitted = RateLimiter(), []
    allowance = limiter.allowance(1, "m", Load(tokens=100))
    elapsed = timed(limiter)

    async def call(tokens):
        await allowance.admit(Load.of_call(tokens, 0))
        admitted.append((tokens, elapsed()))

    await asyncio.gather(*map(call, [60, 500, 1, 2]))
    assert admitted == [(60, 0), (500, 60), (1, 120), (2, 120)]


async def test_retry_after_holds_back_other_clients_of_that_server_only(link):
    model, unrelated = link(Chat()), link(Chat())
    elapsed, unrelated_elapsed = timed(model.client.limiter), timed(unrelated.client.limiter)
    model.server.queued.append(failure(429, headers={"retry-after": "30"}))
    with pytest.raises(ModelError):
        await model.ask()
    second_client(model)
    await model.ask()
    await model.client.close()
    await unrelated.ask()
    assert (elapsed(), unrelated_elapsed()) == (30, 0)


async def test_a_long_pause_fails_other_calls_at_once_without_sending_them(link):
    model = link(Chat())
    timed(model.client.limiter)
    model.server.queued.append(failure(429, headers={"retry-after": "3600"}))
    for _ in range(2):
        with pytest.raises(ModelError) as raised:
            await model.ask()
        assert raised.value.retry_after == pytest.approx(3600)
        assert raised.value.retryable and not raised.value.billed
    assert len(model.server.requests) == 1


async def test_a_pause_holds_back_neither_another_model_nor_another_key(link):
    model = link(Messages())
    elapsed = timed(model.client.limiter)
    model.server.queued.append(failure(429, headers={"retry-after": "30"}))
    with pytest.raises(ModelError):
        await model.ask()
    await model.ask(model="claude-haiku-5-5")
    await model.client.close()
    model.server.vendor.key = "another"
    model.client = client_for(model.model, base_url=model.server.url, api_key="another")
    await model.ask()
    await model.client.close()
    assert elapsed() == 0


@pytest.mark.parametrize(
    ("vendor", "limit", "times"),
    [
        (Messages, {"input_tokens_per_minute": 150}, [0, 0, 0]),  # Cache reads do not count here.
        (Chat, {"input_tokens_per_minute": 150}, [0, 60, 120]),
        (Messages, {"output_tokens_per_minute": 510}, [0, 0, 60]),
    ],
)
async def test_input_and_output_are_limited_apart(link, vendor, limit, times):
    model = link(vendor(), **limit)
    elapsed = timed(model.client.limiter)
    assert [(await model.ask(), elapsed())[1] for _ in times] == times


async def test_a_generous_reply_limit_does_not_use_up_the_minute(link):
    model = link(Chat(), tokens_per_minute=30_000)
    elapsed = timed(model.client.limiter)
    assert [(await model.ask(max_tokens=32_000), elapsed())[1] for _ in range(2)] == [0, 0]

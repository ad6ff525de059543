"""A conversation goes on however long it gets, and forgetting repeats no write."""

import itertools
import json
import re

import pytest
from strict_model import StrictModel, is_summary, last_result
from world import kinds

from salvor_core import Agent, Budgets, InvalidValue, Pricing, TextDelta, hash_value, image, tool
from salvor_core.testing import ScriptedModel, calls

LONG = Budgets(max_steps=1000)
THOUGHT = {"type": "thinking", "thinking": "hm", "signature": "s"}
PNG = b"\x89PNG\r\n\x1a\n" + b"0" * 50


@tool(effect="read")
async def page(n: int, size: int = 1500) -> str:
    return f"page {n} " + "lorem " * (size // 6) + f"secret-{n}"


def steps(*turns):
    """Answers with these turns in order, whatever the request holds."""
    left = iter(turns)
    return lambda request: turn(request) if callable(turn := next(left)) else turn


def reading(count):
    return [calls("page", n=n) for n in range(count)]


def paying(numbers):
    return [calls("pay", n=n) for n in numbers]


@pytest.mark.parametrize("knows", ["limits", "refusal", "never"])
async def test_a_long_run_finishes_with_its_task_and_its_latest_writes_in_view(
    runtime, world, knows
):
    model = StrictModel(steps(*paying(range(300)), "done"), knows=knows)
    agent = Agent("m", tools=[world.pay], budgets=LONG, client=model)
    run = await runtime.start(agent, "Pay all of them.")
    assert (run.output, world.ledger) == ("done", list(range(300)))
    assert all("Pay all of them." in json.dumps(r["messages"][0]) for r in model.taken)
    opening = json.dumps(model.taken[-1]["messages"][0])
    assert f"SUMMARY {len(model.summaries)}" in opening and "earlier one(s)" in opening
    assert 2 < opening.count("- `pay` with") < 100
    assert model.refusals == 0 if knows == "limits" else 0 < model.refusals < 10
    assert len(await runtime.messages(run.id)) == 602


async def test_old_results_go_first_and_the_cache_stays_useful(runtime):
    model = StrictModel(steps(*reading(40), "done"), window=12_000)
    run = await runtime.start(Agent("m", tools=[page], client=model), "Read.")
    assert (run.output, model.summaries) == ("done", [])
    sent = [request["messages"] for request in model.taken]
    breaks = sum(new[: len(old)] != old for old, new in itertools.pairwise(sent))
    assert 0 < breaks == (await kinds(runtime, run)).count("HistoryShortened") < 5
    assert "secret-0" not in json.dumps(sent[-1]) and "secret-39" in json.dumps(sent[-1])


async def test_each_request_is_rebuilt_as_it_was_sent_with_no_code(runtime, reopen):
    model = StrictModel(steps(*reading(30), "done"), window=2500)
    run = await runtime.start(Agent("m", tools=[page], client=model), "Read.")
    assert model.summaries
    intents = [e for e in await runtime.history(run.id) if e.kind == "ModelCallRequested"]
    async with reopen() as other:
        for intent, sent in zip(intents, model.requests, strict=True):
            assert await other.request(run.id, intent.seq) == sent
            assert hash_value(sent) == intent.payload["request_hash"]


async def test_the_model_fetches_what_a_note_names_and_searches_the_rest(runtime):
    def follow_note(request):
        notes = re.findall(r"message (\d+), part (\d+)", json.dumps(request["messages"]))
        return calls("salvor_fetch", message=int(notes[-1][0]), part=int(notes[-1][1]))

    turns = [
        follow_note,
        calls("salvor_fetch", search="SECRET-0"),
        calls("salvor_fetch", message=999),
    ]
    model = StrictModel(steps(*reading(30), *turns, "done"))
    await runtime.start(Agent("m", tools=[page], client=model), "Read.")
    fetched, found, missing = map(last_result, model.taken[-3:])
    assert re.fullmatch(r"page (\d+) (lorem ){250}secret-\1", fetched)
    assert found.startswith("message 2, part 0") and "secret-0" in found
    assert "from 0 to" in missing


async def test_fetching_reaches_only_this_conversation(runtime):
    await runtime.start(Agent("m", client=ScriptedModel(["ok"])), "my card is 4111")
    model = StrictModel(steps(*reading(20), calls("salvor_fetch", search="4111"), "done"))
    await runtime.start(Agent("m", tools=[page], client=model), "Read.")
    assert last_result(model.taken[-1]).startswith("Nothing in this conversation")


async def test_one_turn_that_is_larger_than_the_window_is_cut_and_can_be_paged(runtime):
    many = [call for n in range(3) for call in calls("page", n=n, size=60_000)]
    more = calls("salvor_fetch", message=2, part=1, offset=59_900)
    model = StrictModel(steps(many, more, "done"))
    run = await runtime.start(Agent("m", tools=[page], client=model), "Read.")
    assert (run.output, model.refusals) == ("done", 0)
    assert last_result(model.taken[1]).startswith("page 2 lorem")
    assert last_result(model.taken[2]).endswith("secret-1")


async def test_a_call_that_is_larger_than_the_window_is_summarised(runtime):
    @tool
    async def save(text: str):
        return "saved"

    model = StrictModel(steps(calls("save", text="x " * 20_000), "done"))
    run = await runtime.start(Agent("m", tools=[save], client=model), "Write it.")
    assert run.output == "done" and "`save`" in json.dumps(model.taken[-1]["messages"])


async def test_old_attachments_are_left_out_and_can_be_fetched(runtime):
    @tool(effect="read")
    async def shot(n: int) -> dict:
        return image(PNG + bytes([n]), "image/png")

    turns = [calls("shot", n=n) for n in range(12)]
    model = StrictModel(steps(*turns, calls("salvor_fetch", message=2, part=0), "done"), 12_000)
    assert (await runtime.start(Agent("m", tools=[shot], client=model), "Look.")).output == "done"
    first = json.dumps(image(PNG + b"\0", "image/png")["source"]["data"])
    assert [first in json.dumps(request) for request in model.taken[-2:]] == [False, True]


@pytest.mark.parametrize("again", [{"n": 7}, {"n": 7.0}, {"n": "7"}, {"n": 7, "note": "none"}])
async def test_a_forgotten_write_first_gets_its_earlier_result(runtime, again):
    ledger = []

    @tool
    async def refund(n: int, note: str = "none"):
        ledger.append(n)
        return f"receipt {len(ledger)}"

    repeat = calls("refund", again)
    turns = [calls("refund", n=7), *reading(60), repeat + repeat]
    seen = []
    model = StrictModel(
        steps(*turns, lambda _: seen.extend(ledger) or calls("refund", n=7), "done")
    )
    await runtime.start(Agent("m", tools=[refund, page], client=model), "Refund 7.")
    told = last_result(model.taken[-2])
    assert told.startswith("This call was not run") and told.endswith("receipt 1")
    assert (seen, ledger) == ([7], [7, 7])  # Once it has been told, it means it.


async def test_a_write_that_failed_or_was_refused_is_not_taken_for_made(runtime):
    ledger = []

    @tool(approval=True, editable=["n"])
    async def refund(n: int):
        ledger.append(n)

    turns = [calls("refund", n=1), calls("refund", n=2), *reading(60)]
    model = StrictModel(steps(*turns, calls("refund", n=5), calls("refund", n=1), "done"))
    run = await runtime.start(Agent("m", tools=[refund, page], client=model), "Refund.")
    for answer in ({"approved": False}, {"approved": True, "input": {"n": 5}}):
        run = await runtime.resume(run.id, answer, wait=run.waits[0].id)
    assert last_result(model.taken[-1]).startswith("This call was not run")  # As it was edited.
    assert (ledger, run.waits[0].value["input"]) == ([5], {"n": 1})


async def test_a_chat_is_shortened_across_its_runs_and_processes(reopen, world):
    def answer(request):
        text = last_result(request)
        return calls("pay", n=1) if text.endswith("pay") else [THOUGHT, "noted " * 60]

    model = StrictModel(answer)
    agent = Agent("m", name="chat", tools=[world.pay], client=model)
    for batch in (["I am Ada. pay", *["chatter " * 50] * 30], ["x " * 30_000], ["now pay"]):
        async with reopen() as runtime:
            for text in batch:
                run = await runtime.send(agent, "c", text, if_busy="interrupt")
            messages = await runtime.conversation("c")
        if len(batch[0]) > 1000:
            assert "cannot be shortened" in run.error  # The task itself is never cut.
    assert (run.state, world.ledger, len(messages)) == ("completed", [1], 68)
    assert "I am Ada" in json.dumps(model.taken[-1]["messages"][0])


async def test_signed_reasoning_is_dropped_with_what_it_was_signed_against(runtime):
    unsigned = {"type": "reasoning", "text": "so", "unsigned": True}
    model = StrictModel(steps(*([THOUGHT, unsigned, turn] for turn in reading(12)), "done"))
    await runtime.start(Agent("m", tools=[page], client=model), "Read.")
    first = next(r for r in model.taken if "Shortened from" in json.dumps(r))
    reply = first["messages"][-2]["content"]
    assert THOUGHT not in reply and unsigned in reply


async def test_it_works_under_a_cost_limit_and_a_summary_is_not_streamed(runtime, world):
    model = StrictModel(steps(*paying(range(150)), "done"))
    budgets = Budgets(max_cost_usd=0.4)
    agent = Agent("m", tools=[world.pay], budgets=budgets, pricing=Pricing(3, 15), client=model)
    run = await runtime.start(agent, "Pay.")
    assert (run.state, bool(model.summaries)) == ("budget_exceeded", True)
    assert 0.35 < run.cost_usd <= 0.4
    run = await runtime.resume(run.id, {"extend": {"cost_usd": 5}})
    assert (run.output, world.ledger) == ("done", list(range(150)))
    assert run.steps == len(model.taken) + len(model.summaries)
    said = [i.text async for i in runtime.stream_text(run.id) if isinstance(i, TextDelta)]
    assert said == ["done"]


async def test_a_reply_that_runs_out_of_window_is_asked_again_with_less(runtime):
    full = {"content": "hal", "stop_reason": "model_context_window_exceeded"}
    model = StrictModel(steps(*reading(6), full, "done"), window=10**6)
    run = await runtime.start(Agent("m", tools=[page], client=model), "Read.")
    assert run.output == "done"
    assert len(json.dumps(model.taken[-1])) < len(json.dumps(model.taken[-2])) * 0.7


async def test_with_no_shortening_the_run_parks_until_it_has_a_larger_model(runtime):
    model = StrictModel(steps(*reading(20), "done"))
    run = await runtime.start(Agent("s", name="a", tools=[page], history=None, client=model), "Go")
    assert "HistoryShortened" not in await kinds(runtime, run) and "larger model" in run.error
    model.window = 10**6
    await runtime.lend(run.id, Agent("l", name="a", tools=[page], history=None, client=model))
    assert (await runtime.resume(run.id)).output == "done"


async def test_a_number_of_tokens_keeps_requests_below_the_window(runtime):
    model = StrictModel(steps(*reading(40), "done"), window=10**6)
    await runtime.start(Agent("m", tools=[page], history=3000, client=model), "Read.")
    assert max(len(json.dumps(request)) for request in model.taken) < 3000 * 4.2


@pytest.mark.parametrize(
    "keep", [lambda m: m[-3:], lambda m: m[:1] + m[-4:], lambda m: [], lambda m: m]
)
async def test_an_agents_own_function_is_recorded_and_the_guarantees_stay(
    runtime, reopen, world, keep
):
    model = StrictModel(steps(calls("pay", n=1), *reading(40), calls("pay", n=1), "done"))
    agent = Agent("m", tools=[page, world.pay], history=keep, client=model)
    run = await runtime.start(agent, "The task.")
    assert (run.output, world.ledger) == ("done", [1])
    opening = json.dumps(model.taken[-1]["messages"][0])
    assert (opening.count("The task."), opening.count("- `pay` with")) == (1, 1)
    last = [e for e in await runtime.history(run.id) if e.kind == "ModelCallRequested"][-1]
    async with reopen() as other:
        assert await other.request(run.id, last.seq) == model.taken[-1]


async def test_a_long_history_from_elsewhere_is_summarised_in_portions(runtime, world):
    said = [
        {"role": "user", "content": "first"},
        {"role": "assistant", "content": calls("pay", n=1)},
    ]
    said[1]["content"][0]["id"] = "t"
    said += [{"role": "tool", "tool_call_id": "t", "content": "paid"}]
    said += [{"role": role, "content": "word " * 100} for role in ["assistant", "user"] * 100]
    model = StrictModel(steps(calls("pay", n=1), "done"))
    agent = Agent("m", tools=[world.pay], client=model)
    run = await runtime.start(agent, "Go on.", messages=said)
    assert (run.output, world.ledger, model.refusals) == ("done", [], 0)
    assert len(model.summaries) > 5


@pytest.mark.parametrize("history", [True, 10, "none", [{"role": "user", "content": "hi"}]])
def test_other_values_of_history_are_refused(history):
    with pytest.raises(InvalidValue, match="history is"):
        Agent("m", history=history)


@pytest.mark.parametrize("history", ["auto", 3000])
@pytest.mark.parametrize("knows", ["limits", "refusal"])
async def test_a_task_that_takes_most_of_the_window_leaves_room_to_work(runtime, history, knows):
    model = StrictModel(steps(*reading(30), "done"), window=32_000, knows=knows)
    agent = Agent("m", tools=[page], history=history, client=model)
    assert (await runtime.start(agent, "word " * 17_000)).output == "done"


async def test_a_model_can_insist_on_a_write_whose_result_never_fits(runtime):
    ledger = []

    @tool
    async def export():
        ledger.append(1)
        return "x " * 20_000

    model = StrictModel(steps(*[calls("export")] * 3, "done"))
    await runtime.start(Agent("m", tools=[export], client=model), "Export.")
    assert ledger == [1, 1]


async def test_a_refusal_to_summarise_keeps_the_last_summary(runtime, world):
    model = StrictModel(steps(*paying(range(200)), "done"))
    summarise = model._turns

    def refuse_later(request):
        if is_summary(request) and model.summaries:
            return {"content": "I cannot.", "stop_reason": "refusal"}
        return summarise(request)

    model._turns = refuse_later
    await runtime.start(Agent("m", tools=[world.pay], budgets=LONG, client=model), "Pay.")
    assert "SUMMARY 1" in json.dumps(model.taken[-1]) and "I cannot" not in json.dumps(model.taken)


async def test_a_window_that_a_refusal_stated_is_known_to_later_messages(runtime):
    model = StrictModel(lambda _: "noted", knows="refusal")
    agent = Agent("m", client=model)
    for _ in range(5):
        await runtime.send(agent, "c", "hello")
    assert model.refusals == 1

import asyncio
import gc
import json
import subprocess
import sys

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import ParentBased, TraceIdRatioBased
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes as gen_ai
from opentelemetry.semconv.attributes.error_attributes import ERROR_TYPE
from opentelemetry.trace import NoOpTracerProvider, SpanKind, StatusCode
from sweep_cases import YES, Bank, agent, clerk, every_node
from world import Crash, until

from salvor_core import Agent, CallFailed, ModelError, Pricing, Runtime, ToolError, flow, tool
from salvor_core.specs import Tenure
from salvor_core.testing import ManualClock, ScriptedModel, calls


class Traced(SpanProcessor):
    """Runtimes that share a store and a collector, and nothing else."""

    def __init__(self, folder):
        self.folder, self.bank, self.clock = folder, Bank(folder), ManualClock()
        self.exporter, self.started = InMemorySpanExporter(), 0

    def on_start(self, span, parent_context=None):
        self.started += 1

    def open(self, store="runs.db", sampler=None, known=(), **settings):
        provider = TracerProvider(sampler, shutdown_on_exit=False)
        provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        provider.add_span_processor(self)
        config = {"otel": {"tracer_provider": provider, **settings}}
        runtime = Runtime.open(self.folder / store, config=config, clock=self.clock)
        runtime.catalog.add(*known)
        return runtime

    @property
    def spans(self):
        return self.exporter.get_finished_spans()

    def named(self, name):
        return [span for span in self.spans if span.name == name]

    def paths(self):
        """Each span under its ancestors. Raises if one of those is missing."""
        by_id = {span.context.span_id: span for span in self.spans}
        assert len(by_id) == len(self.spans) == self.started

        def path(span):
            name = span.name.partition(" sha256")[0]
            return f"{path(by_id[span.parent.span_id])} > {name}" if span.parent else name

        return sorted(map(path, self.spans))


@pytest.fixture
def traced(tmp_path):
    return Traced(tmp_path)


async def test_a_graph_is_one_trace_across_lanes_parking_and_runtimes(traced):
    case = every_node(traced.bank)
    known = traced.bank.look, traced.bank.pay, clerk(traced.bank)
    async with traced.open() as runtime:
        run = await runtime.start(case["program"], case["input"])
    assert traced.started == len(traced.spans) > 0
    traced.clock.advance(100)
    async with traced.open(known=known) as runtime:
        await runtime.resume(run.id, YES)
    traced.clock.advance(60)
    async with traced.open(known=known) as runtime:
        assert (await runtime.recover(run.id)).state == "completed"
    assert len({span.context.trace_id for span in traced.spans}) == 1
    paths = [path.removeprefix("invoke_workflow > node ") for path in traced.paths()]
    assert [path for path in paths if ">" in path] == [
        *["ask > chat scripted"] * 2,
        "ask > execute_tool wire",
        *["count > execute_tool look"] * 2,
        "find > execute_tool look",
        "nap > wait timer",
        *["parts > node part"] * 3,
        *["parts > node part > execute_tool wire"] * 3,
        "pay > execute_tool pay",
        "review > wait gate",
        "start > execute_tool look",
    ]
    seconds = {s.name: (s.end_time - s.start_time) / 1e9 for s in traced.spans}
    assert (seconds["node review"], seconds["node nap"], max(seconds.values())) == (100, 60, 160)
    assert traced.spans[-1].end_time == traced.clock.now()
    assert all(span.status.status_code is StatusCode.UNSET for span in traced.spans)


async def test_an_agent_follows_the_conventions_and_keeps_content_out(traced):
    async with traced.open() as runtime:
        run = await runtime.start(agent(traced.bank)["program"], "settle up", labels={"a": "b"})
        await runtime.resume(run.id, YES)
    assert "invoke_agent manager > invoke_agent clerk > execute_tool wire" in traced.paths()
    chat, root = traced.named("chat scripted")[0], traced.spans[-1]
    assert chat.kind is SpanKind.CLIENT and root.attributes["salvor.label.a"] == "b"
    assert chat.attributes[gen_ai.GEN_AI_USAGE_INPUT_TOKENS] == 10
    assert chat.attributes[gen_ai.GEN_AI_RESPONSE_FINISH_REASONS] == ("tool_use",)
    assert root.attributes[gen_ai.GEN_AI_AGENT_NAME] == "manager"
    (failed,) = [s for s in traced.spans if s.status.status_code is StatusCode.ERROR]
    assert (failed.name, failed.attributes[ERROR_TYPE]) == ("execute_tool look", "handler")
    exported = "".join(span.to_json() for span in traced.spans)
    assert not [word for word in ("settle up", '"rent', "mug", "no such") if word in exported]


async def test_content_is_exported_when_asked_for_under_known_names(traced):
    reply = {"content": "hi", "usage": {"cache_read_input_tokens": 90}}
    writer = Agent("openai:gpt-5", "Be brief.", client=ScriptedModel([reply]), record_prompts=True)

    @flow
    async def both(ctx):
        await ctx.tool_call(traced.bank.pay, {"what": "rent"})
        assert (await ctx.tool_call(traced.bank.look, {"n": -1})).failure
        return await ctx.run(writer, "hello")

    async with traced.open(content=True) as runtime:
        await runtime.start(both)
    pay, look, chat, _, root = (span.attributes for span in traced.spans)
    assert pay[gen_ai.GEN_AI_TOOL_CALL_ARGUMENTS] == '{"what":"rent"}'
    assert (pay[gen_ai.GEN_AI_TOOL_CALL_RESULT], root["salvor.output"]) == ("paid rent", "hi")
    assert "no such thing" in traced.spans[1].status.description and ERROR_TYPE in look
    assert (chat[gen_ai.GEN_AI_PROVIDER_NAME], chat[gen_ai.GEN_AI_REQUEST_MODEL]) == (
        "openai",
        "gpt-5",
    )
    assert chat[gen_ai.GEN_AI_USAGE_INPUT_TOKENS] == 100
    for name, text in [("INPUT", "hello"), ("OUTPUT", "hi")]:
        (message,) = json.loads(chat[getattr(gen_ai, f"GEN_AI_{name}_MESSAGES")])
        assert message["parts"] == [{"type": "text", "content": text}]
    used = {name for span in traced.spans for name in span.attributes if name.startswith("gen_ai")}
    assert used <= {value for name, value in vars(gen_ai).items() if name.startswith("GEN_AI")}
    operations = {span.attributes[gen_ai.GEN_AI_OPERATION_NAME] for span in traced.spans}
    assert operations < {operation.value for operation in gen_ai.GenAiOperationNameValues}


@pytest.mark.parametrize("details", ["reasoning_tokens", "thinking_tokens"])
@pytest.mark.parametrize(("stop", "finish"), [("end_turn", "stop"), ("refusal", "content_filter")])
async def test_a_model_call_uses_the_conventions_words(traced, details, stop, finish):
    reply = {"content": "hi", "stop_reason": stop, "usage": {"output_tokens_details": {details: 4}}}
    options = {"client": ScriptedModel([reply]), "max_response_tokens": 77, "record_prompts": True}
    async with traced.open(content=True) as runtime:
        await runtime.start(Agent("openai-chat:gpt-5", **options), "hello")
    chat, root = (span.attributes for span in traced.spans)
    assert chat[gen_ai.GEN_AI_PROVIDER_NAME] == root[gen_ai.GEN_AI_PROVIDER_NAME] == "openai"
    assert chat[gen_ai.GEN_AI_REQUEST_MAX_TOKENS] == 77
    assert chat[gen_ai.GEN_AI_USAGE_REASONING_OUTPUT_TOKENS] == 4
    assert json.loads(chat[gen_ai.GEN_AI_OUTPUT_MESSAGES])[0]["finish_reason"] == finish


async def test_a_tools_span_has_the_models_id_through_retries_edits_and_parking(traced):
    failures = [ToolError("busy")]

    @tool(effect="read")
    def look(n: int):
        if n == 2 and failures:
            raise failures.pop()

    @tool(approval=True, editable=["n"])
    def pay(n: int): ...

    asked = {"a": ("look", 1), "b": ("look", 2), "c": ("look", 1), "d": ("pay", 3)}
    uses = [
        {"type": "tool_use", "id": id, "name": name, "input": {"n": n}}
        for id, (name, n) in asked.items()
    ]
    model = ScriptedModel([{"content": uses}, "Done."])
    payer = Agent("scripted", name="payer", tools=[look, pay], client=model)
    traced.clock = None  # The retry has to wait.
    async with traced.open(content=True) as runtime:
        run = await runtime.start(payer, "go")
    async with traced.open(content=True, known=[payer]) as runtime:
        await runtime.resume(run.id, {"approved": True, "input": {"n": 4}})
    tools = [span.attributes for span in traced.spans if span.name.startswith("execute_tool")]
    found = [(t[gen_ai.GEN_AI_TOOL_CALL_ID], t[gen_ai.GEN_AI_TOOL_CALL_ARGUMENTS]) for t in tools]
    assert {id: json.loads(input)["n"] for id, input in found} == {"a": 1, "b": 2, "c": 1, "d": 4}
    assert not failures


async def test_the_runs_of_a_conversation_share_its_id(traced):
    talker = Agent("scripted", client=ScriptedModel(lambda _: "hi"))
    runs = []
    for _ in range(3):
        async with traced.open() as runtime:
            runs.append(await runtime.start(talker, "hello", after=runs[-1].id if runs else None))
    async with traced.open() as runtime:
        await runtime.start(talker, "hello", labels={"conversation": "chat-42"})
    ids = [span.attributes[gen_ai.GEN_AI_CONVERSATION_ID] for span in traced.spans]
    assert ids == [runs[0].id] * 6 + ["chat-42"] * 2


async def test_long_content_is_cut_inside_its_json(traced):
    @tool(effect="read")
    def echo(text: str):
        return {"rows": list(range(10_000))}

    model = ScriptedModel([calls("echo", text='"' * 40_000), "Done."])
    async with traced.open(content=True) as runtime:
        await runtime.start(Agent("m", tools=[echo], client=model, record_prompts=True), "go")
    _, echoed, chat, _ = (span.attributes for span in traced.spans)
    texts = echoed[gen_ai.GEN_AI_TOOL_CALL_ARGUMENTS], echoed[gen_ai.GEN_AI_TOOL_CALL_RESULT]
    texts += (chat[gen_ai.GEN_AI_INPUT_MESSAGES],)
    assert all(8_000 < len(text) <= 32_768 for text in texts)
    arguments, result, messages = map(json.loads, texts)
    assert arguments["text"].endswith('"…') and result["rows"][:2] == [0, 1]
    assert [message["parts"][0]["type"] for message in messages] == [
        "text",
        "tool_call",
        "tool_call_response",
    ]


class WrappedTracer:
    def __init__(self, tracer):
        self.tracer = tracer

    def start_span(self, name, *rest):
        return self.tracer.start_span(f"wrapped {name}", *rest)


class WrappedProvider:
    """Laid out as Logfire's is."""

    def __init__(self, provider):
        self.provider = provider

    def get_tracer(self, name):
        return WrappedTracer(self.provider.get_tracer(name))


async def test_a_provider_may_wrap_the_sdks(traced):
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(traced.exporter))
    async with traced.open(tracer_provider=WrappedProvider(provider)) as runtime:
        await runtime.start(Agent("m", name="a", client=ScriptedModel(["hi"])), "go")
    chat, root = traced.spans
    assert (root.name, chat.parent.span_id) == ("wrapped invoke_agent a", root.context.span_id)


@pytest.mark.parametrize("provider", [NoOpTracerProvider(), WrappedProvider(None)])
async def test_a_provider_that_cannot_be_used_is_named(provider, monkeypatch, caplog):
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)
    async with Runtime.open("memory://") as runtime:
        await runtime.start(Agent("m", client=ScriptedModel(["hi"])), "go")
    assert ("Runs are not traced" in caplog.text) == isinstance(provider, WrappedProvider)


async def test_replays_imports_and_a_forks_copied_events_emit_nothing(traced):
    @flow
    async def two(ctx):
        await ctx.tool_call(traced.bank.pay, {"what": "a"})
        await ctx.tool_call(traced.bank.look, {"n": 1})

    async with traced.open() as runtime:
        run = await runtime.start(two)
        origin = traced.spans[-1].context
        await runtime.recover(run.id)
        await runtime.export_runs(traced.folder / "export")
    async with traced.open("other.db", known=[two]) as runtime:
        await runtime.import_runs(traced.folder / "export")
        traced.clock.advance(1000)
        fork = await runtime.fork(run.id, 3, detach=True)
        assert len(traced.spans) == 3
        await runtime.recover(fork.id)
    look, root = traced.spans[3:]
    assert look.name == "execute_tool look" and look.parent.span_id == root.context.span_id
    assert root.start_time == traced.clock.now() and root.context.trace_id != origin.trace_id
    assert root.links[0].context.span_id == origin.span_id


async def test_a_call_that_was_cut_off_costs_its_worst_case_in_the_origins_trace_only(traced):
    asked, answer = asyncio.Event(), asyncio.Event()

    async def slowly(_):
        asked.set()
        return await answer.wait() and "Done."

    model = ScriptedModel(slowly, usage={"output_tokens": 1})
    agent = Agent("m", client=model, pricing=Pricing(0, 1_000_000), max_response_tokens=10)

    @flow
    async def both(ctx):
        async def pay(lane):
            await asked.wait()
            await lane.call(traced.bank.pay, "a")

        await ctx.gather(lambda lane: lane.run(agent, "Go."), pay)

    async with traced.open() as runtime:
        driving = asyncio.create_task(runtime.start(both, run_id="r"))
        await until(lambda: traced.named("execute_tool pay"))
        [paid] = traced.named("execute_tool pay")
        await runtime.abandon("r")
        await driving
        answer.set()
        await runtime.fork("r", paid.attributes["salvor.seq"], acknowledge_writes="all")
    assert [span.attributes["salvor.cost_usd"] for span in traced.named("chat m")] == [10, 1]


async def test_a_lost_driver_leaves_nothing_open_and_nothing_in_memory(traced):
    @tool
    async def dies():
        raise Crash

    @flow
    async def doomed(ctx, crash):
        await ctx.map(lambda c, _: c.tool_call(dies) if crash else c.ask("Well?"), [1])

    def tenures():
        gc.collect()
        return sum(isinstance(thing, Tenure) for thing in gc.get_objects())

    before = tenures()
    async with traced.open() as runtime:
        for _ in range(20):
            await runtime.start(doomed, False)
        with pytest.raises(Crash):
            await runtime.start(doomed, True, run_id="crashed")
        await asyncio.sleep(0)
        assert traced.started == 0 and tenures() <= before + 2
    async with traced.open(known=[doomed]) as runtime:
        await runtime.recover("crashed")
        await runtime.abandon("crashed")
        await runtime.resolve("crashed", "it went through")
    errors = {span.name: span.attributes.get(ERROR_TYPE) for span in traced.spans}
    assert errors == {
        "execute_tool dies": "in_doubt",
        "invoke_workflow doomed": "abandoned",
        "settle dies": None,
    }
    assert traced.paths()[-1] == "invoke_workflow doomed > settle dies"


async def test_a_call_after_a_failed_agent_is_not_that_agents(traced):
    broken = Agent("scripted", name="broken", client=ScriptedModel([ModelError("no")]))

    @flow
    async def careful(ctx):
        try:
            await ctx.run(broken, "hi")
        except CallFailed:
            await ctx.tool_call(traced.bank.look, {"n": 1})

    async with traced.open() as runtime:
        await runtime.start(careful)
    assert [path.removeprefix("invoke_workflow careful") for path in traced.paths()] == [
        "",
        " > execute_tool look",
        " > invoke_agent broken",
        " > invoke_agent broken > chat scripted",
    ]
    assert [span.status.is_ok for span in traced.spans] == [False, False, True, True]


async def test_a_run_is_sampled_whole_or_not_at_all(traced):
    async with traced.open(sampler=ParentBased(TraceIdRatioBased(0.5))) as runtime:
        for number in range(20):
            await runtime.start(clerk(traced.bank), "go", run_id=f"run {number}")
    sampled = len(traced.named("invoke_agent clerk"))
    assert 0 < sampled < 20 and len(traced.paths()) == 4 * sampled


async def test_tracing_can_be_switched_off_and_a_bad_setting_is_shown(traced):
    async with traced.open(enabled=False) as runtime:
        await runtime.start(clerk(traced.bank), "go")
    assert not traced.spans
    async with traced.open(contnet=True) as runtime:
        assert "did you mean `content`" in runtime.catalog.plugins.failure_note()


def test_nothing_is_imported_until_the_application_sets_up_the_sdk():
    script = """
import sys
from salvor_core import Agent
from salvor_core.testing import ScriptedModel

agent = Agent("scripted", name="hello", client=ScriptedModel(["hi"]))
agent.run_sync("hi", store="memory://")
assert not [name for name in sys.modules if "opentelemetry" in name or "otel." in name]

from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider, export

agent.run_sync("hi", store="memory://")
provider = TracerProvider()
provider.add_span_processor(export.SimpleSpanProcessor(export.ConsoleSpanExporter()))
trace.set_tracer_provider(provider)
agent.run_sync("hi", store="memory://")
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.count('"invoke_agent hello"') == 1 and not done.stderr


async def test_spans_name_the_agent_that_spoke_and_the_model_that_answered(traced):
    def answer(request):
        if request["model"] == "down":
            raise ModelError("overloaded", retryable=True, billed=False)
        tools = [offer["name"] for offer in request.get("tools", ())]
        return calls(tools[0], input="x") if tools and len(request["messages"]) == 1 else "Done."

    model = ScriptedModel(answer)
    billing = Agent("down", name="billing", fallback="spare", client=model)
    desk = Agent("m", name="desk", handoffs=[billing], client=model, instructions=lambda _: "Hi.")
    async with traced.open() as runtime:
        run = await runtime.start(
            Agent("m", name="boss", tools=[desk.as_tool()], client=model), "?"
        )
    assert run.output == "Done."
    paths = {path.replace("invoke_agent ", "") for path in traced.paths() if "chat" in path}
    assert paths == {
        "boss > chat m",
        "boss > desk > chat m",
        "boss > desk > billing > chat down",
        "boss > desk > billing > chat spare",
    }
    [span] = traced.named("invoke_agent billing")
    assert (span.attributes["gen_ai.request.model"], span.status.is_ok) == ("spare", True)
    assert "invoke_agent boss > invoke_agent desk > instructions" in traced.paths()


async def test_a_summary_is_marked_and_a_stopped_reply_keeps_its_text(traced):
    class Talker(ScriptedModel):
        async def complete(self, request, on_text):
            if request["messages"][-1]["content"] == "Slowly.":
                on_text("So far")
                self.began = True
                await asyncio.Event().wait()
            return await super().complete(request, on_text)

    model = Talker(lambda request: "word " * (200 if request.get("system") == "Talk." else 1))
    talker = Agent("m", "Talk.", name="desk", history=1000, client=model)
    async with traced.open(content=True) as runtime:
        for _ in range(6):
            await runtime.send(talker, "c", "More.")
        slow = asyncio.create_task(runtime.send(talker, "d", "Slowly."))
        await until(lambda: hasattr(model, "began"))
        await runtime.abandon((await runtime.list())[-1].id)
        await slow
    said = [
        (span.attributes.get("salvor.purpose"), span.attributes["gen_ai.output.messages"])
        for span in traced.named("chat m")
    ]
    texts = {(purpose, json.loads(out)[0]["parts"][0]["content"]) for purpose, out in said}
    assert texts == {(None, "word " * 200), ("summary", "word "), (None, "So far")}

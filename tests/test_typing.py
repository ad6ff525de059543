"""What a user's type checker sees. One run of mypy serves every test."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

PROGRAM = """
from typing import Any, assert_type

from pydantic import BaseModel

from salvor_core import (
    Agent, AttemptRestarted, Graph, Result, Run, RunCtx, Runtime, TextDelta, ToolCall,
    flow, resume_sync, run_sync, tool,
)

class Verdict(BaseModel):
    score: int

class Pool:
    size: int

typed = Agent("m", output_type=Verdict)
listing = Agent("m", output_type=list[Verdict])
maybe = Agent("m", output_type=Verdict | None)
plain = Agent("m")

@tool(effect="read")
def count(sku: str, call: ToolCall[Pool]) -> int:
    assert_type(call.deps, Pool)
    return call.deps.size

@tool
async def pay(invoice: str, cents: int) -> Verdict:
    return Verdict(score=cents)

@flow
async def judge(ctx: RunCtx, text: str) -> Verdict:
    return await ctx.run(typed, text)

@flow(name="other")
async def operations(ctx: RunCtx, graph: Graph) -> int:
    assert_type(await ctx.call(pay, "I-7", cents=500), Verdict)
    assert_type(await ctx.call(count, "tea"), int)
    assert_type(await ctx.call("installed", cents=500), Any)
    assert_type(await ctx.read("length", len, "text"), int)
    assert_type(await ctx.run(typed, "x"), Verdict)
    assert_type(await ctx.run(judge, "x"), Verdict)
    assert_type(await ctx.run(plain, "x"), Any)
    assert_type(await ctx.run(graph, "x"), Any)
    assert_type(await ctx.join(await ctx.start(judge, "x")), Verdict)
    assert_type(await ctx.join(await ctx.start(typed, "x")), Verdict)
    assert_type(await ctx.join((await ctx.start(graph)).id), Any)
    assert_type(await judge(ctx, "x"), Verdict)
    assert_type(await ctx.ask("?", Verdict), Verdict)
    assert_type(await ctx.ask("?", bool), bool)
    assert_type(await ctx.ask("?", list[int]), list[int])
    assert_type(await ctx.ask("?", {"type": "boolean"}), Any)
    assert_type(await ctx.map(judge, ["x"]), list[Verdict])
    assert_type(await ctx.map(lambda c, n: c.run(typed, n), [1]), list[Verdict])
    collected = await ctx.map(lambda c, n: c.run(typed, n), [1], on_error="collect")
    assert_type(collected, list[Result[Verdict]])
    assert_type(collected[0].output, Verdict)
    return 1

async def main(runtime: Runtime, graph: Graph) -> None:
    assert_type((await runtime.start(typed, "x")).output, Verdict)
    assert_type(await runtime.start(listing, "x"), Run[list[Verdict]])
    assert_type(await runtime.start(maybe, "x"), Run[Verdict | None])
    assert_type(await runtime.start(plain, "x"), Run[Any])
    assert_type(await runtime.start(judge, "x"), Run[Verdict])
    assert_type(await runtime.start(operations), Run[int])
    assert_type(await runtime.start(graph), Run[Any])
    async for item in runtime.stream_text("id"):
        assert_type(item, TextDelta | AttemptRestarted)

Runtime.open(tools=[count], agents=[typed, plain], flows=[judge, operations])
Agent("m", tools=[count, typed.as_tool("judge")])
assert_type(typed.run_sync("x").output, Verdict)
assert_type(typed.resume_sync("id", True, wait=3).output, Verdict)
assert_type(run_sync(judge, "x"), Run[Verdict])
assert_type(resume_sync(judge, "id"), Run[Verdict])
assert_type(count("tea", ToolCall(deps=Pool())), int)
assert_type(ToolCall().deps, Any)
"""

MISTAKES = """
from program import Pool, count, pay, typed
from salvor_core import RunCtx, ToolCall
typed.run_sync("x").output.scor
count(5, ToolCall(deps=Pool()))
count("tea", ToolCall(deps="a pool"))
async def mistakes(ctx: RunCtx) -> None:
    await ctx.call(pay, "I-7", cents="500")
    await ctx.call(pay, "I-7", cent=500)
"""


@pytest.fixture(scope="module")
def errors(tmp_path_factory):
    folder = tmp_path_factory.mktemp("typing")
    (folder / "program.py").write_text(PROGRAM)
    (folder / "mistakes.py").write_text(MISTAKES)
    options = ["--strict", "--follow-imports=silent", "--cache-dir=.mypy_cache/users"]
    command = [sys.executable, "-m", "mypy", *options, folder, "docs/examples"]
    checked = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert checked.returncode == 1, checked.stdout + checked.stderr
    return [line for line in checked.stdout.splitlines() if ": error: " in line]


def test_outputs_answers_and_dependencies_keep_their_types(errors):
    assert [line for line in errors if "program.py:" in line] == []


def test_the_examples_pass_strict_checking(errors):
    assert [line for line in errors if "examples" in line] == []


def test_mistakes_are_caught(errors):
    lines = {int(line.split(":")[1]) for line in errors if "mistakes.py:" in line}
    assert lines == {4, 5, 6, 8, 9}

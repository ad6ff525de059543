"""Concurrency changes when things happen, and never what a graph does."""

import asyncio
import random
from zlib import crc32

import pytest
from documents import branch, call, document, each, gate

from salvor_core import ToolError, tool
from salvor_core.values import encode

YES = {"approved": True}
ANSWERS = [YES, YES, YES, {"approved": False}, {"do": "reject"}, {"go": False}, {"reason": "hm"}]


def digest(value):
    return crc32(encode(value))


def generate(rng, concurrency, depth=0):
    nodes, exits, edges = [], [], []
    for index in range(rng.randint(2, 6)):
        id, kind = f"n{depth}{index}", rng.choice(["tool", "tool", "gate", "branch", "map"])
        edges += [way.format(id) for way in rng.sample(exits, min(len(exits), rng.randint(0, 2)))]
        if kind == "gate":
            nodes.append(gate(id))
            labels = ["", "rejected"]
        elif kind == "branch":
            nodes.append(branch(id, {"a": "approved == false || n != null && n > 4", "b": "true"}))
            labels = ["a", "b"]
        elif kind == "map" and depth < 2:
            body = generate(rng, concurrency, depth + 1)
            on_error = rng.choice(["park", "collect"])
            nodes.append(each(id, body, "input.items", concurrency, on_error=on_error))
            labels = ["", "rejected"]
        else:  # One that may fail has somewhere to go, so that every run ends.
            nodes += [call(id, "work"), call(f"{id}x")]
            edges.append(f"{id}>{id}x:error")
            labels = ["", "", "error"]
        exits += [f"{id}>{{}}:{label}" for label in labels]
    return document(*nodes, edges=" ".join(edges), concurrency=concurrency)


@pytest.mark.parametrize("seed", range(20))
async def test_a_concurrent_run_does_what_a_sequential_one_does(world, seed):
    timing = random.Random(seed)

    @tool
    async def work(value, /):
        for _ in range(timing.randrange(8)):
            await asyncio.sleep(0)
        if digest(value) % 4 == 0:
            raise ToolError("no")
        world.paid.append(digest(value))
        return {"n": digest(value) % 10}

    results = []
    for concurrency in (1, 3):
        world.paid = []
        written = generate(random.Random(seed), concurrency)
        run = await world.start(written, {"items": [1, 2], "seed": seed}, [work])
        while run.waits:
            wait = timing.randrange(len(run.waits))
            asked = run.waits[wait]
            answer = ANSWERS[digest(asked.value) % len(ANSWERS)]
            run = await world.answer(run, YES if "was refused" in asked.reason else answer, wait)
        assert run.state == "completed"
        results.append((run.output, sorted(world.paid)))
    assert results[0] == results[1]

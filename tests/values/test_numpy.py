from dataclasses import dataclass
from typing import Any

import pytest
from pydantic import BaseModel

from salvor_core import InvalidValue, Runtime, flow, tool

np = pytest.importorskip("numpy")


@dataclass
class Stats:
    count: int
    by_size: dict[int, Any]


class Report(BaseModel):
    stats: Any


async def recorded(value):
    measure = tool(lambda: value, name="measure")

    @flow
    async def measuring(ctx):
        return await ctx.call(measure)

    async with Runtime.open("memory://") as runtime:
        return (await runtime.start(measuring)).output


@pytest.mark.parametrize(
    ("value", "wanted"),
    [
        (np.int64(3), 3),
        (np.uint64(2**64 - 1), 2**64 - 1),
        (np.float64(0.1), 0.1),
        (np.float32(0.1), 0.1),
        (np.longdouble(2), 2.0),
        (np.float32("nan"), None),
        (np.bool_(True), True),
        (np.str_("é"), "é"),
        (np.datetime64("2031-03-04"), "2031-03-04"),
        (np.datetime64("2031-03-04T05:06:07", "ns"), "2031-03-04T05:06:07"),
        (np.timedelta64(90 * 10**9, "ns"), "PT1M30S"),
        (np.array([[0.1], [2]], np.float32), [[0.1], [2.0]]),
    ],
    ids=repr,
)
async def test_a_tool_may_return_numpy_values_at_any_depth(value, wanted):
    stats = Stats(np.int32(1), {np.int64(5): [value]})
    written = {"count": 1, "by_size": {"5": [wanted]}}
    assert repr(await recorded(value)) == repr(wanted)
    found = await recorded([stats.by_size, stats, Report(stats=stats)])
    assert repr(found) == repr([written["by_size"], written, {"stats": written}])


async def test_a_numpy_argument_arrives_as_a_number_unless_json_would_lose_it():
    @flow
    async def doubling(ctx, numbers: list[float | None]):
        return [2 * each for each in numbers]

    async with Runtime.open("memory://") as runtime:
        assert (await runtime.start(doubling, np.arange(2))).output == [0, 2]
        for lossy in (np.array([1, np.nan]), [np.float32("inf")]):
            with pytest.raises(InvalidValue, match="not a number that JSON can hold"):
                await runtime.start(doubling, lossy)

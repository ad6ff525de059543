"""The hints that people write, from a model's JSON to the function and back."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from enum import Enum
from functools import partial
from pathlib import Path
from typing import (
    Annotated,
    Generic,
    Literal,
    NamedTuple,
    NewType,
    NotRequired,
    Required,
    TypedDict,
    TypeVar,
    Unpack,
)

import pytest
import typing_extensions
from pydantic import BaseModel, ConfigDict, Field, SecretStr, with_config
from typing_extensions import Doc, ReadOnly, TypeAliasType

from salvor_core import Agent, InvalidValue, Runtime, ToolCall, flow, tool
from salvor_core.testing import ScriptedModel, calls

T = TypeVar("T")
OrderId = NewType("OrderId", int)
Grams = TypeAliasType("Grams", Annotated[int, "In grams."])


class Size(Enum):
    SMALL = "small"


class Line(TypedDict):
    """One line."""

    due: date
    size: NotRequired[Size]


class Urgent(Line, total=False):
    by: Required[ReadOnly[str]]
    note: str


class Tree(TypedDict):
    twigs: list[Tree]
    line: NotRequired[Line]


class Page(TypedDict, Generic[T]):
    items: list[T]
    next: NotRequired[Page[T]]


@with_config(ConfigDict(str_to_upper=True))
class Loud(TypedDict):
    word: str


@dataclass
class Parcel:
    lines: list[Line]


class Point(NamedTuple):
    x: int
    line: Line | None = None


class Options(TypedDict, total=False):
    copies: Required[Annotated[int, "How many."]]
    size: Size
    bank: str


LINE, PARSED = {"due": "2031-03-04"}, {"due": date(2031, 3, 4)}
Lines = TypeAliasType("Lines", list[Line])


def taking(hint):
    def act(value):
        return repr(value)

    act.__annotations__ = {"value": hint}
    return act


async def result_of(function, **arguments):
    """What a model is told when it calls the function."""
    model = ScriptedModel([calls("act", **arguments), "Done."])
    agent = Agent("m", tools=[tool(function, name="act", effect="read")], client=model)
    async with Runtime.open("memory://") as runtime:
        await runtime.start(agent, "Go.")
    return model.requests[-1]["messages"][-1]["content"][0]["content"]


def descriptions(schema):
    return {name: part.get("description") for name, part in schema["properties"].items()}


@pytest.mark.parametrize(
    ("hint", "given", "wanted"),
    [
        ("Line", LINE | {"size": "small"}, PARSED | {"size": Size.SMALL}),
        ("Urgent", LINE | {"by": "noon"}, PARSED | {"by": "noon"}),
        ("dict[str, list[Line | None]]", {"a": [LINE, None]}, {"a": [PARSED, None]}),
        (
            "Tree",
            {"twigs": [{"twigs": [], "line": LINE}]},
            {"twigs": [{"twigs": [], "line": PARSED}]},
        ),
        (
            "Page[Line]",
            {"items": [], "next": {"items": [LINE]}},
            {"items": [], "next": {"items": [PARSED]}},
        ),
        ("Loud", {"word": "hi"}, {"word": "HI"}),
        ("Parcel", {"lines": [LINE]}, Parcel([PARSED])),
        ("Point", [1, LINE], Point(1, PARSED)),
        ("Lines", [LINE], [PARSED]),
        ("OrderId", 7, 7),
        (Literal["a", 1], 1, 1),
        (Sequence[Size], ["small"], [Size.SMALL]),
        (Annotated[Collection[Size] | None, "Sizes."], ["small"], [Size.SMALL]),
        (Iterable[Size], ["small"], [Size.SMALL]),
        (Mapping[str, Decimal], {"a": "0.10"}, {"a": Decimal("0.10")}),
        ("set[int]", [1], {1}),
        ("Path", "a/b", Path("a/b")),
        ("int | None", None, None),
        ("Annotated[int, Doc('A count.'), Field(gt=0)]", 1, 1),
    ],
)
async def test_a_value_arrives_as_its_declared_type(hint, given, wanted):
    assert await result_of(taking(hint), value=given) == repr(wanted)


@pytest.mark.parametrize(
    ("hint", "given", "problem"),
    [
        ("Line", {}, "$.value.due: Field required"),
        ("Urgent", LINE, "$.value.by: Field required"),
        ("Line", LINE | {"colour": "red"}, "colour"),
        ("Page[int]", {"items": ["5"]}, "$.value.items[0]: Input should be a valid integer"),
        ("Iterable[int]", ["a"], "$.value[0]: Input should be a valid integer"),
    ],
)
async def test_a_value_of_another_type_is_refused(hint, given, problem):
    assert problem in await result_of(taking(hint), value=given)


def test_either_typed_dict_gives_the_same_schema():
    class Backported(typing_extensions.TypedDict):
        """One line."""

        due: date
        size: NotRequired[Size]

    schema = tool(taking(Line)).input_schema
    assert schema == tool(taking(Backported)).input_schema
    assert schema["properties"]["value"]["required"] == ["due"]


async def test_a_typed_dict_may_be_returned_or_be_an_agents_output():
    @tool(effect="read")
    def latest() -> Line:
        return PARSED

    @flow
    async def check(ctx, input: Tree) -> Line:
        assert await ctx.call(latest) == input["line"] == PARSED
        return PARSED

    agent = Agent("m", output_type=Line, client=ScriptedModel([calls("salvor_answer", **LINE)]))
    async with Runtime.open("memory://") as runtime:
        assert (await runtime.start(check, {"twigs": [], "line": PARSED})).output == PARSED
        assert (await runtime.start(agent, "When?")).output == PARSED


async def test_local_classes_may_refer_to_each_other():
    class Colour(Enum):
        RED = "red"

    class Paint(TypedDict):
        colour: Colour

    @dataclass
    class Wall:
        coats: list[Paint]

    def act(wall: Wall, **paint: Unpack[Paint]):
        return wall == Wall([paint]) and paint["colour"] is Colour.RED

    assert await result_of(act, wall={"coats": [{"colour": "red"}]}, colour="red") == "true"


def test_a_secret_is_found_in_a_local_typed_dict():
    class Login(TypedDict):
        password: NotRequired[SecretStr]

    @dataclass
    class Account:
        login: Login

    def act(account: Account): ...

    with pytest.raises(InvalidValue, match=r"SecretStr in `login\.password`"):
        _ = tool(act).input_schema


def printer(title: str, call: ToolCall, **options: Unpack[Options]):
    """Print.

    Args:
        size: Of the paper.
    """
    return repr(options)


async def test_unpacked_keys_are_parameters():
    schema = tool(printer).input_schema
    assert schema["required"] == ["title", "copies"]
    assert "additionalProperties" not in schema
    wanted = {"title": None, "copies": "How many.", "size": "Of the paper.", "bank": None}
    assert descriptions(schema) == wanted
    assert await result_of(printer, title="a", copies=2) == "{'copies': 2}"
    assert "Size.SMALL" in await result_of(printer, title="a", copies=2, size="small")
    assert "$.copies: Field required" in await result_of(printer, title="a")
    assert "does not match" in await result_of(printer, title="a", copies=2, colour="red")


async def test_an_unpacked_key_that_a_partial_fixed_is_out_of_the_models_reach():
    ours = partial(printer, bank="ours")
    assert "bank" not in tool(ours).input_schema["properties"]
    assert "ours" in await result_of(ours, title="a", copies=1)
    assert "does not match" in await result_of(ours, title="a", copies=1, bank="theirs")


async def test_unpacked_keys_reach_an_approval_and_absent_ones_stay_absent():
    guarded = tool(printer, approval=lambda copies, size=None: copies > 1, editable=["copies"])

    @flow
    async def job(ctx):
        return await ctx.call(guarded, "a", copies=2)

    async with Runtime.open("memory://") as runtime:
        run = await runtime.start(job)
        run = await runtime.resume(run.id, {"approved": True, "input": {"copies": 3}})
    assert run.output == "{'copies': 3}"
    with pytest.raises(InvalidValue, match="`size`, which a call may omit"):
        tool(printer, approval=lambda size: True)
    with pytest.raises(InvalidValue, match="`colour`, which is not among"):
        tool(printer, approval=lambda colour: True)


def test_annotated_text_describes_what_has_no_other_description():
    class Box(BaseModel):
        width: Annotated[int, "Inside.", Field(alias="w")]
        depth: Annotated[int, "Unused."] = Field(description="Outside.")

    @dataclass
    class Label:
        text: Annotated[str, "As printed."]

    def ship(
        box: Annotated[Box, "What it goes in."],
        label: Label,
        options: Options,
        weight: Grams,
        tare: Annotated[Grams, Doc("Of the box.")],
        value: Annotated[int, "In cents."] | None,
        count: Annotated[int, "Unused."],
    ):
        """Ship.

        Args:
            count: From the docstring.
        """

    schema = tool(ship).input_schema
    assert descriptions(schema) == {
        "box": "What it goes in.",
        "label": None,
        "options": None,
        "weight": "In grams.",
        "tare": "Of the box.",
        "value": "In cents.",
        "count": "From the docstring.",
    }
    inner = {name: descriptions(schema["properties"][name]) for name in ("box", "label", "options")}
    assert inner == {
        "box": {"w": "Inside.", "depth": "Outside."},
        "label": {"text": "As printed."},
        "options": {"copies": "How many.", "size": None, "bank": None},
    }


async def test_annotated_text_reaches_the_model_and_leaves_the_hash_alone():
    def desk(hint):
        def refund(cents):
            return "done"

        refund.__annotations__ = {"cents": hint}
        model = ScriptedModel([calls("refund", cents=1), "ok"])
        return Agent("m", name="desk", tools=[tool(refund, approval=True)], client=model)

    first, newer = desk(Annotated[int, "In cents."]), desk(Annotated[int, "Reworded."])
    assert first.hash == newer.hash == desk(int).hash
    async with Runtime.open("memory://") as runtime:
        run = await runtime.start(first, "go")
        await runtime.lend(run.id, newer)
        assert (await runtime.resume(run.id, {"approved": True})).output == "ok"
    for request in (*first.client.requests, *newer.client.requests):
        assert (
            request["tools"][0]["input_schema"]["properties"]["cents"]["description"] == "In cents."
        )

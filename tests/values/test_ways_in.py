"""A Python value reaches a write as it was given, or is refused by name before the write."""

import math
from dataclasses import dataclass, field
from datetime import date
from decimal import Decimal
from typing import Annotated, Any, Generic, TypeVar

import pydantic
import pytest
from pydantic import (
    AliasChoices,
    AliasGenerator,
    AliasPath,
    BaseModel,
    ConfigDict,
    Field,
    PlainSerializer,
    PrivateAttr,
    RootModel,
    Secret,
    SecretBytes,
    SecretStr,
    computed_field,
)
from pydantic.alias_generators import to_camel

from salvor_core import Agent, Graph, InvalidValue, flow, tool
from salvor_core.testing import ScriptedModel, calls

T = TypeVar("T")


class Aliased(BaseModel):
    both: int = Field(0, alias="Both")
    written: int = Field(0, serialization_alias="out")
    read: int = Field(0, validation_alias=AliasChoices("in", "into"))
    first: int = Field(0, validation_alias=AliasPath("box", "sizes", 0))
    last: int = Field(0, validation_alias=AliasPath("box", "sizes", -1))


class Generated(BaseModel):
    model_config = ConfigDict(alias_generator=AliasGenerator(None, to_camel, str.upper))
    max_items: int = 100


class Chained(BaseModel):
    id: int = Field(0, validation_alias="user")
    account: int = Field(0, validation_alias="id")


class Computed(BaseModel):
    model_config = ConfigDict(extra="forbid")
    width: int

    @computed_field
    def area(self) -> int:
        return self.width**2


@dataclass
class Plain:
    size: Annotated[int, Field(alias="Size")] = 0
    double: int = field(init=False)

    def __post_init__(self):
        self.double = 2 * self.size


class Box(BaseModel, Generic[T]):
    item: T


class Deep(BaseModel):
    parts: dict[int, list[Computed | Generated | None]]
    root: RootModel[tuple[Generated, Plain]]
    note: str | None = Field(None, exclude_if=lambda note: note is None)
    kinds: tuple[Decimal, bytes, set[date]] = (Decimal("1.10"), b"x", {date(2030, 1, 2)})


THREE = Generated(maxItems=3)
KEPT = [
    Aliased.model_validate({"Both": 1, "written": 2, "into": 3, "box": {"sizes": [4, 9, 5]}}),
    THREE,
    Chained(user=1, id=2),
    Computed(width=3),
    Plain(3),
    Deep(parts={1: [THREE, None, Computed(width=2)]}, root=(THREE, Plain(4))),
]


class Hidden(BaseModel):
    test_mode: bool = Field(False, exclude=True)


class Sometimes(BaseModel):
    test_mode: bool = Field(False, exclude_if=bool)


@pydantic.dataclasses.dataclass
class HiddenData:
    test_mode: bool = Field(False, exclude=True)


class Private(BaseModel):
    _test_mode: bool = PrivateAttr(False)

    def testing(self):
        self._test_mode = True
        return self


class Rounded(BaseModel):
    rate: Annotated[float, PlainSerializer(round)]


class Base(BaseModel):
    cents: int = 1


class Sub(Base):
    test_mode: bool = True


LOST = [
    (Hidden, Hidden(test_mode=True), "test_mode: this field is excluded"),
    (Sometimes, Sometimes(test_mode=True), "test_mode: this field is excluded"),
    (HiddenData, HiddenData(test_mode=True), "test_mode: this field is excluded"),
    (Private, Private().testing(), "_test_mode: a private attribute"),
    (Rounded, Rounded(rate=1.4), "rate: it would arrive as another value"),
    (Box[list[Hidden]], Box(item=[Hidden(test_mode=True)]), "item[0].test_mode"),
    (Box[Base], Box[Base](item=Sub()), "item: this Sub would arrive as a Base"),
    (Base, Sub(), "this Sub would arrive as a Base"),
    (float | None, math.inf, "inf is not a number"),
    (Box[float | None], Box(item=math.nan), "item: nan is not a number"),
    (Box[Any], Box(item=Decimal(1)), "item: this Decimal would arrive as text"),
    (dict[str, Any], {"fee": Decimal(1)}, "fee: this Decimal would arrive as text"),
    (list, [b"x"], "[0]: this bytes would arrive as text"),
    (list[bytes], [b"x", b"\xff"], "[1]"),
    (str | Decimal, Decimal(1), "this Decimal would arrive as text"),
    (list, [{1}], "[0]: this set would arrive as a list"),
    (dict, {1: "a"}, "int keys would arrive as text"),
]
WAYS = ["start", "call", "tool_call", "whole", "child"]


async def deliver(runtime, way, hint, value):
    """What the write got, and what was said if it was refused."""
    ledger = []

    @tool
    def apply(settings: hint):
        ledger.append(settings)

    @tool
    def apply_whole(settings: hint, /):
        ledger.append(settings)

    @flow
    async def child(ctx, settings: hint):
        await ctx.call(apply, settings)

    @flow
    async def parent(ctx):
        if way == "child":
            await ctx.run(child, value)
        elif way == "call":
            await ctx.call(apply, settings=value)
        elif way == "whole":
            await ctx.call(apply_whole, value)
        else:
            _ = (await ctx.tool_call(apply, {"settings": value})).output

    try:
        run = await (runtime.start(child, value) if way == "start" else runtime.start(parent))
    except InvalidValue as error:
        return ledger, str(error)
    return ledger, f"{run.error} {[wait.reason for wait in run.waits]}"


@pytest.mark.parametrize("way", WAYS)
async def test_a_value_arrives_as_it_was_given(runtime, way):
    for hint, value in [
        *((type(value), value) for value in KEPT),
        (Box[Generated], Box(item=THREE)),
        (Hidden, Hidden()),
        (Base | Sub, Sub()),
        (dict[int, set[Decimal]], {1: {Decimal("0.10")}}),
    ]:
        ledger, said = await deliver(runtime, way, hint, value)
        assert ledger == [value], said


@pytest.mark.parametrize("way", WAYS)
async def test_a_value_that_would_change_is_refused_by_name(runtime, way):
    for hint, value, problem in LOST:
        ledger, said = await deliver(runtime, way, hint, value)
        assert not ledger and problem in said, (value, said)


async def test_a_declared_conversion_and_a_plain_spelling_are_no_change(runtime):
    assert (await deliver(runtime, "call", list[int], {2, 1}))[0] == [[1, 2]]
    given = {"on": date(2030, 1, 2), "pair": (1, 2), "model": THREE}
    written = {"on": "2030-01-02", "pair": [1, 2], "model": {"MAX_ITEMS": 3}}
    assert (await deliver(runtime, "call", dict, given))[0] == [written]


async def test_nobody_is_asked_to_approve_a_value_that_would_change(runtime):
    @tool(approval=True)
    def apply(settings: Hidden): ...

    @flow
    async def job(ctx):
        return (await ctx.tool_call(apply, {"settings": Hidden(test_mode=True)})).failure.kind

    assert (await runtime.start(job)).output == "invalid_input"


async def test_answers_and_signals_arrive_as_given_or_are_refused(runtime):
    @flow
    async def job(ctx):
        return (await ctx.ask("How many?", Generated)).max_items

    run = await runtime.start(job)
    with pytest.raises(InvalidValue, match="test_mode: this field is excluded"):
        await runtime.resume(run.id, Hidden(test_mode=True))
    with pytest.raises(InvalidValue, match="test_mode: this field is excluded"):
        await runtime.signal(run.id, "go", [Hidden(test_mode=True)])
    run = await runtime.resume(run.id, {"maxItem": 3, "max-items": 3})
    assert "did you mean `maxItems`" in run.waits[0].reason
    assert (await runtime.resume(run.id, THREE, wait=run.waits[0].id)).output == 3


def chain(value, ledger):
    @tool
    def load() -> type(value):
        ledger.append("loaded")
        return value

    @tool
    def apply(settings: type(value), /):
        ledger.append(settings)

    nodes = [{"kind": "tool", "payload": {"id": name, "tool": name}} for name in ("load", "apply")]
    document = {"schema_version": 1, "nodes": nodes, "edges": [{"from": "load", "to": "apply"}]}
    return load, Graph.parse(document, attached=[load, apply])


@pytest.mark.parametrize("value", KEPT)
async def test_an_output_is_handed_on_and_read_back_as_it_was(runtime, value):
    load, graph = chain(value, ledger := [])

    @flow
    async def job(ctx) -> type(value):
        ledger.append(output := await ctx.call(load))
        return output

    await runtime.start(graph)
    assert (await runtime.start(job)).output == value
    assert ledger == ["loaded", value] * 2


async def test_an_outputs_excluded_field_never_comes_back_as_its_default(runtime):
    load, graph = chain(Hidden(test_mode=True), ledger := [])

    @flow
    async def calls_it(ctx):
        await ctx.call(load)

    @flow
    async def returns_it(ctx) -> Hidden:
        return Hidden(test_mode=True)

    with pytest.raises(InvalidValue, match="`test_mode` is excluded"):
        await runtime.start(calls_it)
    assert ledger == []
    assert "test_mode: an earlier output" in (await runtime.start(graph)).waits[0].reason
    assert ledger == ["loaded"]
    with pytest.raises(InvalidValue, match="test_mode: this field is excluded"):
        _ = (await runtime.start(returns_it)).output


async def test_a_model_sees_an_output_as_it_is_serialized(runtime):
    load, _ = chain(THREE, [])
    model = ScriptedModel([calls("load"), "Done."])
    await runtime.start(Agent("scripted", tools=[load], client=model), "Load.")
    assert model.requests[-1]["messages"][-1]["content"][0]["content"] == '{"MAX_ITEMS":3}'


async def test_a_child_gets_the_order_that_was_recorded(runtime):
    orders, seen = iter([{"b": 1, "a": 2}, {"a": 2, "b": 1}]), []

    @flow
    async def child(ctx, input):
        seen.append(list(input))
        await ctx.ask("Go on?")

    @flow
    async def parent(ctx):
        await ctx.run(child, next(orders))

    await runtime.resume((await runtime.start(parent)).id, True)
    assert seen == [["b", "a"]] * 2


@pytest.mark.parametrize("way", WAYS)
async def test_a_secret_is_refused_and_never_stored(runtime, tmp_path, way):
    class Revealing(BaseModel):
        phrase: Annotated[SecretStr, PlainSerializer(SecretStr.get_secret_value)]

    for hint, value in [
        (Any, [SecretStr("made-up-words")]),
        (Any, Box(item={"key": SecretBytes(b"made-up-words")})),
        (Any, Revealing(phrase="made-up-words")),
        (Box[Secret[int] | None], {"item": None}),
    ]:
        ledger, said = await deliver(runtime, way, hint, value)
        assert not ledger and "`deps`" in said and "made-up-words" not in said
    assert not any(b"made-up-words" in file.read_bytes() for file in tmp_path.glob("*.db*"))


def test_a_tool_or_an_agent_that_declares_a_secret_has_no_schema():
    def takes(logins: list[Box[SecretStr]]): ...
    def gives() -> SecretBytes: ...

    for function in (takes, gives):
        with pytest.raises(InvalidValue, match=r"has a Secret.*`deps`"):
            _ = tool(function).input_schema
    with pytest.raises(InvalidValue, match="`deps`"):
        Agent("scripted", output_type=Box[SecretStr])


async def test_a_write_that_returns_a_secret_keeps_its_receipt_and_is_not_repeated(runtime):
    ledger = []

    @tool
    def create_key():
        ledger.append("created")
        return {"id": "key-7", "token": SecretStr("made-up-words")}

    @flow
    async def job(ctx):
        return await ctx.call(create_key)

    run = await runtime.start(job)
    assert "$.token" in run.waits[0].reason and '"id":"key-7"' in run.waits[0].reason
    assert (await runtime.resolve(run.id, "key-7")) and ledger == ["created"]

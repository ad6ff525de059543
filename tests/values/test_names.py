"""A key that somebody meant is never dropped in silence, and an innocent one raises no alarm."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

import pytest
from pydantic import AliasChoices, AliasPath, BaseModel, ConfigDict, Field, model_validator

from salvor_core import Agent, InvalidValue, flow, tool
from salvor_core.testing import ScriptedModel, calls
from salvor_core.values import check_names, is_near_miss

SLIPS = (
    "dryRun:dry_run dry-run:dry_run dryrun:dry_run dry_rnu:dry_run DRY_RUN:dry_run dry_rn:dry_run"
    " dry_rum:dry_run drryrun:dry_run aproved:approved approve:approved Approved:approved"
    " apporved:approved approvedd:approved limt:limit currancy:currency nmae:name ID:id"
)
NEIGHBOURS = (
    "order_id:order line:lines lines:line address1:address2 address:address2 to:id id:to _id:id"
    " min_x:min_y offset_x:offset content:context created:create approver:approved form:from"
    " user_ip:user_id contact_id:contract_id county:country rice:price date:data cost:host"
    " order_ids:order_id max_age:min_age approved_by:approved name:name :name"
)


@pytest.mark.parametrize("pair", SLIPS.split())
def test_a_slip_is_a_near_miss(pair):
    assert is_near_miss(*pair.split(":"))


@pytest.mark.parametrize("pair", NEIGHBOURS.split())
def test_an_ordinary_neighbour_is_no_near_miss(pair):
    assert not is_near_miss(*pair.split(":"))


class Line(BaseModel):
    sku: str
    gift_wrap: bool = False


@dataclass
class Order:
    lines: list[Line]
    dry_run: bool = False


def clear(folder: str, dry_run: bool = False): ...
def nested(orders: dict[str, Order | None]): ...
def whole(order: Order, /): ...
def open_ended(dry_run: bool = False, **lines: Line): ...
def nothing(): ...


def complaint(function, input, exact):
    try:
        tool(function, name="it").check_names(input, exact)
    except InvalidValue as error:
        return str(error)
    return None


def test_an_unknown_argument_is_named_with_its_likely_meaning_and_the_real_ones():
    assert complaint(clear, {"folder": "a", "dry": True}, True) == (
        "input for tool `it` does not match its schema: $.dry: `dry` is unknown (did you mean"
        " `dry_run`?), and the names here are `folder`, `dry_run`"
    )


@pytest.mark.parametrize(
    ("function", "input", "place"),
    [
        (nothing, {"note": 1}, "$.note"),
        (clear, {"folder": "a", "dry_run": True, "dryRun": True}, "$.dryRun"),
        (nested, {"orders": {"a": {"lines": [{"sku": "s", "note": 1}]}}}, "a.lines[0].note"),
        (whole, {"lines": [], "note": 1}, "$.note"),
        (open_ended, {"first": {"sku": "s", "note": 1}}, "$.first.note"),
    ],
)
def test_an_extra_key_is_an_error_only_where_arguments_were_named(function, input, place):
    assert place in complaint(function, input, True)
    assert complaint(function, input, False) is None


@pytest.mark.parametrize("exact", [True, False])
def test_a_near_miss_is_always_an_error(exact):
    assert "`dry_run`?" in complaint(clear, {"folder": "a", "dryRun": True}, exact)
    assert "`dry_run`?" in complaint(open_ended, {"dry-run": True}, exact)
    assert "`gift_wrap`?" in complaint(whole, {"lines": [{"sku": "s", "giftWrap": True}]}, exact)


def test_what_a_type_does_read_is_not_unknown():
    class Legacy(BaseModel):
        dry_run: bool = False

        @model_validator(mode="before")
        @classmethod
        def rename(cls, keys):
            return {"dry_run": keys["dryRun"]} if "dryRun" in keys else keys

    class Loose(BaseModel):
        model_config = ConfigDict(extra="allow", validate_by_name=True)
        size: int = Field(1, validation_alias=AliasChoices("n", AliasPath("box", "size")))

    def use(legacy: Legacy | None = None, loose: Loose | None = None): ...

    for keys in ({"n": 2}, {"size": 2}, {"box": {"size": 2}}, {"note": 1}):
        assert complaint(use, {"loose": keys, "legacy": {"dryRun": False}}, True) is None

    def use_whole(legacy: Legacy, /): ...

    assert complaint(use_whole, {"dryRun": None}, True) is None  # As a graph asks, with no values.
    assert "$.legacy.dryrun" in complaint(use, {"legacy": {"dryrun": True}}, True)


def test_names_are_those_of_the_unions_member_that_is_meant():
    class Card(BaseModel):
        kind: Literal["card"]
        capture: bool = True

    class Wire(BaseModel):
        kind: Literal["wire"]
        iban: str = ""

    def pay(by: Card | Wire): ...

    assert complaint(pay, {"by": {"kind": "wire", "iban": "x"}}, True) is None
    assert "$.by.capture" in complaint(pay, {"by": {"kind": "wire", "capture": False}}, True)


def test_a_partials_keywords_are_neither_offered_nor_taken():
    def send(to: str, api_key: str, **headers: str): ...

    fixed = partial(send, api_key="made-up")
    assert complaint(fixed, {"to": "a", "apiKey": "b"}, True) is None
    assert complaint(fixed, {"to": "a", "api_key": "b"}, True).endswith("names here are `to`")


def test_a_json_schema_is_followed_through_references_and_unions():
    node = {"properties": {"dry_run": {}, "next": {"anyOf": [{"$ref": "#"}, {"type": "null"}]}}}
    schema = {"allOf": [node, {"properties": {"meta": {"type": "object", "properties": {}}}}]}
    check_names({"meta": {"any": 1}, "next": {"next": None}}, schema, True, "it")
    check_names({"next": {"note": 1}}, schema, False, "it")
    check_names({"note": 1}, {**node, "additionalProperties": {}}, True, "it")
    with pytest.raises(InvalidValue, match=r"\$\.next\.note"):
        check_names({"next": {"note": 1}}, schema, True, "it")
    with pytest.raises(InvalidValue, match=r"\$\.next\.dryRun.*`dry_run`\?"):
        check_names({"next": {"dryRun": 1}}, schema, False, "it")


async def test_a_model_is_told_of_its_slip_before_the_write(runtime):
    ledger = []

    @tool
    def clear(folder: str, dry_run: bool = False):
        ledger.append(dry_run)

    script = [calls("clear", folder="a", dryRun=True), calls("clear", folder="a", dry_run=True)]
    model = ScriptedModel([*script, "Done."])
    await runtime.start(Agent("scripted", tools=[clear], client=model), "Preview.")
    assert ledger == [True]
    assert "did you mean `dry_run`" in str(model.requests[1]["messages"][-1])


async def test_a_near_miss_in_a_flows_input_is_refused_at_the_start(runtime):
    @flow
    async def job(ctx, order: Order):
        return order.dry_run

    with pytest.raises(InvalidValue, match="did you mean `dry_run`"):
        await runtime.start(job, {"lines": [], "dryRun": True})
    assert (await runtime.start(job, {"lines": [], "dry_run": True, "note": 1})).output is True

"""The literal schemas here enter agent hashes. If one changes, so do users' agents."""

import enum
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from decimal import Decimal
from typing import Annotated, Any, Literal, Optional
from uuid import UUID

import pytest
from pydantic import BaseModel, Field, field_validator, model_validator
from typing_extensions import TypedDict

from salvor_core.values import InvalidValue, SchemaViolation, Typed

TEXT, INTEGER, NULL = {"type": "string"}, {"type": "integer"}, {"type": "null"}


class Size(enum.Enum):
    SMALL = "small"
    LARGE = "large"


class Level(enum.IntEnum):
    LOW = 1


@dataclass
class Point:
    x: int
    y: int = 0


class Row(TypedDict):
    title: str


class Order(BaseModel):
    """An order.

    Over two lines,
      one of them indented.
    """

    id: str = Field(alias="orderId", pattern="^A", description="As printed.")
    at: Point = Field(description="Where it goes.")
    tags: set[str] = {"c", "a", "b"}


class Tree(BaseModel):
    size: Size
    children: list["Tree"]


class Closed(BaseModel, extra="forbid"):
    title: str


class Cat(BaseModel):
    kind: Literal["cat"]


class Dog(BaseModel):
    kind: Literal["dog"]


def record(required, **properties):
    return {"type": "object", "properties": properties, "required": required}


SIZE = {"type": "string", "enum": ["large", "small"]}
POINT = record(["x"], x=INTEGER, y={"type": "integer", "default": 0})
TREE = record(
    ["size", "children"], size=SIZE, children={"type": "array", "items": {"$ref": "#/$defs/type1"}}
)
SHAPES = [
    (str, TEXT),
    (int, INTEGER),
    (float, {"type": "number"}),
    (bool, {"type": "boolean"}),
    (Any, {}),
    (Any | None, {}),
    (list, {"type": "array"}),
    (list[int], {"type": "array", "items": INTEGER}),
    (dict[str, Any], {"type": "object"}),
    (dict[str, int], {"type": "object", "additionalProperties": INTEGER}),
    (None | str, {"anyOf": [TEXT, NULL]}),
    (Optional[str], {"anyOf": [TEXT, NULL]}),  # noqa: UP045
    (str | int | None, {"anyOf": [INTEGER, TEXT, NULL]}),
    (set[int], {"type": "array", "items": INTEGER, "uniqueItems": True}),
    (
        tuple[int, str],
        {"type": "array", "prefixItems": [INTEGER, TEXT], "minItems": 2, "maxItems": 2},
    ),
    (Literal["a"], {"type": "string", "enum": ["a"]}),
    (Literal["small", "large"], SIZE),
    (Size, SIZE),
    (date, {"type": "string", "format": "date"}),
    (datetime, {"type": "string", "format": "date-time"}),
    (timedelta, {"type": "string", "format": "duration"}),
    (UUID, {"type": "string", "format": "uuid"}),
    (Decimal, {"anyOf": [{"type": "number"}, TEXT]}),
    (Annotated[int, Field(gt=0, le=9)], {"type": "integer", "exclusiveMinimum": 0, "maximum": 9}),
    (Point, POINT),
    (Closed, record(["title"], title=TEXT) | {"additionalProperties": False}),
    (Row, record(["title"], title=TEXT)),
    (
        Order,
        record(
            ["orderId", "at"],
            orderId={"type": "string", "pattern": "^A", "description": "As printed."},
            at=POINT | {"description": "Where it goes."},
            tags={"type": "array", "items": TEXT, "uniqueItems": True, "default": ["a", "b", "c"]},
        )
        | {
            "description": "An order.\n\nOver two lines,\n  one of them indented.",
        },
    ),
    (Tree, TREE | {"$defs": {"type1": TREE}}),
    (
        Annotated[Dog | Cat, Field(discriminator="kind")],
        {"anyOf": [record(["kind"], kind={"type": "string", "enum": [k]}) for k in ("cat", "dog")]},
    ),
]


@pytest.mark.parametrize(("annotation", "schema"), SHAPES)
def test_the_shape_of_a_schema_is_pinned(annotation, schema):
    assert Typed(annotation).schema == schema
    # An annotation sends even a plain type through pydantic, which must make no difference.
    assert Typed(Annotated[annotation, "note"]).schema == schema


@pytest.mark.parametrize(
    ("annotation", "value", "parsed"),
    [
        (int, 5.0, 5),
        (float, 5, 5.0),
        (int, 2**80, 2**80),
        (int | str, "5", "5"),
        (bool | int, 5.0, 5),
        (int | list[int], [5.0], [5]),
        (Point, {"x": 1.0}, Point(1)),
        (date, "2030-01-02", date(2030, 1, 2)),
        (Decimal, "1.10", Decimal("1.10")),
        (Size, "small", Size.SMALL),
        (dict[int, bool], {"1": True}, {1: True}),
    ],
)
def test_json_becomes_the_type(annotation, value, parsed):
    assert repr(Typed(annotation).parse(value)) == repr(parsed)


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        *[(int, value) for value in (True, "5", 5.5, None)],
        *[(bool, value) for value in (1, 1.0, "true")],
        (float, True),
        (float, "NaN"),
        (str, 5),
        (date, 86400),
        (Level, True),
        (list[Literal[1, 2]], [True]),
        (list[int], [5.0, True]),
    ],
)
def test_a_value_of_another_json_type_is_refused(annotation, value):
    with pytest.raises(SchemaViolation):
        Typed(annotation).parse(value)


def test_a_before_validator_does_not_break_dates_or_let_booleans_in():
    class Stay(BaseModel):
        day: date
        nights: tuple[int, int]

        @model_validator(mode="before")
        @classmethod
        def untouched(cls, value):
            return value

    assert Typed(Stay).parse({"day": "2030-01-02", "nights": [1, 2]}).day == date(2030, 1, 2)
    with pytest.raises(SchemaViolation, match=r"\$\.nights\[0\]"):
        Typed(Stay).parse({"day": "2030-01-02", "nights": [True, 2]})


def test_the_words_of_a_validator_reach_the_caller():
    class Even(BaseModel):
        n: int

        @field_validator("n")
        @classmethod
        def even(cls, n):
            if n % 2:
                raise ValueError("must be even")
            return n

    with pytest.raises(SchemaViolation, match=r"^the answer .*\$\.n: .*must be even, got 3$"):
        Typed(Even).parse({"n": 3}, "the answer")


def test_a_type_that_json_cannot_hold_gets_a_clear_error():
    class Socket: ...

    class Forward(BaseModel):
        part: "Missing"  # noqa: F821

    for annotation, cause in [(Socket, "Socket"), (Forward, "'Missing' is not defined")]:
        with pytest.raises(InvalidValue, match=f"cannot be read from JSON.*{cause}"):
            _ = Typed(annotation).schema

import dataclasses
import enum
import json
from collections import OrderedDict
from datetime import UTC, date, datetime
from decimal import Decimal
from typing import Any
from uuid import UUID

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field, RootModel

from salvor_core import canonical_json, hash_value
from salvor_core.values import (
    MAX_VALUE_BYTES,
    InvalidLabels,
    InvalidValue,
    LimitExceeded,
    brief,
    clone,
    decode,
    describe_exception,
    encode,
    parse_json,
    same_json,
    to_json,
    validate_labels,
)

NAN, LONE = float("nan"), "a\ud800"
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)
values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**80), 2**80)
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(), inner, max_size=4),
    max_leaves=12,
)


@dataclasses.dataclass
class Box:
    item: Any


class Model(BaseModel):
    item: Any = Field(serialization_alias="Item")


class Odd(enum.Enum):
    TEXT = LONE
    LONG = 2**80


def nested(depth):
    value = 1
    for _ in range(depth):
        value = [value]
    return value


def test_canonical_text_and_hashes_match_the_reference(log_vectors):
    for case in log_vectors["pinned"]["canonical_json"] + log_vectors["derived"]["canonical_json"]:
        assert canonical_json(parse_json(case["input"])) == case["canonical"]
    for case in log_vectors["derived"]["canonical_json"]:
        assert hash_value(parse_json(case["input"])) == case["hash"]
    for case in log_vectors["pinned"]["hashes"]:
        assert hash_value(case["value"]) == case["hash"], case["name"]
    requests = log_vectors["pinned"]["request_wire_json"]
    assert [hash_value(parse_json(r)) for r in requests] == log_vectors["derived"]["request_hashes"]


def test_numbers_match_the_reference_except_that_long_integers_stay_exact(log_vectors):
    exact = {"18446744073709551616", "-9223372036854775809"}
    for literal, spelling in log_vectors["derived"]["numbers"]:
        assert canonical_json(parse_json(literal)) == (literal if literal in exact else spelling)


@seeded
@given(values)
def test_a_value_survives_every_reader(value):
    data = encode(value)
    for copy in (decode(data), parse_json(data), json.loads(data), to_json(value), clone(value)):
        assert same_json(copy, value)
        assert encode(copy) == data


@seeded
@given(values)
def test_a_long_integer_does_not_change_how_its_neighbours_are_spelled(value):
    assert canonical_json([value, 2**70]) == f"[{canonical_json(value)},{2**70}]"


@seeded
@given(st.dictionaries(st.text(), st.integers(), max_size=6))
def test_keys_are_in_code_point_order_however_they_were_inserted(value):
    assert list(json.loads(encode(value))) == sorted(value)
    assert hash_value(OrderedDict(reversed(value.items()))) == hash_value(value)


def test_one_and_one_point_zero_and_true_are_three_values():
    for left, right in [(1, 1.0), (1, True), (1.0, True), (0, False)]:
        assert not same_json({"a": [left]}, {"a": [right]})
    assert same_json({"a": [0.0], "b": 1}, {"b": 1, "a": [-0.0]})


@pytest.mark.parametrize("digits", [20, 700, 5000, 60_000])
def test_integers_are_exact_at_any_size(digits):
    number = 7 * (10**digits - 1) // 9
    assert canonical_json([number, -number]) == f"[{'7' * digits},-{'7' * digits}]"
    assert to_json(Box([number, -number])) == {"item": [number, -number]}


@pytest.mark.parametrize(
    ("value", "recorded"),
    [
        ([NAN, float("inf"), -float("inf")], [None, None, None]),
        ({LONE: LONE}, {"a\ufffd": "a\ufffd"}),
        ((1, 2), [1, 2]),
        ({3, 1, 2}, [1, 2, 3]),
        ({1: "a", date(2030, 1, 2): "b"}, {"1": "a", "2030-01-02": "b"}),
        ([Odd.TEXT, Odd.LONG], ["a\ufffd", 2**80]),
        (Decimal("1.10"), "1.10"),
        (datetime(2030, 1, 2, 3, 4, 5, tzinfo=UTC), "2030-01-02T03:04:05Z"),
        (UUID(int=1), "00000000-0000-0000-0000-000000000001"),
        (b"text", "text"),
    ],
    ids=ascii,
)
def test_a_value_reads_the_same_alone_in_a_dataclass_and_in_a_model(value, recorded):
    assert same_json(to_json(value), recorded)
    assert same_json(to_json(Box(value)), {"item": recorded})
    assert same_json(to_json(Model(item=value)), {"Item": recorded})


def test_sets_inside_models_are_sorted_so_that_another_process_records_the_same():
    class Tag(BaseModel, frozen=True):
        name: str

    letters = list("abcdefghijkl")
    value = Model(item={"x": [Box(set(letters))], "y": {Tag(name=n) for n in letters}})
    assert to_json(value) == {
        "Item": {"x": [{"item": letters}], "y": [{"name": n} for n in letters]}
    }
    assert to_json(RootModel[set[str]](set(letters))) == letters


def test_an_iterator_loses_nothing_when_its_neighbour_needs_rewriting():
    assert to_json([iter([1, 2]), LONE, iter([LONE])]) == [[1, 2], "a\ufffd", ["a\ufffd"]]


@pytest.mark.parametrize("value", [object(), b"\xff", Box(object()), {1: "a", "1": "b"}, Box])
def test_what_is_not_json_is_refused(value):
    with pytest.raises(InvalidValue, match="not JSON"):
        to_json(value)


def test_a_cycle_is_refused():
    ring, box = [], Box(None)
    ring += [ring, ring]
    box.item = box
    for value in (ring, box):
        with pytest.raises(InvalidValue):
            to_json(value)


def test_the_nesting_limit_is_128_levels():
    assert to_json(nested(128)) == nested(128)
    assert len(to_json([[]] * 1000)) == 1000
    for depth in (129, 220, 100_000):
        with pytest.raises(LimitExceeded, match="128 levels"):
            to_json(nested(depth))


def test_the_size_limit_is_64_megabytes():
    assert len(to_json("x" * (MAX_VALUE_BYTES - 2))) == MAX_VALUE_BYTES - 2
    with pytest.raises(LimitExceeded, match="64 MB"):
        to_json("x" * (MAX_VALUE_BYTES - 1))


def test_label_limits_are_inclusive_and_count_bytes():
    most = {f"{n:064}": "é" * 128 for n in range(16)}
    assert validate_labels(most) == most
    for labels in (most | {"a": ""}, {"é" * 33: ""}, {"a": "é" * 129}, {"a": 1}, ["a"]):
        with pytest.raises(InvalidLabels):
            validate_labels(labels)


def test_text_for_a_terminal_is_escaped_and_cut():
    assert brief("a\x1b[2J\n\u202eb") == "a\\u001b[2J\\u000a\\u202eb"
    assert brief("abcdef", 3) == "abc…"


def test_an_exception_is_described_with_its_causes():
    error = InvalidValue("no stock")
    error.__cause__ = KeyError("A1")
    error.__cause__.__cause__ = error
    assert describe_exception(error) == "no stock: KeyError: 'A1'"

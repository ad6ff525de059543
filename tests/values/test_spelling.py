"""Recorded hashes cover these bytes, so they must stay those that release 0.1.0 wrote.

That release wrote them with orjson 3.13.0, which is the oracle here.
"""

import dataclasses
import enum
import importlib.util
import random
import struct
from collections import OrderedDict, deque, namedtuple
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from types import MappingProxyType, SimpleNamespace
from typing import Any
from uuid import UUID

import msgspec
import orjson
import pydantic_core
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, SecretStr

from salvor_core import hash_value
from salvor_core.values import canonical
from salvor_core.values.canonical import decode, encode, serialize, serialize_recorded, to_json
from salvor_core.values.secrets import SecretRefused

Pair = namedtuple("Pair", "left right")


@dataclasses.dataclass
class Box:
    item: Any


class Model(BaseModel):
    item: Any


class Text(str):
    def __str__(self):
        return "not its content"


class Whole(int):
    pass


class Real(float):
    pass


class Colour(enum.StrEnum):
    RED = "red"


class Size(enum.Enum):
    HUGE = 1e22
    DAY = date(2030, 1, 2)


def released(value, sort=orjson.OPT_SORT_KEYS):
    def simplify(part):
        if isinstance(part, frozenset):
            return sorted(part, key=released)
        return pydantic_core.to_jsonable_python(part)

    left_to_pydantic = orjson.OPT_PASSTHROUGH_DATACLASS | orjson.OPT_PASSTHROUGH_DATETIME
    return orjson.dumps(value, simplify, sort | left_to_pydantic)


integers = st.integers(-(2**63), 2**64 - 1)  # All that orjson writes by itself.
scalars = st.one_of(
    st.none(),
    st.booleans(),
    integers,
    integers.map(Whole),
    st.floats(),
    st.floats().map(Real),
    st.text(),
    st.text().map(Text),
    st.text().map(str.encode),
    st.sampled_from([*Colour, *Size]),
    st.dates(),
    st.times(),
    st.datetimes(timezones=st.sampled_from([None, UTC])),
    st.timedeltas(),
    st.uuids(),
    st.decimals(),
)
values = st.recursive(
    scalars,
    lambda inner: st.one_of(
        st.lists(inner, max_size=4),
        st.dictionaries(st.text(), inner, max_size=4),
        st.dictionaries(st.text(), inner, max_size=2).map(OrderedDict),
        st.tuples(inner, inner),
        st.builds(Pair, inner, inner),
        st.builds(Box, inner),
        st.builds(Model, item=inner),
    ),
    max_leaves=10,
)


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(values | st.frozensets(st.floats() | st.text() | integers))
def test_any_value_is_spelled_as_the_release_spelled_it(value):
    assert encode(value) == released(value)
    assert serialize(value) == released(value, sort=0)
    assert serialize(decode(serialize_recorded(to_json(value)))) == released(value, sort=0)


def test_floats_of_every_size_are_spelled_as_the_release_spelled_them():
    rng = random.Random(0)
    floats = [struct.unpack("d", rng.randbytes(8))[0] for _ in range(5000)]
    floats += [rng.uniform(-1, 1) * 10.0 ** rng.randint(-8, 18) for _ in range(5000)]
    floats += [rng.getrandbits(53) / 2 ** rng.randint(0, 8) for _ in range(2000)]  # Near ties.
    floats += [2.0**n for n in range(-1074, 1024)] + [float(f"1e{n}") for n in range(-323, 309)]
    assert [each for each in floats if encode(each) != released(each)] == []
    assert encode(decode(encode(floats))) == released(floats)


def test_every_character_is_escaped_as_the_release_escaped_it():
    text = "".join(map(chr, [*range(0xD800), *range(0xE000, 0x10100), 0x10FFFF]))
    assert encode({text: text}) == released({text: text})


KNOWN = [
    ([0.0, -0.0, 1.0, 0.1 + 0.2], "[0.0,-0.0,1.0,0.30000000000000004]"),
    ([1e15, 1e16, -1.5e300], "[1000000000000000.0,1e+16,-1.5e+300]"),
    ([1e-4, -1.5e-5, 9.9e-6, 5e-324], "[0.0001,-0.000015,9.9e-6,5e-324]"),
    ([float("nan"), float("inf"), float("-inf")], "[null,null,null]"),
    ([2**64, -(2**63) - 1], "[18446744073709551616,-9223372036854775809]"),
    (["1e16", {"1e-7": 1e16}], '["1e16",{"1e-7":1e+16}]'),
    ('"\\/\b\f\n\r\t\0\x1f\x7f\u2028', '"\\"\\\\/\\b\\f\\n\\r\\t\\u0000\\u001f\x7f\u2028"'),
    (["\ud800", "\ud83d\ude00"], '["\ufffd","\U0001f600"]'),
    # UTF-16 would put the last key first, and comparing escaped text would put `#` before `\n`.
    ({"\U00010000": 1, "\uffff": 2}, '{"\uffff":2,"\U00010000":1}'),
    ({"a": 1, "#": 2, "\n": 3, "Z": 4, "": 5}, '{"":5,"\\n":3,"#":2,"Z":4,"a":1}'),
    ({9: 0, 10: 0, None: 0, True: 0, 1.5: 0}, '{"1.5":0,"10":0,"9":0,"None":0,"true":0}'),
    ({Colour.RED: Size.HUGE}, '{"red":1e+22}'),
    ({9, 10, "a"}, '["a",10,9]'),
    ([deque([1]), MappingProxyType({"b": 1, "a": 2}), b"text"], '[[1],{"a":2,"b":1},"text"]'),
    ([datetime(2030, 1, 2, tzinfo=UTC), timedelta(1, 5)], '["2030-01-02T00:00:00Z","P1DT5S"]'),
    ([UUID(int=1), Decimal("1.10")], '["00000000-0000-0000-0000-000000000001","1.10"]'),
    (Model(item=Box({1e-7})), '{"item":{"item":[1e-7]}}'),
]


@pytest.mark.parametrize(("value", "text"), KNOWN, ids=range(len(KNOWN)))
def test_known_spellings(value, text):
    assert encode(value).decode() == text
    assert serialize(decode(serialize_recorded(decode(text.encode())))).decode() == text


def test_a_known_hash():
    assert hash_value({"b": [1, 1.0, 1e21], "a": "é"}) == (
        "sha256:97eeee77f4117c9b1c56751dc72601482910de3a202f845ab69cf2f4be982a88"
    )


@pytest.mark.parametrize("wrap", [list, tuple, set, Box, iter, dict.fromkeys, Pair._make])
def test_a_secret_is_refused_wherever_it_is(wrap):
    with pytest.raises(SecretRefused) as refusal:
        encode({"a": wrap([1e20, SecretStr("hunter2")])})
    assert "hunter2" not in str(refusal.value)


def test_a_release_of_msgspec_that_spells_floats_otherwise_changes_no_hash(monkeypatch):
    real = msgspec.json.Encoder

    def without_point_zero(value):
        if isinstance(value, list):
            return [without_point_zero(item) for item in value]
        return int(value) if type(value) is float and value.is_integer() else value

    def changed(**options):
        return SimpleNamespace(encode=lambda v: real(**options).encode(without_point_zero(v)))

    spec = importlib.util.spec_from_file_location(canonical.__name__, canonical.__file__)
    fresh = importlib.util.module_from_spec(spec)
    monkeypatch.setattr(msgspec.json, "Encoder", changed)
    spec.loader.exec_module(fresh)
    assert [fresh.encode(each) for each in (0.0, [2.0, 0.5])] == [b"0.0", b"[2.0,0.5]"]

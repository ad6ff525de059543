import random

import pytest

from salvor_core.values import MAX_VALUE_BYTES, InvalidValue, LimitExceeded, encode, parse_json


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_reads_the_same_however_it_was_saved(encoding):
    assert parse_json('{\r\n"a": "é"\r\n}\r\n'.encode(encoding)) == {"a": "é"}


def test_text_may_start_with_a_byte_order_mark():
    assert parse_json("\ufeff[1]") == [1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (" ", "it is empty"),
        ('{\n"a": 1,\n}', r"line 2 column 7: JSON does not allow a trailing comma"),
        ("[1,]", "trailing comma"),
        ("// note\n{}", "line 1 column 1: JSON does not allow comments"),
        ("{'a': 1}", "straight double quotes"),
        ("{\u201ca\u201d: 1}", "straight double quotes"),
        ("[1,\xa02]", "no-break space"),
        ('{"a": [1', "it ends too early"),
        ("{} {}", "column 4: extra data"),
        ('{"a": 1, "a": 2}', 'duplicate key "a"'),
        ("[NaN]", "NaN is not a number"),
        ("1e999", "1e999 is not a number"),
        ('[\n"é"]'.encode("latin-1"), "line 2: not UTF-8"),
    ],
)
def test_an_error_names_the_source_and_the_cause(text, message):
    with pytest.raises(InvalidValue, match=rf"^order\.json.*{message}"):
        parse_json(text, "order.json")


def test_text_past_a_limit_is_refused_by_name():
    for text, limit in [
        ("[" * 129 + "]" * 129, "128 levels"),
        ("[" * 1_000_000, "128 levels"),
        ("1" * 1_000_001, "1,000,000 digits"),
        (b" " * (MAX_VALUE_BYTES + 1), "64 MB"),
    ]:
        with pytest.raises(LimitExceeded, match=limit):
            parse_json(text)


def test_damaged_text_is_read_or_refused_and_never_crashes():
    rng, refused = random.Random(1), 0
    for _ in range(5000):
        text = bytearray(rb'{"a":[1,-0,2.5e10,true,null],"\ud800":{"b":"\u00e9\n"}}')
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(text))
            text[at : at + rng.randrange(3)] = [rng.choice(b'\0\xff\xed\xfe"\\{}[],:e9-N ')]
        try:
            value = parse_json(bytes(text))
        except InvalidValue:
            refused += 1
        else:
            assert parse_json(encode(value)) == value
    assert 0 < refused < 5000

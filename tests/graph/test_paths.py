import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from salvor_core.graph import ExpressionError, Path, parse_expression, parse_reference

SEEDED = settings(derandomize=True, database=None, deadline=None)


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        ('a."b-c" == 1', {"a": {"b-c": 1}}),
        ('["first name"] == "x"', {"first name": "x"}),
        ('a["true"].0 .1', {"a": {"true": [[0, True]]}}),
        ("$ > 3", 4),
        ("$.0.ok", [{"ok": True}]),
        (f"n == {2**80} && n != {2**80 + 1}", {"n": 2**80}),
        ("n > 1.5", {"n": 10**400}),
        ("(" * 250 + "a" + ")" * 250, {"a": True}),
        ("!" * 510 + "a", {"a": True}),
    ],
)
def test_an_expression_can_name_any_part_of_any_value(expression, value):
    assert parse_expression(expression).holds(value)
    assert not parse_expression(expression).holds({})


def test_a_reference_needs_no_quotes_for_hyphens_or_accents():
    assert parse_reference("fetch-order.größe").segments == ("fetch-order", "größe")


@SEEDED
@given(st.text(max_size=20), st.lists(st.text(max_size=20) | st.integers(0, 99), max_size=5))
def test_every_path_can_be_written_and_read_back(first, rest):
    path = Path((first, *rest))
    assert parse_reference(str(path)).segments == path.segments


@SEEDED
@given(st.text('ab01.$?"\\[]()!&|=<> -\n', max_size=12))
def test_any_text_parses_and_evaluates_or_is_refused_with_a_place(text):
    try:
        assert parse_expression(text).holds({"a": [1], "b": "x"}) in (True, False)
    except ExpressionError as error:
        assert "at character" in str(error)

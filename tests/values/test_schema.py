import socket
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from salvor_core.values import (
    InvalidValue,
    schema_problem,
    validate_against_schema,
    validate_answer,
)


def test_answers_are_judged_as_in_the_reference(graph_vectors):
    for case in graph_vectors["approvals"]:
        if case["schema"] == {"type": "not-a-json-type"}:
            with pytest.raises(InvalidValue, match="not valid JSON Schema"):
                validate_answer(case["input"], case["schema"])
            continue
        violations = validate_answer(case["input"], case["schema"])
        assert (not violations) == case["accepted"], case
        if "paths" in case:
            assert [violation.path for violation in violations] == case["paths"]


def test_the_whole_of_json_schema_is_enforced():
    schema = {"items": {"$ref": "#/$defs/n"}, "$defs": {"n": {"type": "integer", "minimum": 3}}}
    assert [v.path for v in validate_against_schema([3, 2, 4.0, True], schema)] == ["$[1]", "$[3]"]
    assert validate_against_schema(1, False)


def test_violations_are_few_and_short():
    violations = validate_against_schema(["x" * 5000] * 500, {"items": {"type": "null"}})
    assert len(violations) == 20
    assert all(len(violation.message) < 300 for violation in violations)


@pytest.mark.parametrize(
    "schema",
    [
        "object",
        None,
        {"type": "text"},
        {"required": ["a", "a"]},
        {"properties": {"a": 1}},
        {"pattern": "("},
        {"$schema": 7},
        {"$schema": "http://["},
        {"$ref": "#/$defs/missing"},
        {"$ref": "#/required", "required": ["a"]},
        {"$ref": "#/other", "other": {"type": 5}},
        {"$ref": "#/other", "other": {"$ref": "#/missing"}},
    ],
    ids=str,
)
def test_a_schema_that_is_not_one_is_refused_up_front(schema):
    assert schema_problem(schema)
    with pytest.raises(InvalidValue, match="not valid JSON Schema"):
        validate_against_schema({}, schema)


def test_a_reference_without_end_is_an_error():
    with pytest.raises(InvalidValue, match="without end"):
        validate_against_schema(1, {"$ref": "#"})


@pytest.mark.parametrize("keyword", ["$ref", "$dynamicRef"])
def test_a_reference_is_never_fetched(keyword, tmp_path):
    (file := tmp_path / "schema.json").write_text("{}")
    with socket.create_server(("127.0.0.1", 0)) as server:
        for url in (f"http://127.0.0.1:{server.getsockname()[1]}/schema.json", file.as_uri()):
            with pytest.raises(InvalidValue, match="none is fetched"):
                validate_against_schema({"a": 1}, {"properties": {"a": {keyword: url}}})
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_an_integer_too_long_to_check_is_a_violation():
    assert validate_against_schema(10**400, {"multipleOf": 0.5})
    assert validate_against_schema(10**5000, {"type": "string"})


keys = st.sampled_from("ab")
schemas = st.recursive(
    st.booleans() | st.just({}),
    lambda inner: st.fixed_dictionaries(
        {},
        optional={
            "type": st.sampled_from(["object", "array", "boolean", "integer", "number", "null"]),
            "required": st.lists(keys, unique=True),
            "properties": st.dictionaries(keys, inner),
        },
    ),
    max_leaves=4,
)
answers = st.recursive(
    st.sampled_from([None, True, 1, 1.0, 1.5, "a", []]),
    lambda inner: st.dictionaries(keys, inner),
    max_leaves=4,
)


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(answers, schemas)
def test_simple_schemas_get_the_verdict_of_jsonschema(value, schema):
    valid = Draft202012Validator(schema).is_valid(value)
    assert (not validate_against_schema(value, schema)) == valid


def test_a_valid_answer_to_a_simple_schema_does_not_load_jsonschema():
    program = """
import sys
from salvor_core.values import require_schema, validate_answer
schema = {"required": ["approved"], "properties": {"approved": {"type": "boolean"}}}
require_schema(schema, "the gate's schema")
print(validate_answer({"approved": True}, schema), "jsonschema" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[] False\n"

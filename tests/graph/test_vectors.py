"""The known answers that Salvor (Rust) gives, or that its rules lead to."""

import json

import pytest

from salvor_core.graph import (
    MISSING,
    ExpressionError,
    Graph,
    InvalidGraph,
    graph_hash,
    parse_expression,
    parse_reference,
)
from salvor_core.values import canonical_json, validate_answer


def test_documents_hash_as_the_reference_does(graph_vectors):
    for vector in graph_vectors["graph_hash"]:
        document = vector.get("document") or graph_vectors["documents"][vector["document_ref"]]
        graph = Graph.parse(json.dumps(document, indent=2))
        assert graph.hash == graph_hash(document) == vector["graph_hash"]
        assert Graph.load(graph.to_dict()).hash == graph.hash
        if "canonical" in vector:
            assert canonical_json(graph.to_dict()) == vector["canonical"]


def test_expressions_evaluate_as_the_reference_does(graph_vectors):
    for vector in graph_vectors["expressions"]:
        assert parse_expression(vector["expr"]).holds(vector["value"]) is vector["result"], vector


def test_references_read_as_the_reference_does(graph_vectors):
    for vector in graph_vectors["references"]:
        found = parse_reference(vector["reference"]).read(vector["value"])
        assert found == vector.get("result", MISSING)


def test_what_the_reference_cannot_parse_is_refused(graph_vectors):
    for vector in graph_vectors["expression_parse_errors"]:
        with pytest.raises(ExpressionError):
            parse_expression(vector["expr"])
    for vector in graph_vectors["reference_parse_errors"]:
        with pytest.raises(ExpressionError):
            parse_reference(vector["reference"])


def test_the_walk_takes_the_smallest_ready_id(graph_vectors):
    for vector in graph_vectors["walk_order"]:
        nodes = [{"kind": "tool", "payload": {"id": id, "tool": "t"}} for id in vector["nodes"]]
        edges = [{"from": source, "to": target} for source, target in vector["edges"]]
        graph = Graph.parse({"schema_version": 1, "nodes": nodes, "edges": edges})
        assert [step.id for step in graph.plan.walk] == vector["order"]


def test_validation_finds_what_the_reference_finds(graph_vectors):
    for vector in graph_vectors["validation"]:
        expected = vector["errors"]
        if "not a path" in json.dumps(vector):  # The reference fails on this only when it runs.
            expected = [{"code": "invalid_over_reference", "node": "m"}]
        try:
            Graph.parse(vector["document"])
            found = []
        except InvalidGraph as error:
            found = error.errors
        assert len(found) == len(expected), found
        for finding, wanted in zip(found, expected, strict=True):
            assert finding.items() >= wanted.items()


def test_gates_accept_the_answers_that_the_reference_accepts(graph_vectors):
    for vector in graph_vectors["approvals"]:
        gate = {"kind": "gate", "payload": {"id": "g", "approval_schema": vector["schema"]}}
        if vector["schema"] == {"type": "not-a-json-type"}:  # Here no run gets that far.
            with pytest.raises(InvalidGraph, match="not valid JSON Schema"):
                Graph.parse({"schema_version": 1, "nodes": [gate]})
            continue
        Graph.parse({"schema_version": 1, "nodes": [gate]})
        violations = validate_answer(vector["input"], vector["schema"])
        assert (not violations) is vector["accepted"]
        if "paths" in vector:
            assert [violation.path for violation in violations] == vector["paths"]

import gc
import json
import subprocess
import sys

import pytest
from documents import branch, call, document, each, fold, gate, node

from salvor_core.graph import Graph, InvalidGraph, graph_schema, to_mermaid
from salvor_core.graph.document import Document
from salvor_core.values import InvalidValue, encode, validate_against_schema

HASH = "sha256:" + "0" * 64


def codes(*nodes, **rest):
    with pytest.raises(InvalidGraph) as caught:
        Graph.parse(document(*nodes, **rest))
    return [finding["code"] for finding in caught.value.errors]


def warnings(*nodes, **rest):
    return [finding["code"] for finding in Graph.parse(document(*nodes, **rest)).warnings]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"schema_version": 1,\n "nodes": [],}', "g.json, line 2 column 13: JSON does not allow"),
        ("[]", "g.json: the document: expected an object, found []"),
        ('{"schema_version": 1.0, "nodes": []}', "schema_version: expected a valid integer"),
        ('{"schema_version": 1, "nodes": [], "edges": null}', "edges: expected a valid list"),
        (document(node("tol", "a")), "nodes[0] (node `a`): kind `tol` is not one of `agent`, "),
        (
            document(node("tool", "a", tol="t")),
            "nodes[0].payload (node `a`): `tool` is missing; `tol` is not a known key",
        ),
        (document(call("a", input=None)), "payload.input (node `a`): expected an object"),
        (document(call("a", input={"body": 5})), "input.body (node `a`): expected a valid string"),
        (document(node("agent", "a")), "it needs `agent_hash`, or `agent`"),
        (document(node("agent", "a", agent="x", agent_hash=HASH)), "not both"),
        (document(node("delay", "a", seconds="5")), "expected a number of seconds"),
        (
            document(each("m", document(call("inner", 5)))),
            "nodes[0].payload.body.value.nodes[0].payload.tool (node `inner`): expected a valid",
        ),
    ],
)
def test_a_malformed_document_gets_one_line_with_the_place_and_cause(text, message):
    with pytest.raises(InvalidGraph) as caught:
        Graph.parse(text, "g.json")
    assert message in str(caught.value)
    assert [finding["code"] for finding in caught.value.errors] == ["malformed_document"]


def test_a_file_with_a_byte_order_mark_and_crlf_reads_like_a_clean_one():
    saved = json.dumps(document(call("a")), indent=1).replace("\n", "\r\n").encode("utf-8-sig")
    assert Graph.parse(saved) == Graph.parse(document(call("a")))


def test_what_can_only_be_a_mistake_is_an_error():
    two = branch("b", {"x": "true"})
    two["payload"]["cases"] *= 2
    route = branch("b", {"big": "true"})
    assert codes(two) == ["duplicate_case"]
    assert codes(branch("b", {})) == ["branch_without_cases"]
    assert codes(route, call("c"), edges="b>c:bigg") == ["unknown_edge_label"]
    assert codes(route, call("c"), edges="b>c") == ["unlabelled_branch_edge"]
    assert codes(gate("g"), call("c"), edges="g>c:rejcted") == ["unknown_edge_label"]
    assert codes(branch("b", {"x": "true"}, on="a b")) == ["invalid_on_reference"]
    assert codes(call("a", input={"x": "5"})) == ["invalid_input_reference"]
    assert codes(call("a", input_schema={"type": "text"})) == ["invalid_schema"]
    assert codes(call("a", output_schema={"$ref": "other.json"})) == ["invalid_schema"]
    assert codes(gate("g", approval_schema=None)) == ["approval_schema_not_object"]
    assert codes(each("m", "g"), gate("g")) == ["unsupported_map_body"]
    assert codes(fold("f", "f", "done")) == ["unsupported_fold_body"]
    assert codes(gate("g"), each("m", "w"), call("w"), edges="g>w") == ["edge_touches_body"]
    assert codes(each("m", "w", max_failures=1), call("w")) == ["max_failures_without_collect"]
    assert codes(node("delay", "d", seconds=0)) == ["non_positive_delay"]
    assert codes(gate("g", timeout_seconds=-1)) == ["non_positive_timeout"]
    assert codes(concurrency=0) == ["non_positive_concurrency"]


def test_findings_in_a_subgraph_say_where_they_are():
    inner = document(call("draft"), edges="draft>drat")
    with pytest.raises(InvalidGraph) as caught:
        Graph.parse(document(each("outer", document(each("inner", inner)))))
    [finding] = caught.value.errors
    assert (finding["within"], finding["suggestion"]) == (["outer", "inner"], "draft")
    assert "in the body of `outer` > `inner`, edge `draft` -> `drat`" in str(caught.value)


def test_a_reference_may_name_only_an_ancestor():
    reads_a = call("w", input={"x": "a.x"})
    for body in ([each("m", "w"), reads_a], [each("m", document(reads_a))]):
        assert warnings(call("a"), call("b"), *body, edges="a>b b>m") == []
        assert codes(call("a"), call("b"), *body, edges="b>m") == ["reference_not_an_ancestor"]


def test_a_reference_is_checked_against_the_schema_of_its_node():
    schema = {"type": "object", "properties": {"total": {}}}
    typo = call("b", input={"x": "a.totl"})
    closed = call("a", output_schema=schema | {"additionalProperties": False})
    assert codes(closed, typo, edges="a>b") == ["reference_not_in_schema"]
    assert warnings(call("a", output_schema=schema), typo, edges="a>b") == [
        "reference_not_in_schema"
    ]


def test_only_a_merge_that_can_drop_a_value_is_pointed_out():
    nodes = [branch("b", {"x": "x", "y": "true"}), call("l"), gate("g"), call("r"), call("j")]
    assert warnings(*nodes, edges="b>l:x b>g:y l>j g>j") == []
    assert warnings(*nodes, edges="b>l:x b>g:y g>r:rejected l>j g>j r>j") == []
    assert warnings(*nodes, edges="b>l:x b>g:x l>j g>j") == ["merge_drops_value"]
    assert warnings(*nodes, edges="b>l:x l>j r>j") == ["merge_drops_value"]
    assert warnings(*nodes, edges="l>j r>j") == ["merge_drops_value"]
    assert warnings(call("l"), call("r"), call("j", input={"l": "l"}), edges="l>j r>j") == []


def test_an_outcome_that_cannot_happen_is_pointed_out():
    assert warnings(gate("g"), call("c"), edges="g>c:expired") == ["edge_never_live"]
    assert warnings(gate("g", timeout_seconds=1), call("c"), edges="g>c:expired") == []


def test_an_input_that_lacks_what_the_graph_reads_is_refused_with_a_hint():
    reads = {"id": "order_id", "note": "input.note?", "draft": "reveiw.draft"}
    graph = Graph.parse(document(call("review"), call("pay", input=reads), edges="review>pay"))
    with pytest.raises(InvalidValue, match=r"node `pay`: `order_id` is not in the run's input"):
        graph.check_input({"reveiw": {"draft": ""}})
    with pytest.raises(InvalidValue, match="did you mean `review`"):
        Graph.load(graph.to_dict()).check_input({"order_id": 1})
    graph.check_input({"order_id": 1, "reveiw": {"draft": ""}})
    with pytest.raises(InvalidValue, match="input of node `a`"):
        Graph.parse(document(call("a", input_schema={"type": "string"}))).check_input(5)


def test_pinning_replaces_names_at_every_depth():
    def written(**agent):
        body = document(branch("b", {"x": None}, **agent), call("c", "inner"))
        return document(node("agent", "a", **agent), each("m", body))

    graph = Graph.parse(written(agent="triage"), attached=[len])
    pinned = graph.pin({"triage": HASH}.get)
    assert (graph.agent_names, graph.agent_hashes, graph.tool_names) == (
        ("triage",),
        (),
        ("inner",),
    )
    assert (pinned.agent_names, pinned.agent_hashes, pinned.attached) == ((), (HASH,), (len,))
    assert pinned.hash == Graph.parse(written(agent_hash=HASH)).hash != graph.hash


def test_a_graph_is_not_changed_through_what_went_in_or_came_out():
    written = document(call("a"), call("b"), call("c"), edges="a>b")
    graph = Graph.parse(written)
    written["nodes"].clear()
    graph.to_dict()["nodes"].clear()
    assert Graph.load(encode(graph.to_dict())).summary == {
        "node_count": 3,
        "edge_count": 1,
        "entry_nodes": ["a", "c"],
        "terminal_nodes": ["b", "c"],
    }


def test_long_chains_and_cycles_need_no_recursion():
    nodes = [call(f"n{i}", input={"x": f"n{max(i - 2, 0)}" if i else "input"}) for i in range(5000)]
    edges = " ".join(f"n{i}>n{i + 1}" for i in range(4999))
    assert warnings(*nodes, edges=edges) == []
    assert codes(*nodes, edges=edges + " n4999>n0") == ["cycle"]


def test_the_node_limit_counts_subgraphs():
    with pytest.raises(InvalidGraph, match="the limit is 100,000"):
        Graph.parse(document(each("m", document(*[call("a")] * 100_000))))


def test_the_published_schema_describes_documents():
    good = document(each("m", document(node("delay", "d", seconds=1.5))), gate("g"), edges="m>g")
    assert validate_against_schema(good, graph_schema()) == []
    assert validate_against_schema(document(node("delay", "d")), graph_schema())


def test_a_stored_graph_loads_without_the_heavy_libraries():
    code = (
        "import sys; from salvor_core.graph import Graph;"
        f"graph = Graph.load({document(gate('g', approval_schema={'type': 'object'}))});"
        "assert graph.hash and graph.plan.walk;"
        "assert not {'pydantic', 'jsonschema'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_chart_shows_progress_and_keeps_text_as_text():
    awkward = 'x"]\n<b>%%{init}%%`'
    graph = Graph.parse(
        document(gate("end"), call("c", name=awkward), each("m", document(call("w"))))
        | {"edges": [{"from": "end", "to": "c", "label": "rejected"}]}
    )
    chart = to_mermaid(
        graph, {"nodes": [{"node": "end", "state": "exited", "outcome": "rejected"}]}
    )
    assert chart.splitlines()[:9] == [
        "flowchart TD",
        '    n0{{"end<br/>gate<br/>rejected"}}:::diverted',
        '    n1["x#34;#93;#92;u000a#60;b#62;#37;#37;#123;init#125;#37;#37;#96;<br/>tool echo"]',
        '    n2[["m<br/>map over #36;"]]',
        '    subgraph n2_body ["body of m"]',
        '        n3["w<br/>tool echo"]',
        "    end",
        "    n2 -.- n2_body",
        '    n0 -.->|"rejected"| n1',
    ]


def long_line():
    nodes = [{"kind": "tool", "payload": {"tool": "t", "id": f"n{i}"}} for i in range(200)]
    edges = [{"to": f"n{i + 1}", "from": f"n{i}", "label": None} for i in range(199)]
    return {"concurrency": 2, "edges": edges, "nodes": nodes, "schema_version": 1}


def test_a_large_document_is_normalised_like_a_small_one():
    whole = Document.model_validate(long_line()).model_dump(by_alias=True, exclude_none=True)
    assert json.dumps(Graph.parse(long_line()).to_dict()) == json.dumps(whole)


def test_a_mistake_deep_in_a_large_document_is_placed():
    written = long_line()
    written["nodes"][150]["payload"]["tool"] = 7
    with pytest.raises(InvalidGraph, match=r"nodes\[150\]\.payload\.tool \(node `n150`\)"):
        Graph.parse(written)


def test_parsing_leaves_the_garbage_collector_on():
    class Watched(dict):
        def get(self, *args):
            seen.add(gc.isenabled())
            return super().get(*args)

    seen = set()
    Graph.parse(Watched(long_line()))
    assert seen == {True}

"""Bad input gets one line that names the place and the cause, and nothing is written."""

import pytest

RUN = "graph run refund.graph.json"
FILES = {
    "comma.json": '{\n  "a": 1,\n}',
    "twice.json": '{"a": 1, "a": 2}',
    "partial.json": {"order_id": "A-1001", "message": ""},
    "no-tool.json": {
        "schema_version": 1,
        "nodes": [{"kind": "tool", "payload": {"id": "a", "tool": "missing"}}],
        "edges": [],
    },
    "bad.toml": "[refund_tools]\nledger = ledger.jsonl",
    "nowhere.toml": '[refund_tools]\nledger = "no/such/ledger"',
    "keyless.toml": 'model = "claude-sonnet-5-6"',
    "syntax.py": "def (",
    "unmarked.py": "def salvor_flows(): return []",
}


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("graph run absent.json", "absent.json cannot be read: No such file"),
        ("graph run comma.json", "comma.json, line 2 column 9: JSON does not allow a trailing"),
        ("graph run no-tool.json", "missing"),
        (f"{RUN} --input @twice.json", 'twice.json: duplicate key "a"'),
        (f"{RUN} --input @partial.json", "partial.json: node `send`"),
        (f"{RUN} --input question.json", "write @ before a file's name"),
        (f"{RUN} --input @question.json --config bad.toml", "bad.toml, line 2 column 10"),
        (f"{RUN} --input @question.json --config nowhere.toml", "REFUND_LEDGER"),
        (f"{RUN} --input @question.json --max-cost-usd nan", "max_cost_usd must be a number"),
        (f"{RUN} --input @question.json --store nosuch://x", "nosuch:// is not offered"),
        ("run --agent nobody --input 1", "support-triage"),
        ("run --agent keyless.toml --input 1", "ANTHROPIC_API_KEY"),
        ("run --agent chat --input 1 --after r --plugin desk.py", "no store at salvor.db"),
        ("run --flow doubled --input true --plugin desk.py", "--input: the input of flow"),
        ("run --flow nobody --store jsonl://runs", 'no flow "nobody"'),
        ("run --fixture absent", "absent/agent.toml"),
        ("list --plugin syntax.py", "syntax.py could not be loaded: SyntaxError"),
        ("run --flow f --plugin unmarked.py", "decorate it with @hookimpl"),
        ("list --app absent:make", "there is no module absent"),
        ("list --app desk:absent", "desk has no `absent`"),
        ("history r", "no store at salvor.db"),
        ("resume r --store jsonl://runs", "no store at jsonl://runs"),
        ("check --app desk:unopened", "does not exist yet"),
        ("replay partial.json", "partial.json is not a list of events"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(salvor, command, expected):
    for name, content in FILES.items():
        salvor.write(name, content)
    assert expected in salvor.refusal(*command.split())


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("histroy r", "Did you mean `history`?"),
        ("run --agent a --flow b", "Give one of"),
        ("resolve r", "either --output or --not-performed"),
        ("fork r --at 1 --from-node a", "either --from-node or --at"),
        ("list --label desk", "KEY=VALUE"),
        ("list --status lost", "budget-exceeded"),
        ("--store other.db list --app desk:unopened", "--store cannot be combined with --app"),
    ],
)
def test_misuse_exits_2(salvor, command, expected):
    assert expected in salvor.refusal(*command.split(), code=2)


def test_listing_a_store_that_does_not_exist_is_empty_and_makes_none(salvor):
    assert salvor.json("list") == salvor.json("waits") == []
    assert not list(salvor.folder.glob("salvor.db*"))


def test_input_without_end_is_refused_at_the_limit(salvor):
    assert "64 MB" in salvor.refusal(*RUN.split(), "--input", "@/dev/zero")


@pytest.mark.parametrize("verb", ["list", "waits"])
def test_a_log_without_its_store_is_mentioned(salvor, tmp_path, verb):
    (tmp_path / "gone.db-wal").write_bytes(bytes(4096))
    assert "gone.db-wal" in salvor(verb, "--store", tmp_path / "gone.db", code=1).stderr
    assert not (tmp_path / "gone.db").exists()

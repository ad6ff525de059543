import json
import subprocess
import sys

from salvor_core import Agent, Pricing, Runtime, flow, hash_value
from salvor_core.runtime import run_uuid
from salvor_core.testing import ScriptedModel

DESK = ("--plugin", "desk.py")


def test_list_filters_and_keeps_the_last_runs(salvor, ticket):
    for run_id in "ab":
        salvor("run", "--agent", "chat", "--input", '"Hi"', "--run-id", run_id, *DESK)
    names = {run_uuid(name): name for name in ("ticket", "a", "b")}

    def listed(*flags):
        return [names[run["run"]] for run in salvor.json("list", *flags)]

    assert listed("--limit", 2) == ["a", "b"]
    assert listed("--status", "suspended", "--status", "budget_exceeded") == ["ticket"]
    assert listed("--group", "terminal", "--limit", 1) == ["b"]
    assert (
        listed("--agent", "GRAPH RUN", "--limit", 1) == listed("--label", "desk=eu") == ["ticket"]
    )
    header, *rows = salvor("list").stdout.splitlines()
    assert header.split()[:7] == ["RUN", "ID", "STATUS", "EVENTS", "STARTED", "LAST", "ACTIVITY"]
    assert [names[row.split()[0]] for row in rows] == ["ticket", "a", "b"]
    assert rows[1][header.index("TOKENS") :].startswith("15 ")


def test_a_saved_history_replays_like_its_run(salvor, ticket):
    salvor.write("saved.json", salvor("history", "ticket", "--json").stdout)
    state = salvor.json("replay", "ticket")
    assert salvor.json("replay", "saved.json") == state
    assert state["waits"] == salvor.json("waits") != []
    lines = salvor("replay", "saved.json").stdout.splitlines()
    assert [line.split(":")[0] for line in lines[:4]] == ["status", "next seq", "usage", "pending"]
    events = json.loads((salvor.folder / "saved.json").read_text())
    gap = salvor.write("gap.json", events[:3] + events[4:])
    assert "gap.json: The log is malformed at event 4" in salvor.refusal("replay", gap)


def test_the_reference_s_logs_replay_to_their_expected_states(salvor, spec):
    logs = sorted((spec / "fixtures" / "logs").glob("*.json"))
    assert logs
    for log in logs:
        folds = (spec / "fixtures" / "expected" / f"{log.stem}.jsonl").read_text().splitlines()
        expected, found = json.loads(folds[-1]), salvor.json("replay", log)
        assert found["status"].pop("state").title().replace("_", "") == expected["status"].pop(
            "kind"
        )
        assert all(found[key] == expected[key] for key in ("status", "next_seq", "usage"))


def test_a_model_request_is_rebuilt_to_its_recorded_hash(salvor, ticket):
    events = [envelope["event"] for envelope in salvor.json("history", "ticket")]
    intent = [event["payload"] for event in events if event["kind"] == "ModelCallRequested"][1]
    assert hash_value(salvor.json("request", "ticket", intent["seq"])) == intent["request_hash"]
    assert "not a model request" in salvor.refusal("request", "ticket", 0)


def test_a_parked_run_shows_its_items_waits_and_progress(salvor, ticket):
    assert [i["output"]["item"] for i in salvor.json("items", "ticket")] == ["lamp", "mug", "vase"]
    assert '"item":"vase"' in salvor("items", "ticket").stdout
    assert "Send this reply?" in salvor("waits", "ticket").stdout
    assert "3 of 3 items" in salvor("graph", "draw", "ticket").stdout
    assert salvor("graph", "draw", "refund.graph.json").stdout.startswith("flowchart TD\n")


def test_validate_reports_every_finding(salvor):
    assert salvor("graph", "validate", "refund.graph.json").stdout.startswith(
        "graph ok: 7 node(s), 6 edge(s)\nentry: "
    )
    document = json.loads((salvor.folder / "refund.graph.json").read_text())
    document["edges"] += [{"from": "send", "to": "nowhere"}, {"from": "send", "to": "elsewhere"}]
    bad = salvor.write("bad.json", document)
    assert salvor("graph", "validate", bad, code=1).stderr.count("salvor: bad.json: ") == 2
    assert len(salvor.json("graph", "validate", bad, code=1)["errors"]) == 2
    assert "nodes" in salvor.json("graph", "schema")["properties"]


def test_agent_files_are_each_checked_and_hashed(salvor):
    good = salvor.write("good.toml", 'model = "claude-sonnet-5-6"\ntools = ["find_order"]')
    bad = salvor.write("bad.toml", 'modle = "claude-sonnet-5-6"')
    digest = salvor("agent", "hash", good).stdout.strip()
    both = salvor("agent", "hash", bad, good, code=1)
    assert both.stdout == f"good.toml: {digest}\n" and "bad.toml" in both.stderr
    assert digest in salvor("agent", "validate", good).stdout
    assert "hash" not in salvor.json("agent", "validate", good, "--no-connect")[0]


def test_installed_agents_and_tools_are_listed_with_their_packages(salvor):
    agents = {agent["name"]: agent for agent in salvor.json("agent", "list")}
    assert agents["support-triage"]["hash"] in (salvor.folder / "refund.graph.json").read_text()
    rows = [line.split()[:3] for line in salvor("tool", "list").stdout.splitlines()]
    assert ["refund_item", "write", "salvor-refund-tools"] in rows


def test_values_come_back_exactly_and_cannot_drive_a_terminal(salvor):
    text = '{"text": "é \\u001b[2J \\u009b \\u202e \\u007f", "long": 1' + "0" * 5000 + "}"
    flags = ("--input", "@-", "--run-id", "r", "--json", *DESK)
    run = salvor("run", "--flow", "same", *flags, stdin=text)
    assert json.loads(run.stdout, parse_int=str)["status"]["output"] == json.loads(
        text, parse_int=str
    )
    question = json.dumps(["\x1b]0;title\x07\nsalvor abandon r"])
    parked = salvor("run", "--flow", "ask_each", "--input", question, *DESK)
    assert "\nsalvor abandon" not in parked.stdout
    for result in (run, parked, salvor("history", "r", "--json"), salvor("waits")):
        assert (result.stdout + result.stderr).replace("\n", "").isprintable()


def test_the_completion_script_completes_verbs_in_bash(salvor):
    script = 'eval "$(salvor completions bash)"; COMP_WORDS=(salvor graph va); COMP_CWORD=2'
    result = salvor.paste(script + '; _salvor_completion salvor; echo "${COMPREPLY[@]}"')
    assert result.stdout == "validate\n"


def test_there_is_a_completion_script_for_elvish(salvor):
    script = salvor.paste("salvor completions elvish").stdout
    assert "set edit:completion:arg-completer[salvor]" in script


def test_a_simple_command_loads_no_heavy_library(salvor, ticket):
    command = [sys.executable, "-X", "importtime", "-m", "salvor_core", "list"]
    result = subprocess.run(
        command, cwd=salvor.folder, env=salvor.env, capture_output=True, text=True
    )
    loaded = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "click" in loaded and result.returncode == 0
    assert not loaded & {"rich", "pydantic", "jsonschema", "httpx", "mcp", "fastapi", "psycopg"}


async def test_a_total_says_when_it_leaves_out_calls_with_no_price(salvor):
    free = Agent("unlisted", client=ScriptedModel(["Hi"]))
    priced = Agent("unlisted", client=ScriptedModel(["Hi"]), pricing=Pricing(1000, 1000))

    @flow
    async def both(ctx, text):
        return [await ctx.run(free, text), await ctx.run(priced, text)]

    async with Runtime.open(salvor.folder / "salvor.db") as runtime:
        runs = [await runtime.start(program, "Hi") for program in (free, priced, both)]
    assert [run.unpriced_calls for run in runs] == [1, 0, 1]
    header, *rows = salvor("list").stdout.splitlines()
    costs = ["unpriced", "$0.0150", "$0.0150+"]
    assert [row[header.index("COST") :].split()[0] for row in rows] == costs
    assert salvor("replay", runs[2].id).stdout.splitlines()[2].endswith(costs[2])


def test_history_shows_where_a_tool_raised(salvor):
    salvor.write("declined", "")
    salvor("run", "--flow", "pay_twice", "--run-id", "r", *DESK, code=1)
    lines = salvor("history", "r").stdout.splitlines()
    assert lines[3] == "        Traceback (most recent call last):"
    assert "desk.py" in lines[4] and lines[4].endswith("in pay")


FAMILY = """
from salvor_core import flow, hookimpl

@flow
async def child(ctx):
    return await ctx.ask("Go on?")

@flow
async def main(ctx):
    return await ctx.join(await ctx.start(child))

@hookimpl
def salvor_flows():
    return [main]
"""


def test_a_parent_and_its_child_name_each_other(salvor):
    (salvor.folder / "family.py").write_text(FAMILY)
    plugin, parent = ("--plugin", "family.py"), run_uuid("p")
    started = salvor("run", "--flow", "main", "--run-id", "p", *plugin)
    [child] = (row["run"] for row in salvor.json("list", "--parent", "p"))
    assert f"waits {child}" in started.stdout
    assert f"child run {child}" in salvor("history", "p").stdout
    assert f"child of run {parent}" in salvor("history", child).stdout
    _, first, second = salvor("list").stdout.splitlines()
    assert "1 (1 open)" in first and parent in second
    salvor("resume", child, "--input", '"yes"', *plugin)
    assert [row["status"]["state"] for row in salvor.json("list")] == ["completed"] * 2

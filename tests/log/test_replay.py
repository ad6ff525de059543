import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from log_samples import log, step

from salvor_core.log import (
    EVENT_FIELDS,
    HEADS,
    NOTES,
    TERMINALS,
    Cursor,
    Divergence,
    MalformedLog,
    RunState,
    State,
    check_log,
    project_graph,
)

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)
LANES = ["", "0.0", "0.1", "0.1/0.0"]


def changed(events, **attributes):
    for name, value in attributes.items():
        setattr(events[-1], name, value)
    return events


@pytest.mark.parametrize(
    ("rule", "events"),
    [
        ("NonContiguousSeq", changed(log("NowObserved"), seq=2)),
        ("ExpectedRunStarted", changed(log(), kind="NowObserved")),
        ("RunIdMismatch", changed(log("NowObserved"), run_id="other")),
        ("DuplicateRunStarted", log("GraphRunStarted")),
        ("AfterTerminal", log("RunCompleted", "NowObserved")),
        ("AfterTerminal", log("RunFailed", "WriteResolved")),
        ("ExpectedCompletion", log("ToolCallRequested", "NowObserved")),
        ("ExpectedCompletion", log("ToolCallRequested", "ModelCallCompleted")),
        ("MiscorrelatedCompletion", log("ToolCallRequested", step("ToolCallCompleted", seq=0))),
        ("UncorrelatedCompletion", log("ToolCallCompleted")),
        ("UncorrelatedCompletion", log("ToolCallRequested", step("ToolCallCompleted", "0.0"))),
        ("IntentSeqMismatch", log(step("ModelCallRequested", seq=7))),
    ],
)
def test_an_illegal_event_is_refused_by_the_name_of_its_rule(rule, events):
    with pytest.raises(MalformedLog) as caught:
        check_log(events)
    assert (caught.value.rule, caught.value.position) == (rule, events[-1].seq)


def test_an_abandoned_write_can_still_be_resolved():
    events = log("ToolCallRequested", "ToolCallInDoubt", "RunAbandoned", "WriteResolved")
    assert check_log(events[:-1]).open_writes() == [events[1]]
    assert check_log(events).open_writes() == []
    assert check_log(events).status() is State.ABANDONED


# What a lane may be left doing, in the order in which each decides the run's state.
ENDINGS = [
    (State.NEEDS_RECONCILIATION, "ToolCallRequested", {}),
    (State.AWAITING_MODEL, "ModelCallRequested", {}),
    (State.AWAITING_TOOL, "ToolCallRequested", {"effect": "read"}),
    (State.RUNNING, "NowObserved", {}),
    (State.BUDGET_EXCEEDED, "BudgetExceeded", {}),
    (State.SUSPENDED, "Suspended", {}),
    (State.SLEEPING, "Suspended", {"kind": "timer"}),
    (State.RUNNING, "LaneFinished", {}),
]


@seeded
@given(st.lists(st.integers(0, len(ENDINGS) - 1), min_size=1, max_size=4), st.randoms())
def test_the_state_across_lanes_does_not_depend_on_how_they_interleave(endings, random):
    lanes = []
    for index, ending in enumerate(endings):
        lane, (_, kind, fields) = f"0.{index}", ENDINGS[ending]
        work = ("LaneStarted", "ModelCallRequested", "ModelCallCompleted", "Suspended", "Resumed")
        lanes.append([*(step(done, lane) for done in work), step(kind, lane, **fields)])
    turns = [steps for steps in lanes for _ in steps]
    random.shuffle(turns)
    state = check_log(log("LanesOpened", *(steps.pop(0) for steps in turns)))
    assert state.status() is ENDINGS[min(endings)][0]
    assert state.input_tokens == 3 * len(endings)
    assert len(state.waits) == sum(ending in (4, 5, 6) for ending in endings)


@seeded
@given(st.lists(st.tuples(st.sampled_from([*EVENT_FIELDS]), st.sampled_from(LANES)), max_size=30))
def test_any_prefix_of_any_events_can_be_folded_and_projected(steps):
    events, state = log(*(step(*pair) for pair in steps)), RunState()
    for length, event in enumerate(events, 1):
        state.apply(event)
        assert state.to_dict()["next_seq"] == length
        ended = any(e.kind in TERMINALS for e in events[:length])
        assert state.status().terminal == (ended or state.custody == "moved")
        assert len(project_graph(events[:length])["nodes"]) <= 1


def test_a_write_under_a_live_driver_is_in_doubt_only_once_marked():
    events = log("ToolCallRequested", "ToolCallInDoubt", "ToolCallNotPerformed")
    assert [RunState(events[:n]).status(driven=True) for n in (2, 3, 4)] == [
        "awaiting_tool",
        "needs_reconciliation",
        "running",
    ]


def test_a_doubt_ends_with_its_call_whatever_the_effect():
    events = log(step("ToolCallRequested", effect="read"), "ToolCallInDoubt", "ToolCallCompleted")
    assert RunState(events).status() is State.RUNNING


def test_a_sleeping_run_wakes_at_its_earliest_timer():
    early, late = "2030-01-01T00:00:00Z", "2030-01-01T00:00:00.5Z"
    timers = [
        step("Suspended", f"0.{n}", kind="timer", deadline=t) for n, t in enumerate([late, early])
    ]
    assert RunState(log(*timers)).status_fields() == {"wake_at": early}


def test_lanes_that_share_a_budget_wait_are_released_together():
    events = log(
        step("BudgetExceeded", "0.0"),
        step("BudgetAwaited", "0.1", wait=1),
        step("Resumed", "0.0"),
        step("Suspended", "0.0"),
    )
    assert RunState(events[:3]).status() is State.BUDGET_EXCEEDED
    assert RunState(events).status() is State.RUNNING


@seeded
@given(st.lists(st.sampled_from(sorted(EVENT_FIELDS.keys() - HEADS - TERMINALS)), max_size=12))
def test_the_cursor_hands_back_all_but_notes_and_a_divergence_moves_nothing(kinds):
    events = log(*kinds)
    cursor = Cursor(events)
    for event in (event for event in events if event.kind not in NOTES):
        with pytest.raises(Divergence) as caught:
            cursor.take("RunCompleted", {})
        assert caught.value.position == event.seq
        assert cursor.take(event.kind, event.payload) is event
    assert cursor.next is None


def test_a_divergence_shows_both_sides_where_they_differ():
    cursor = Cursor(log(step("ToolCallRequested", tool="pay", input=["x" * 500, 1])))
    cursor.take("RunStarted", {})
    with pytest.raises(Divergence, match=r'event 1: .*"pay" with input …x+",1\] .* …x+",1\.0\]'):
        cursor.take("ToolCallRequested", {"tool": "pay", "input": ["x" * 500, 1.0]})


def test_an_intent_must_be_followed_by_its_own_outcome():
    cursor = Cursor(log("ToolCallRequested", "ModelCallCompleted"))
    cursor.take("RunStarted", {})
    with pytest.raises(MalformedLog, match="at event 2"):
        cursor.take_outcome(cursor.take("ToolCallRequested", {}))


@pytest.mark.parametrize(
    "events",
    [
        changed(log("NowObserved"), seq=2),
        changed(log("NowObserved"), run_id="other"),
        changed(log(), kind="NowObserved"),
        log("RunStarted"),
        log("RunCompleted", "NowObserved"),
    ],
)
def test_the_cursor_refuses_a_malformed_log(events):
    with pytest.raises(MalformedLog):
        Cursor(events)


def test_the_projection_follows_the_top_level_nodes():
    events = log(
        step("NodeEntered", node="route"),
        step("BranchTaken", node="route", case="big"),
        step("NodeExited", node="route", outcome=None),
        step("NodeSkipped", node="small", reason="no"),
        step("FoldIterationStarted", node="refine"),
        step("FoldIterationJoined", node="refine"),
        step("FoldConverged", node="refine", reason="good"),
        step("NodeEntered", node="each"),
        step("MapFannedOut", node="each", items=[7]),
        step("MapIterationStarted", "0.0", node="each", child_run="c"),
        step("NodeEntered", "0.0", node="inner", scope="each[0]"),
        step("LaneFinished", "0.0"),
    )
    fold = {
        "iterations": [{"index": 0, "joined": True}],
        "converged": {"winner_index": 0, "reason": "good"},
    }
    iteration = {"index": 0, "child_run": "c", "joined": False, "finished": True}
    assert project_graph(events) == {
        "graph_hash": None,
        "current_node": "each",
        "nodes": [
            {"node": "route", "state": "exited", "branch_case": "big"},
            {"node": "small", "state": "skipped", "reason": "no"},
            {"node": "refine", "state": "entered", "fold": fold},
            {"node": "each", "state": "entered", "map": {"items": [7], "iterations": [iteration]}},
        ],
    }


def test_a_second_fan_out_replaces_the_first():
    events = log(*["MapFannedOut", "MapIterationStarted"] * 2, "MapIterationJoined")
    [node] = project_graph(events)["nodes"]
    assert node["map"]["iterations"] == [{"index": 0, "child_run": "x", "joined": True}]

import pytest
from log_samples import log, step

from salvor_core import Failure, SalvorError, Suspend, event_detail, event_kind
from salvor_core.log import (
    EVENT_FIELDS,
    Cursor,
    Event,
    MalformedLog,
    RunState,
    check_log,
    decode_output,
    encode_failure,
    encode_output,
    encode_suspension,
    format_time,
    history_line,
    ordered_json,
    parse_time,
    project_graph,
    renumber,
)


@pytest.mark.parametrize("kind", EVENT_FIELDS)
def test_every_kind_round_trips_and_has_a_printable_line(kind):
    text = {name: "\x1b\n" for name, value in step(kind)[2].items() if value == "x"}
    event = log(step(kind, "0.1", **text))[1]
    assert Event.from_json(event.to_json()).payload == event.payload
    assert Event.from_json(event.to_json()).lane == "0.1"
    assert event_kind(event.to_dict()) == kind
    assert event_detail(event) and history_line(event).isprintable()


def test_a_value_at_the_limits_survives_inside_its_envelope():
    value = 10**5000
    for _ in range(128):
        value = [value]
    event = log(step("RunCompleted", output=value))[1]
    assert Event.from_json(event.to_json()).payload == {"output": value}


def test_unknown_keys_and_null_options_are_ignored_but_an_unknown_kind_is_not():
    envelope = log()[0].to_dict() | {"extra": 1}
    envelope["event"] = {"kind": "RunAbandoned", "payload": {"reason": None, "extra": 1}}
    assert Event.from_dict(envelope).payload == {}
    envelope["event"]["kind"] = "RunPaused"
    with pytest.raises(MalformedLog, match="RunPaused"):
        Event.from_dict(envelope)


@pytest.mark.parametrize("version", [2, True, None])
def test_another_schema_version_is_refused(version):
    with pytest.raises(MalformedLog) as caught:
        Event.from_dict(log()[0].to_dict() | {"schema_version": version})
    assert caught.value.rule == "BadSchemaVersion"


@pytest.mark.parametrize(
    ("kind", "field", "value"),
    [
        ("Suspended", "after", "a run"),
        ("RunStarted", "after", 3),
        ("NodeEntered", "scope", 1),
        ("WriteResolved", "performed", "no"),
        ("LanesOpened", "count", True),
        ("ToolCallRequested", "idempotency_key", 1),
    ],
)
def test_a_field_from_outside_must_have_the_type_that_its_kind_declares(kind, field, value):
    with pytest.raises(MalformedLog, match=f"its `{field}`"):
        Event.from_dict(log(step(kind, **{field: value}))[1].to_dict())


ODD_VALUES = [
    *(None, True, -1, 10**5000, 1.5, "", "timer", "budget", "a/" * 2000, [[]], {}),
    *("0001-01-01T00:00:00+23:00", {"kind": 10**5000, "limit": [], "seq": {}, "tool": 1}),
]


@pytest.mark.parametrize("kind", EVENT_FIELDS)
def test_an_envelope_with_any_odd_field_is_refused_or_can_be_folded_and_shown(kind):
    *before, sample = log("ToolCallRequested", "ToolCallCompleted", kind)
    fields = [*EVENT_FIELDS[kind], "recorded_at", "lane", "event", "run_id", "schema_version"]
    refused = 0
    for field in fields:
        for value in ODD_VALUES:
            envelope = sample.to_dict()
            part = envelope["event"]["payload"] if field in EVENT_FIELDS[kind] else envelope
            part[field] = value
            try:
                events = [*before, Event.from_dict(envelope)]
                ordered_json([RunState(events).to_dict(), project_graph(events)])
                assert history_line(events[-1]).isprintable()
                check_log(events)
                Cursor(events)
            except SalvorError:
                refused += 1
    assert refused


@pytest.mark.parametrize("fraction", ["", ".1", ".12", ".000000001", ".123456789"])
def test_timestamps_keep_nanoseconds_and_drop_trailing_zeros(fraction):
    assert format_time(parse_time(f"2026-07-09T12:00:10{fraction}Z")) == (
        f"2026-07-09T12:00:10{fraction}Z"
    )
    assert format_time(parse_time("2026-07-09T14:00:00.500+02:00")) == "2026-07-09T12:00:00.5Z"


def test_sentinels_have_the_shape_of_the_reference():
    failure, suspension = Failure("handler", "no", 3), Suspend("why", {})
    assert ordered_json(encode_failure(failure)) == (
        '{"__salvor_error":{"attempts":3,"is_error":true,"kind":"handler","message":"no"}}'
    )
    assert ordered_json(encode_suspension(suspension)) == (
        '{"__salvor_suspend":{"input_schema":{},"reason":"why"}}'
    )
    assert decode_output(encode_failure(failure)) == failure
    assert decode_output(encode_suspension(suspension)) == suspension


def test_output_that_looks_like_a_sentinel_comes_back_as_output():
    lookalike = encode_failure(Failure("handler", "no"))
    for output in (lookalike, encode_suspension(Suspend("why")), encode_output(lookalike), [1]):
        assert decode_output(encode_output(output)) == output


@pytest.mark.parametrize(
    "recorded",
    [
        {"__salvor_error": {"kind": "other", "message": "", "attempts": 1}},
        {"__salvor_error": {"kind": "handler", "message": "", "attempts": True}},
        {"__salvor_error": {"kind": "handler", "message": "", "attempts": 2**32}},
        {"__salvor_suspend": {"reason": 1, "input_schema": {}}},
        {"__salvor_suspend": {"reason": "", "input_schema": {}}, "more": 1},
    ],
)
def test_an_ill_formed_sentinel_is_plain_output(recorded):
    assert decode_output(recorded) == recorded


def test_renumbering_moves_references_to_moved_events_only():
    events = log("Suspended", step("Resumed", wait=1), "ToolCallRequested", "ToolCallCompleted")[2:]
    renumber(events, 3)
    assert [event.seq for event in events] == [3, 4, 5]
    assert [events[0].payload["wait"], *(e.payload["seq"] for e in events[1:])] == [1, 4, 4]

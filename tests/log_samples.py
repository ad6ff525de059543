"""Hand-made logs for the tests of the pure layers."""

from salvor_core.log import EVENT_FIELDS, Event

RUN = "00000000-0000-4000-8000-000000000001"
START = 1_783_598_400 * 10**9

_SAMPLES = {
    "format": 2,
    **dict.fromkeys(
        ("seq", "index", "winner_index", "wait", "count", "after", "account", "signal"), 0
    ),
    **dict.fromkeys(("observed", "cost_usd", "reserved_usd", "worst_case_usd"), 0.5),
    **dict.fromkeys(("now", "deadline"), "2030-01-01T00:00:00Z"),
    **dict.fromkeys(("after_events", "value", "max_tokens", "max_response_tokens", "limit"), 7),
    **dict.fromkeys(
        ("room", "cleared", "excerpt", "summarised", "portion", "generation", "groups"), 7
    ),
    **{name: [] for name in ("messages", "kept", "places")},
    **dict.fromkeys(("claimed", "performed", "raised", "redone"), True),
    **dict.fromkeys(("retryable", "retrying", "unpriced", "rewritten", "interrupts"), True),
    "approvals": {"pay": "always"},
    **{name: {} for name in ("definitions", "pricing", "settings", "carried")},
    **{name: {} for name in ("spent", "wanted", "allowance")},
    "report": {"number": 1, "spent": {}, "held": {}},
    "grant": {"number": 1, "granted": True, "room": {}},
    "number": 1,
    "granted": True,
    "accounts": [],
    "effect": "write",
    "labels": {"desk": "eu"},
    "usage": {"input_tokens": 3, "output_tokens": 2},
    "budget": {"kind": "steps", "limit": 1.0},
    "deduplicated_from": {"run_id": RUN, "seq": 1},
    "unresolved_write": {"seq": 1, "tool": "x"},
    "forked_from": {"run_id": RUN},
}
_RARE = {"scope", "fails", "kind", "after", "signal", "unresolved_write", "text", "purpose"}


def step(kind, lane="", /, **fields):
    """An event with a sample in each field that is not given."""
    samples = {name: _SAMPLES.get(name, "x") for name in EVENT_FIELDS[kind] if name not in _RARE}
    if kind in ("BudgetReported", "BudgetGranted"):  # Other kinds use these names for other things.
        samples |= {name: {} for name in ("held", "room") if name in samples}
    return kind, lane, samples | fields, "seq" in fields


def log(*steps):
    """A head and these events. Intents and outcomes get their `seq` unless it is given."""
    events, intents = [], {}
    for seq, given in enumerate(("RunStarted", *steps)):
        kind, lane, payload, has_seq = step(given) if isinstance(given, str) else given
        if kind.endswith("Requested"):
            intents[lane] = seq
        if "seq" in payload and not has_seq:
            payload = payload | {"seq": intents.get(lane, 0)}
        events.append(Event(RUN, seq, START + seq, kind, payload, lane))
    return events

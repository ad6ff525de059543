import random

import pytest
from log_samples import RUN, START, log, step

from salvor_core.log import GENESIS, TamperEvident, chain_hash, pack, seal, unpack, unseal

EVENTS = log(
    step("ToolCallRequested", "0.1", input=2**80),
    step("ToolCallCompleted", "0.1"),
    "NowObserved",
    "RunCompleted",
)


def stored():
    records, previous = [], GENESIS
    for commit in (EVENTS[:2], EVENTS[2:3], EVENTS[3:]):
        records.append((commit[0].seq, seal(commit, previous)))
        previous = records[-1][1][:32]
    return records


def rechained(body):
    return [(0, chain_hash(GENESIS, RUN, 0, body) + body)]


def test_records_read_back_whole_or_from_a_position():
    records = stored()
    assert unseal(RUN, records) == (EVENTS, records[-1][1][:32])
    assert unseal(RUN, records[1:], 2, records[0][1][:32])[0] == EVENTS[2:]


@pytest.mark.parametrize("size", [0, 3000, 2**20 - 2, 2**20 - 1])
def test_values_of_any_size_are_packed(size):
    text = random.Random(1).randbytes(size).hex()[:size]
    assert unpack(pack(text)) == text


def test_a_change_to_any_byte_is_evident_and_located():
    for index, (seq, record) in enumerate(stored()):
        for at in range(len(record)):
            records = stored()
            records[index] = seq, record[:at] + bytes([record[at] ^ 1]) + record[at + 1 :]
            with pytest.raises(TamperEvident) as caught:
                unseal(RUN, records)
            assert caught.value.seq == seq


def test_a_record_that_is_missing_moved_or_from_another_run_is_evident():
    first, second, third = stored()
    for run_id, records in [
        (RUN, [first, third]),
        (RUN, [first, (second[0], third[1])]),
        (RUN, [first, second, second]),
        ("other", [first]),
    ]:
        with pytest.raises(TamperEvident):
            unseal(run_id, records)


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"\x02[]",
        b"\x01garbage",
        b"\x00" + b"[" * 100_000,
        pack(5),
        pack([]),
        pack([START, ["RunPaused", 0, {}]]),
        pack([START, [[], 0, {}]]),
        pack([START, ["RunCompleted", 0, {}]]),
        pack([START, ["LaneStarted", 0, []]]),
        pack([START, ["LaneStarted", 0, {}, 7]]),
        pack([START, ["LaneStarted", 0, {}, "0.1", "more"]]),
        pack(["a", ["LaneStarted", "b", {}]]),
        pack([10**400, ["LaneStarted", 0.5, {}]]),
    ],
    ids=lambda body: body[:8].hex(),
)
def test_a_well_chained_record_that_cannot_be_read_is_evident(body):
    with pytest.raises(TamperEvident, match="cannot be read"):
        unseal(RUN, rechained(body))


def test_random_damage_under_a_recomputed_hash_never_crashes_the_reader():
    rng, refused = random.Random(1), 0
    for _ in range(3000):
        body = bytearray(seal(EVENTS, GENESIS)[32:])
        body[rng.randrange(len(body))] = rng.randrange(256)
        try:
            events, _ = unseal(RUN, rechained(bytes(body)))
        except TamperEvident:
            refused += 1
        else:
            assert [event.seq for event in events] == list(range(len(events)))
    assert refused

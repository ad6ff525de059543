"""The stored form of a log: one record for each commit, chained by hash.

A record is a 32-byte chain hash and then a packed JSON array: the time of its first event,
followed by `[kind, nanoseconds since then, payload]` for each event, with the lane last if it has
one. Packed data starts with a byte that says how: 0 is plain, 1 is raw deflate over `_DICTIONARY`.

A record that also holds a checkpoint has 2 there, then `_HEADER`, the packed events and the packed
checkpoint. So a checkpoint is no event, and a reader of the whole log only hashes it.
"""

import struct
import zlib
from collections.abc import Iterable, Sequence
from hashlib import sha256

from ..values import Json, SalvorError, brief_json, decode, serialize_recorded
from .compaction import CompactLog
from .events import REQUIRED_FIELDS, ROOT_LANE, AnyEvent, Event

GENESIS = bytes(32)

_PLAIN, _DEFLATED, _WITH_CHECKPOINT = b"\x00", b"\x01", b"\x02"
# That byte, the hash before this record, the position of the last checkpoint, the events' size.
_HEADER = struct.Struct("<c32sQI")
_WORTH_DEFLATING = 2**20  # Deflating a larger value costs more time than writing it.
_MAX_DEFLATED = 2**28  # A long list of small events repeats itself, so it pays even at this size.
_UNREADABLE = (
    ValueError,
    TypeError,
    AttributeError,
    OverflowError,
    RecursionError,
    zlib.error,
    struct.error,
)

# Part of the stored format: a new dictionary needs a new leading byte.
_DICTIONARY = (
    b'["GraphRunStarted",0,{"graph_hash":"sha256:","input":["RunCompleted",["MapIterationJoined",'
    b'["LaneFinished",["LaneStarted",{},"0.["MapIterationStarted",{"child_run":"sha256:","index":'
    b'["NowObserved",{"now":"20["ModelCallRequested",{"model":"","request_hash":"sha256:'
    b'["ModelCallCompleted",0,{"cost_usd":0.0,"response":{"content":[{"text":"","type":"text"},'
    b'{"id":"toolu_","input":{},"name":"","type":"tool_use"}],"id":"msg_","model":"claude-",'
    b'"role":"assistant","stop_reason":"tool_use","stop_sequence":null,"usage":{'
    b'"cache_creation_input_tokens":null,"cache_read_input_tokens":null,"input_tokens":'
    b',"output_tokens":}},"seq":,"usage":{"input_tokens":"effect":"read","idempotency_key":null,'
    b',["ToolCallCompleted",0,{"output":{"},"seq":}],["NodeExited",{"node":""}],["NodeEntered",'
    b'{"node":""}],["ToolCallRequested",{"effect":"write","idempotency_key":"sha256:","input":{"'
    b'},"seq":,"tool":""}]]'
)


class TamperEvident(SalvorError):
    """A stored log is not what was written. `seq` is where the first bad record starts."""

    code = "tamper_evident"

    def __init__(self, run_id: str, seq: int, detail: str) -> None:
        super().__init__(f"The log of run {run_id} is damaged at event {seq}: {detail}.")
        self.run_id, self.seq, self.detail = run_id, seq, detail


def chain_hash(previous: bytes, run_id: str, seq: int, body: bytes) -> bytes:
    """The link that ties a record to its run, its place and all that came before it."""
    return sha256(f"salvor.chain.v1\n{previous.hex()}\n{run_id}\n{seq}\n".encode() + body).digest()


def pack(value: Json) -> bytes:
    data = serialize_recorded(value)
    repetitive = isinstance(value, list) and len(data) < 1024 * len(value)
    if len(data) > (_MAX_DEFLATED if repetitive else _WORTH_DEFLATING):
        return _PLAIN + data
    # A small window and hash table are quicker to set up, which is most of a small record's cost.
    window, memory = (-12, 4) if len(data) < 3000 else (-15, 8)
    # For the smallest, a code table of their own saves little and doubles the time to read them.
    strategy = zlib.Z_FIXED if len(data) < 1000 else zlib.Z_DEFAULT_STRATEGY
    deflater = zlib.compressobj(1, zlib.DEFLATED, window, memory, strategy, _DICTIONARY)
    return _DEFLATED + deflater.compress(data) + deflater.flush()


def unpack(data: bytes) -> Json:
    if data[:1] == _DEFLATED:
        return decode(zlib.decompressobj(-15, _DICTIONARY).decompress(data[1:], _MAX_DEFLATED))
    if data[:1] == _PLAIN:
        return decode(data[1:])
    raise ValueError("it is packed in a way that only a newer Salvor knows")


def seal(
    events: Sequence[Event], previous: bytes, checkpoint: bytes | None = None, earlier: int = 0
) -> bytes:
    """The record for one commit. Its first 32 bytes are the next record's `previous`."""
    first = events[0]
    rows: list[Json] = [first.at]
    for event in events:
        row = (event.kind, event.at - first.at, event.payload)
        rows.append((*row, event.lane) if event.lane else row)
    body = pack(rows)
    if checkpoint is not None:
        body = _HEADER.pack(_WITH_CHECKPOINT, previous, earlier, len(body)) + body + checkpoint
    return chain_hash(previous, first.run_id, first.seq, body) + body


def has_checkpoint(record: bytes) -> bool:
    return record[32:33] == _WITH_CHECKPOINT and len(record) > 32 + _HEADER.size


def checkpoint_before(record: bytes) -> int:
    """For a record with a checkpoint: where the one before it is, or 0."""
    return int(_HEADER.unpack_from(record, 32)[2])


def read_checkpoint(run_id: str, seq: int, record: bytes) -> CompactLog | None:
    """The log up to the end of this record. None if it has no checkpoint that can be used."""
    if not has_checkpoint(record):
        return None
    link, body = record[:32], record[32:]
    _, previous, _, size = _HEADER.unpack_from(body)
    if link != chain_hash(previous, run_id, seq, body):
        raise TamperEvident(run_id, seq, "the record that starts there was changed or moved")
    try:
        return CompactLog.from_json(run_id, unpack(body[_HEADER.size + size :]))
    except (*_UNREADABLE, KeyError) as error:
        raise TamperEvident(run_id, seq, f"its checkpoint cannot be read: {error}") from None


def unpack_events(body: bytes) -> Json:
    """The JSON array in a record, given all that follows its hash."""
    if body[:1] == _WITH_CHECKPOINT:
        body = body[_HEADER.size : _HEADER.size + _HEADER.unpack_from(body)[3]]
    return unpack(body)


def unseal(
    run_id: str, records: Iterable[tuple[int, bytes]], seq: int = 0, previous: bytes = GENESIS
) -> tuple[list[AnyEvent], bytes]:
    """Verify records that continue a chain at `seq`. Returns their events and the last hash."""
    events: list[AnyEvent] = []
    for position, record in records:
        if position != seq:
            raise TamperEvident(run_id, seq, "the record that starts there is missing")
        link, body = record[:32], record[32:]
        if link != chain_hash(previous, run_id, seq, body):
            raise TamperEvident(run_id, seq, "the record that starts there was changed or moved")
        try:
            start, *rows = unpack_events(body)
            for row in rows:
                if len(row) == 3:
                    (kind, offset, payload), lane = row, ROOT_LANE
                else:
                    kind, offset, payload, lane = row
                event = Event(run_id, seq, start + offset, kind, payload, lane)
                if (required := REQUIRED_FIELDS.get(kind)) is None:
                    raise ValueError(f"only a newer Salvor knows {brief_json(kind)} events")
                if type(payload) is not dict or not payload.keys() >= required:
                    raise ValueError(f"its {kind} event lacks a field")
                if type(event.at) is not int or type(lane) is not str:
                    raise ValueError(f"its {kind} event has a bad time or lane")
                events.append(event)
                seq += 1
        except _UNREADABLE as error:
            raise TamperEvident(run_id, seq, f"the record cannot be read: {error}") from None
        previous = link
    return events, previous

"""Events, the replay cursor, the state fold, the graph projection and the hash chain. No IO."""

from .cursor import Cursor, Divergence
from .describe import describe_usage, event_detail, event_kind, history_line
from .events import (
    CALL_NOTES,
    EVENT_FIELDS,
    FORMAT,
    HEADS,
    INTENTS,
    NOTES,
    OUTCOMES,
    ROOT_LANE,
    TERMINALS,
    Event,
    MalformedLog,
    ordered_json,
    present,
)
from .projection import project_graph
from .records import GENESIS, TamperEvident, chain_hash, pack, seal, unpack, unseal
from .renumber import renumber
from .rules import check_log, check_next
from .sentinels import (
    Failure,
    Suspend,
    decode_failure,
    decode_output,
    decode_suspension,
    encode_failure,
    encode_output,
    encode_suspension,
)
from .state import RunState, State, describe_call, is_write, parent_lane, wait_kind
from .timestamps import SECOND, format_time, from_datetime, parse_time, to_datetime

__all__ = [
    "CALL_NOTES",
    "EVENT_FIELDS",
    "FORMAT",
    "GENESIS",
    "HEADS",
    "INTENTS",
    "NOTES",
    "OUTCOMES",
    "ROOT_LANE",
    "SECOND",
    "TERMINALS",
    "Cursor",
    "Divergence",
    "Event",
    "Failure",
    "MalformedLog",
    "RunState",
    "State",
    "Suspend",
    "TamperEvident",
    "chain_hash",
    "check_log",
    "check_next",
    "decode_failure",
    "decode_output",
    "decode_suspension",
    "describe_call",
    "describe_usage",
    "encode_failure",
    "encode_output",
    "encode_suspension",
    "event_detail",
    "event_kind",
    "format_time",
    "from_datetime",
    "history_line",
    "is_write",
    "ordered_json",
    "pack",
    "parent_lane",
    "parse_time",
    "present",
    "project_graph",
    "renumber",
    "seal",
    "to_datetime",
    "unpack",
    "unseal",
    "wait_kind",
]

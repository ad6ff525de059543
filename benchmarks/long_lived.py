"""The command line and the sizes that the workloads of long-lived runs share.

park     Leave a run at an approval that follows N steps, or N turns of an agent.
resume   Answer that approval, in a process that is new to the run.
gates    One run has N open approvals. Answer some, one at a time, with a drive after each.
served   The same over HTTP, where the reply does not wait for the drive.
signals  Wake one run N times.
"""

import argparse
import gc
import statistics
import time
from collections.abc import Sequence

import common

WINDOW_TOKENS = 200_000
ANSWERS = 10


def parse(doc: str | None, workloads: Sequence[str], shapes: Sequence[str]) -> argparse.Namespace:
    parser = common.parser(doc, workloads)
    parser.add_argument("--shape", choices=shapes, default=shapes[0])
    return parser.parse_args()


def start_clock() -> float:
    """Imports leave a full garbage collection due, which would add 20 ms to some samples."""
    gc.collect()
    return time.perf_counter()


def timed_answers(gates: int) -> range:
    """Those before are given in bulk, since the cost of an answer depends on progress."""
    first = (gates - ANSWERS) // 2
    return range(first, first + ANSWERS)


def agent_reply(last_call: str | None, turns: int) -> common.Message:
    """So many calls of `lookup`, one of `publish`, and then the answer.

    It counts from the id of the last call, since the history may have been shortened.
    """
    turn = 0 if last_call is None else int(last_call.removeprefix("call-")) + 1
    reply = common.fake_model(2 * turn, turns + 1)
    if turn == turns:
        reply["tool_calls"][0]["name"] = "publish"
    return reply


def report(peer: str, args: argparse.Namespace, *times: float, **extra: object) -> None:
    common.report(peer, args, statistics.fmean(times), common.store_size(args.store), **extra)

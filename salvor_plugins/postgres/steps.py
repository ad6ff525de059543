"""The quick path for a single commit that only adds a record, sent straight through libpq.

A run on its own cannot share a round trip with others, and psycopg's cursor would cost as much time
as the server's work.
"""

import asyncio
from collections.abc import Callable
from typing import Any

from psycopg import OperationalError, errors, pq

from salvor_core.specs import Commit

from .connections import Connection

_STEP = b"SELECT salvor.append_step($1, $2, $3, $4, $5, $6, $7)"
_BINARY = [pq.Format.BINARY] * 7


async def append_step(connection: Connection, commit: Commit, driver: int) -> bool:
    """Try to make the commit. If this returns False, nothing has changed."""
    link, loop = connection.pgconn, asyncio.get_running_loop()
    numbers = (n.to_bytes(4) for n in (commit.epoch, commit.seq, commit.next_seq))
    values = [driver.to_bytes(8), *numbers, commit.run_id.encode(), commit.summary, commit.record]
    link.send_query_params(_STEP, values, param_formats=_BINARY)
    while link.flush():
        await _ready(link.socket, loop.add_writer, loop.remove_writer)
    results = []
    while True:
        while link.is_busy():
            await _ready(link.socket, loop.add_reader, loop.remove_reader)
            link.consume_input()
        if (result := link.get_result()) is None:
            break
        results.append(result)
    if results[0].status != pq.ExecStatus.TUPLES_OK:
        raise _error_in(results[0])
    if link.status != pq.ConnStatus.OK or len(results) > 1:  # The row comes before the commit.
        raise _error_in(results[-1])
    return results[0].get_value(0, 0) == b"t"


async def _ready(socket: int, watch: Callable[..., Any], unwatch: Callable[[int], Any]) -> None:
    ready = asyncio.get_running_loop().create_future()
    watch(socket, lambda: None if ready.done() else ready.set_result(None))
    try:
        await ready
    finally:
        unwatch(socket)


def _error_in(result: pq.abc.PGresult) -> Exception:
    state = result.error_field(pq.DiagnosticField.SQLSTATE) or b""
    try:
        kind: type[Exception] = errors.lookup(state.decode())
    except KeyError:  # libpq's own errors have no state, and mean that the connection is lost.
        kind = OperationalError
    return kind(result.get_error_message() or "the connection was lost")

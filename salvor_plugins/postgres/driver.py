"""One opening of the store as a driver: its lease, its writes, and what it knows of the others.

A write whose reply never came may still be on its way, in a socket or a pooler's queue. So each
write carries the driver's *generation*, and after such a loss the generation is raised before the
next one. From then on the lost write has either landed, where a read finds it, or never will.
"""

import asyncio
import os
import socket
from contextlib import suppress
from datetime import timedelta
from typing import Any

from salvor_core.specs import StoreError

from .connections import Address, Connections
from .heartbeat import Heartbeat
from .local_drivers import LocalDrivers

_CLOSE_TIMEOUT = 2.0  # Seconds. A driver that cannot sign off in time counts as crashed.
_LAPSED = """SELECT id, process FROM salvor.drivers
    WHERE id = ANY ((SELECT salvor.lapsed($1))::bigint[]) AND process IS NOT NULL"""
# A reader may be on a standby, and leaves the dead to those who can write.
_IF_WRITABLE = "WHERE NOT current_setting('transaction_read_only')::boolean"


def new_ticket() -> int:
    """A positive `bigint` that nobody else has."""
    return (int.from_bytes(os.urandom(8)) >> 2) + 1


class Driver:
    def __init__(
        self,
        connections: Connections,
        direct: Address,
        store_identity: str,
        lease: float,
        presume_dead_after: float | None,
    ) -> None:
        self.id = new_ticket()
        self._connections = connections
        presumption = None if presume_dead_after is None else timedelta(seconds=presume_dead_after)
        name = f"{socket.gethostname()}:{os.getpid()}"
        self._local = LocalDrivers(store_identity, self.id)
        process = self._local.describe_process()
        self._terms = (self.id, name, process, timedelta(seconds=lease), presumption)
        self._heartbeat = Heartbeat(direct, self._terms, lease, self._local)
        # The first write registers the driver, so one that only reads is never registered.
        self._generation, self._fenced = 1, 0
        self._fencing = asyncio.Lock()

    async def write(self, query: str, *values: object) -> list[Any]:
        """Run a statement whose `$1` and `$2` are this driver and its generation."""
        while self._fenced != self._generation:
            await self._fence()
        generation = self._generation
        try:
            return await self._connections.fetch(query, (self.id, generation, *values))
        except BaseException:
            self._generation = max(self._generation, generation + 1)
            raise

    async def bury_local_dead(self) -> bool:
        """Free the runs of this machine's drivers that have ended. Returns whether it did."""
        _, ended = self._local.scan()
        buried = [driver for driver in ended if await self._bury(driver)]
        return bool(buried)

    async def bury_all_known_dead(self) -> None:
        await self.bury_local_dead()
        for driver, process in await self._connections.fetch(_LAPSED, (self.id,)):
            if self._local.has_ended(process):
                await self._bury(driver)
        running, _ = self._local.scan()
        sweep = f"SELECT salvor.sweep($1, $2::bigint[]) {_IF_WRITABLE}"
        await self._connections.fetch(sweep, (self.id, running))

    async def leave(self) -> None:
        if self._heartbeat.ident is None:
            return
        self._heartbeat.stopping.set()
        try:
            with suppress(StoreError, TimeoutError):
                async with asyncio.timeout(_CLOSE_TIMEOUT):
                    # A late heartbeat would register the driver again.
                    while self._heartbeat.is_alive():
                        await asyncio.sleep(0.001)
                    try:
                        await self._bury(self.id)
                    except StoreError:  # The connection may have been lost long ago.
                        await self._bury(self.id)
        finally:
            self._local.leave()

    async def _fence(self) -> None:
        async with self._fencing:
            generation = self._generation
            if self._fenced == generation:
                return
            if self._heartbeat.ident is None:
                self._local.join()
                self._heartbeat.start()
            fence = "SELECT salvor.fence($1, $2, $3, $4, $5, $6)"
            await self._connections.fetch(fence, (*self._terms, generation))
            self._fenced = generation

    async def _bury(self, driver: int) -> bool:
        buried = await self._connections.fetch(f"SELECT salvor.bury($1) {_IF_WRITABLE}", (driver,))
        if buried:
            self._local.forget(driver)
        return bool(buried)

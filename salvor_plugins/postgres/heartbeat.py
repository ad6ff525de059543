"""Renewing a driver's lease, on a thread and a connection of its own.

So the lease depends neither on the event loop being free nor on a connection being spare.
"""

import logging
import threading
from collections.abc import Sequence
from time import monotonic

import psycopg

from .connections import Address
from .forks import keep_from_children
from .local_drivers import LocalDrivers

_BEATS_PER_LEASE = 5
_FIRST_BEAT = 0.1  # Seconds, at most.
_BEAT = "SELECT salvor.heartbeat(%s, %s, %s, %s, %s, %s::bigint[])"

logger = logging.getLogger("salvor")


class Heartbeat(threading.Thread):
    def __init__(
        self, address: Address, driver: Sequence[object], lease: float, local: LocalDrivers
    ) -> None:
        super().__init__(name="salvor-heartbeat", daemon=True)
        self.stopping = threading.Event()
        self._address, self._driver, self._local = address, driver, local
        self._period = lease / _BEATS_PER_LEASE
        self._failing = False

    def run(self) -> None:
        # Registering has renewed the lease, and connecting now would slow the driver's first run.
        self.stopping.wait(min(self._period / 2, _FIRST_BEAT))
        while not self.stopping.is_set():
            try:
                with psycopg.connect(
                    self._address.conninfo, autocommit=True, prepare_threshold=None
                ) as connection:
                    keep_from_children(connection)
                    self._beat_on(connection)
            except psycopg.Error as error:
                if not self._failing:
                    logger.warning("Renewing the lease failed: %s", self._address.failure(error))
                self._failing = True
                self.stopping.wait(min(self._period, 0.2))

    def _beat_on(self, connection: psycopg.Connection[object]) -> None:
        while not self.stopping.is_set():
            next_beat = monotonic() + self._period
            self._local.join()
            running, _ = self._local.scan()
            connection.execute(_BEAT, (*self._driver, running))
            self._failing = False
            self.stopping.wait(next_beat - monotonic())

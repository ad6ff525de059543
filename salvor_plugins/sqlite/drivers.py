"""Who is alive. A driver locks one byte of the database file, far past its end, by its number.

The system drops that lock as the process ends, so no timeout is needed, and nothing short of that
removes it. A number is used once, so a driver that is found dead stays dead.
"""

import os
from typing import Protocol

from .handles import Handle

NOBODY = 0
_FIRST_BYTE = 1 << 60


class Locks(Protocol):
    def take(self, driver: int) -> bool:
        """False if another number must be tried."""

    def is_held(self, driver: int) -> bool: ...

    def close(self) -> None: ...


class ByteLocks:
    def __init__(self, file: Handle) -> None:
        self._file = file

    def take(self, driver: int) -> bool:
        self._file.lock(_FIRST_BYTE + driver)
        return True

    def is_held(self, driver: int) -> bool:
        return self._file.is_locked(_FIRST_BYTE + driver)

    def close(self) -> None:
        self._file.unlock(_FIRST_BYTE)


class Drivers:
    def __init__(self, locks: Locks) -> None:
        self.me: int | None = None  # Until this driver first wants a run.
        self.dead = {NOBODY}
        self._locks = locks

    def join(self) -> int:
        """This driver's number, with its lock held."""
        while self.me is None:
            if self._locks.take(number := int.from_bytes(os.urandom(7)) + 1):
                self.me = number
        return self.me

    def alive(self, driver: int) -> bool:
        if driver in self.dead:
            return False
        if driver == self.me or self._locks.is_held(driver):
            return True
        self.dead.add(driver)
        return False

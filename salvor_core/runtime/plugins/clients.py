"""The model clients that a runtime has used: each is checked once, and closed once.

A client made for one request must not live as long as the runtime, while one that the application
keeps should keep its connections from run to run. So a client is closed when nothing refers to it
any more, or else when the runtime closes. A collected object cannot be called, so we keep a
stand-in that shares its attributes, and close that.
"""

from __future__ import annotations

import asyncio
import contextvars
import logging
import weakref
from contextlib import suppress
from functools import partial

from ...specs import ModelClient

logger = logging.getLogger("salvor")


class UsedClients:
    """Checks each client when it is first used, and closes it when it is no longer needed."""

    def __init__(self) -> None:
        self._used: dict[int, tuple[weakref.ref[ModelClient], ModelClient]] = {}  # By id.
        self._dropped: list[ModelClient] = []
        self._closing: set[asyncio.Task[None]] = set()
        self._loop: asyncio.AbstractEventLoop | None = None

    def add(self, client: ModelClient) -> None:
        if id(client) not in self._used:
            client.check()
            with suppress(RuntimeError):  # A preflight needs no loop.
                self._loop = asyncio.get_running_loop()
            reference = weakref.ref(client, partial(self._on_collected, id(client)))
            self._used[id(client)] = reference, _stand_in(client)

    async def close(self) -> None:
        used, self._used, self._loop = self._used, {}, None
        self._close_dropped()
        if self._closing:
            await asyncio.wait(self._closing)
        for reference, stand_in in used.values():
            await (reference() or stand_in).close()

    def _on_collected(self, key: int, _: object) -> None:
        """Called by the garbage collector, so on any thread and at any moment."""
        if (entry := self._used.pop(key, None)) is not None:
            self._dropped.append(entry[1])
            if (loop := self._loop) is not None:
                with suppress(RuntimeError):  # The loop has closed.
                    loop.call_soon_threadsafe(self._close_dropped, context=contextvars.Context())

    def _close_dropped(self) -> None:
        while self._dropped:
            task = asyncio.create_task(_close(self._dropped.pop()))
            self._closing.add(task)
            task.add_done_callback(self._closing.discard)


def _stand_in(client: ModelClient) -> ModelClient:
    """An object that shares the client's attributes, to be closed once the client is collected.

    The client itself is returned, and so kept until the runtime closes, if some of its state is
    outside its `__dict__` or if it has a finaliser.
    """
    kind = type(client)
    if hasattr(kind, "__del__") or any(vars(base).get("__slots__") for base in kind.__mro__):
        return client
    try:
        stand_in = object.__new__(kind)
    except TypeError:  # It extends a built-in type.
        return client
    object.__setattr__(stand_in, "__dict__", vars(client))
    return stand_in


async def _close(client: ModelClient) -> None:
    try:
        await client.close()
    except Exception:
        logger.exception("A model client could not be closed")

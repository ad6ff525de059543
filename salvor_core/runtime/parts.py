"""The collaborators behind an open runtime."""

from __future__ import annotations

import asyncio
from contextlib import AsyncExitStack
from dataclasses import dataclass

from ..specs import Store
from .drives import Drives
from .programs import Programs
from .reading import Reader
from .replays import Replays
from .starts import Starts


@dataclass
class Parts:
    """What exists only while the runtime is open."""

    store: Store
    programs: Programs
    reader: Reader
    replays: Replays
    drives: Drives
    starts: Starts
    stack: AsyncExitStack
    worker: asyncio.Task[None] | None = None

"""The plugin's hooks. Every `salvor` command imports this module, so the tools load on demand."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from salvor_core import Tool, hookimpl
from salvor_core.specs import Config

from .ledger import Ledger


@hookimpl
def salvor_tools(config: Config) -> list[Tool]:
    from .tools import make_tools

    return make_tools(Ledger.from_settings(config))


@hookimpl
@asynccontextmanager
async def salvor_lifespan(config: Config) -> AsyncIterator[None]:
    """A bad setting stops a run before it starts. Inside a write, it would leave a doubt."""
    Ledger.from_settings(config).check()
    yield

import subprocess
import sys
from contextlib import AsyncExitStack, ExitStack
from pathlib import Path

import pytest

from salvor_plugins.sqlite import SqliteStore


@pytest.fixture
def path(tmp_path):
    return tmp_path / "salvor.db"


@pytest.fixture
async def open_sqlite(path):
    async with AsyncExitStack() as stack:

        async def open_sqlite(path=path, **options):
            store = SqliteStore(path, **options)
            stack.push_async_callback(store.close)
            await store.open()
            return store

        yield open_sqlite


@pytest.fixture
def spawn():
    with ExitStack() as stack:

        def spawn(*arguments):
            command = [sys.executable, Path(__file__).with_name("child.py"), *arguments]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            child = stack.enter_context(subprocess.Popen(command, text=True, **pipes))
            stack.callback(child.kill)
            return child

        yield spawn

import pytest
from world import World

from salvor_core import Runtime
from salvor_core.log import check_log
from salvor_core.testing import ManualClock


@pytest.fixture
def world():
    return World()


@pytest.fixture
def clock():
    return ManualClock()


@pytest.fixture
def reopen(store_url, clock):
    """Opens the test's store again, as another process would."""
    return lambda **options: Runtime.open(store_url, **{"clock": clock, **options})


@pytest.fixture
async def runtime(reopen):
    async with reopen(shutdown_grace=0.1) as runtime:
        yield runtime
        for run in await runtime.list():  # Whatever the test did, it must have left legal logs.
            check_log(await runtime.history(run.id))

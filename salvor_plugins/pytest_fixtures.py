"""Fixtures for pytest, which loads this for every project. So Salvor is imported on first use."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from salvor_core.testing import SweepReport


@pytest.fixture
def crash_sweep() -> Callable[..., "SweepReport"]:
    """`salvor_core.testing.crash_sweep`, which fails the test if it finds a fault."""
    from salvor_core import testing

    def sweep(*arguments: Any, **options: Any) -> "SweepReport":
        __tracebackhide__ = True
        return testing.crash_sweep(*arguments, **options).assert_ok()

    return sweep


@pytest.fixture
def crash_sweep_async() -> Callable[..., Awaitable["SweepReport"]]:
    """The same, to be awaited on the test's own event loop."""
    from salvor_core import testing

    async def sweep(*arguments: Any, **options: Any) -> "SweepReport":
        __tracebackhide__ = True
        return (await testing.crash_sweep_async(*arguments, **options)).assert_ok()

    return sweep

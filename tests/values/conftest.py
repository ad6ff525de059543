import pytest

from salvor_core import Runtime


@pytest.fixture
async def runtime(tmp_path):
    async with Runtime.open(tmp_path / "salvor.db") as opened:
        yield opened

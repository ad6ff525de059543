import pytest

from salvor_core.testing import StoreContract
from salvor_plugins.memory import MemoryStore
from salvor_plugins.sqlite import SqliteStore


class TestMemoryStore(StoreContract):
    @pytest.fixture
    def make_store(self):
        return MemoryStore().another_driver


class TestSqliteStore(StoreContract):
    @pytest.fixture
    def make_store(self, tmp_path):
        return lambda: SqliteStore(tmp_path / "salvor.db")

import pytest

from salvor_core.testing import StoreContract
from salvor_plugins.postgres import PostgresStore


class TestPostgres(StoreContract):
    @pytest.fixture
    def make_store(self, postgres_url):
        return lambda: PostgresStore(postgres_url)


class TestPostgresBehindAPooler(StoreContract):
    @pytest.fixture
    def make_store(self, postgres_url, pooled):
        return lambda: PostgresStore(pooled(postgres_url))

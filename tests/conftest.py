import json
import os
from pathlib import Path

import pytest

SPEC = Path(__file__).parents[2] / "shared" / "spec"


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def spec():
    """The reference's vectors and fixtures, which are kept beside the checkout."""
    if not SPEC.is_dir():
        pytest.skip("the reference's test data is not beside this checkout")
    return SPEC


@pytest.fixture(scope="session")
def log_vectors(spec):
    return json.loads((spec / "vectors-log.json").read_bytes())


@pytest.fixture(scope="session")
def graph_vectors(spec):
    return json.loads((spec / "vectors-graph.json").read_bytes())


@pytest.fixture(scope="session")
def postgres_server():
    """One cluster for all the tests of this process. A test that stops a server needs its own."""
    from postgres_server import PostgresServer, find_binaries

    if find_binaries() is None:
        refuse = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        refuse("Postgres is not installed (apt-get install postgresql)")
    with PostgresServer(fsync="off", max_connections=300) as server:
        yield server


@pytest.fixture
def postgres_url(postgres_server):
    """An empty database."""
    url = postgres_server.create_database()
    yield url
    postgres_server.drop_database(url)


@pytest.fixture(params=["sqlite", "postgres"])
def store_url(request, tmp_path):
    """An empty store of each kind that processes can share."""
    if request.param == "postgres":
        return request.getfixturevalue("postgres_url")
    return f"sqlite:///{tmp_path / 'salvor.db'}"

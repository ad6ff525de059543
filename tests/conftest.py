import json
import logging
import math
import os
import re
from pathlib import Path

import pytest

SPEC = Path(__file__).parents[2] / "shared" / "spec"

# What `-m quick` selects, as the starts of test ids under tests/. Keep it under a minute.
QUICK = (
    "values/",
    "log/",
    "graph/",
    "journal/",
    "authoring/",
    *(f"engine/test_{name}.py" for name in ("walk", "maps", "outcomes", "data_flow")),
    *(f"runtime/test_{name}.py" for name in ("agents", "flows", "approvals", "doubt", "waits")),
    *(f"runtime/test_{name}.py" for name in ("lanes", "forks", "ownership", "spending")),
    "stores/test_contract.py",
    "formats/test_formats.py",
    "maintenance/test_verify.py",
    "sweep/test_crash_sweep.py::test_a_write_labelled_as_a_read_is_caught",
    "models/test_dialects.py",
    "agent_files/test_loading.py",
    "mcp_tools/test_runs.py",
    "otel/",
    "server/test_api.py",
    "cli/test_plugin_commands.py",
    "test_plugins.py",
    "test_exports.py",
    "test_docs.py::test_every_",
    "test_docs.py::test_the_readme_",
)


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(items):
    for item in items:
        # Some tests ask for Postgres as they run, by a parameter: its name, or a dump to load.
        needs_postgres = re.search(r"postgres|\.sql\]", " ".join([item.name, *item.fixturenames]))
        if item.nodeid.removeprefix("tests/").startswith(QUICK) and not needs_postgres:
            item.add_marker(pytest.mark.quick)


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


@pytest.fixture
def eager(monkeypatch, caplog):
    """A snapshot at every pass and a checkpoint in every commit, whatever they cost.

    Returns a function that lists the drives which had to give up their snapshots.
    """
    from salvor_core.context import snapshots
    from salvor_core.context.scheduling import scheduler
    from salvor_core.journal import checkpointer, loading

    monkeypatch.setattr(snapshots, "EVENTS_BETWEEN", -math.inf)
    monkeypatch.setattr(scheduler, "MANY_WAITS", 0)
    monkeypatch.setattr(loading, "WORTH_CACHING", 0)
    for name in ("BEFORE_A_REST", "WHILE_BUSY"):
        monkeypatch.setattr(checkpointer, name, -math.inf)
    for name in ("GAIN", "SHARE"):
        monkeypatch.setattr(checkpointer, name, 0)
    caplog.set_level(logging.DEBUG, "salvor")
    return lambda: [each for each in caplog.messages if "with no snapshot" in each]

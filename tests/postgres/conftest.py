import os

import pytest


@pytest.fixture(scope="session")
def pooled(postgres_server):
    """Turns a URL into one that goes through PgBouncer in transaction mode."""
    from postgres_server import find_pgbouncer

    if find_pgbouncer() is None:
        refuse = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        refuse("PgBouncer is not installed (apt-get install pgbouncer)")
    with postgres_server.pooler() as pooled:
        yield pooled

import json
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

import pytest
from mcp_tools.servers import Small

from salvor_plugins.mcp import stop_servers


@pytest.fixture
def small(tmp_path):
    yield Small(tmp_path)
    stop_servers()

import shlex
import sys

import pytest
from mcp_tools.servers import Small

from salvor_plugins.mcp import stop_servers


@pytest.fixture(autouse=True)
def own_config_folder(tmp_path, monkeypatch):
    """So that no test reads its developer's tokens."""
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))


@pytest.fixture
def small(tmp_path):
    yield Small(tmp_path)
    stop_servers()


@pytest.fixture
def wrapper(small):
    """Ignores SIGTERM, and starts a helper and a daemon besides the server."""
    if sys.platform != "linux":
        pytest.skip("only Linux tracks daemons")
    options = small.options()
    script = small.folder / "wrapper.sh"
    script.write_text(f"""#!/bin/sh
cd {shlex.quote(str(small.folder))}
trap '' TERM
echo $$ >> family
sleep 600 & echo $! >> family
(setsid sleep 600 & echo $! >> family)
{shlex.join([options["command"], *options["args"]])}
""")
    script.chmod(0o755)
    return str(script)

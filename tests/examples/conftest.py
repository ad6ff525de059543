import os
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"


@pytest.fixture
def python(tmp_path):
    """Starts Python in an empty folder, with the examples importable and no provider's key."""
    ours = ("ANTHROPIC_", "SALVOR_", "REAL_MODEL")
    environment = {k: v for k, v in os.environ.items() if not k.startswith(ours)}
    environment["PYTHONPATH"] = str(EXAMPLES)
    started = []

    def start(*arguments, env=None, **options):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        process = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            cwd=tmp_path,
            env=environment | (env or {}),
            text=True,
            **pipes | options,
        )
        started.append(process)
        return process

    yield start
    for process in started:
        with process:
            process.kill()


@pytest.fixture
def stand_in(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    import stand_in

    return stand_in

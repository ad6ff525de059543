"""What the commands that compare runtimes share: the environment, and taking one sample."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
VENV = HERE.parent / ".venv-bench"
NO_TELEMETRY = {
    f"{prefix}_{name}": "false"
    for prefix in ("LANGSMITH", "LANGCHAIN")
    for name in ("TRACING", "TRACING_V2")
}

Sample = dict[str, Any]


class Failed(SystemExit):
    """A benchmark's process failed, and has said why on stderr."""


def enter_venv(tree: Path = HERE.parent) -> None:
    """Install the peers and `tree`, and start again there, unless this is that Python already."""
    if Path(sys.prefix).name == VENV.name:
        return
    if not VENV.exists():
        subprocess.run([sys.executable, "-m", "venv", VENV], check=True)
    python = str(VENV / "bin" / "python")
    pip = [python, "-m", "pip", "install", "--quiet"]
    project = f"{tree}[postgres,server]"
    subprocess.run([*pip, "-r", HERE / "requirements.txt", "matplotlib", project], check=True)
    subprocess.run([*pip, "--force-reinstall", "--no-deps", tree], check=True)
    os.execv(python, [python, *sys.argv])


def postgres_server() -> Any:
    sys.path.append(str(HERE.parent / "tests"))
    from postgres_server import PostgresServer

    return PostgresServer()


def copy_database(server: Any, url: str) -> str:
    """The URL of a new copy, which replaces the last one."""
    import psycopg

    with psycopg.connect(server.url(), autocommit=True) as connection:
        connection.execute("DROP DATABASE IF EXISTS sample WITH (FORCE)")
        connection.execute(f"CREATE DATABASE sample TEMPLATE {url.rpartition('/')[2]}")
        connection.execute("CHECKPOINT")  # Or the first commit would pay for the copy.
    return str(server.url("sample"))


def execute(*command: str) -> Sample:
    """The line that a benchmark prints, with the time and memory of its whole process."""
    start = time.perf_counter()
    child = subprocess.Popen([sys.executable, *command], cwd=HERE, stdout=subprocess.PIPE)
    assert child.stdout is not None
    output = child.stdout.read()
    _, child.returncode, usage = os.wait4(child.pid, 0)
    if child.returncode:
        raise Failed(f"{' '.join(command)} failed")
    megabytes = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    whole = {"process_seconds": time.perf_counter() - start, "process_mb": megabytes}
    return json.loads(output or "{}") | whole

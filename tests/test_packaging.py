"""What a user installs works away from the checkout, with no extra and no development tool."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from commands import EXAMPLES, Salvor

ROOT = Path(__file__).parents[1]
PROJECTS = ("", "plugins-example/refund-tools", "plugins-example/support-agents")

pytestmark = [
    pytest.mark.skipif(
        os.environ.get("CI") != "true", reason="installs from the package index; set CI=true"
    ),
    pytest.mark.timeout(600),
]


def run(*command):
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def check_installation(folder, requirements):
    run(sys.executable, "-m", "venv", "--without-pip", folder / "venv")
    bin = folder / "venv" / "bin"
    run(
        sys.executable,
        "-m",
        "pip",
        "--python",
        bin / "python",
        "install",
        "--no-compile",
        *requirements,
    )
    salvor = Salvor(folder, bin)
    where = salvor.paste("python -c 'import salvor_core; print(salvor_core.__file__)'").stdout
    assert Path(where).resolve().is_relative_to(folder.resolve())
    assert [plugin for plugin in salvor.json("plugins")["plugins"] if plugin["error"]] == []
    assert "mock-model" in salvor("--help").stdout
    graph, ticket = EXAMPLES / "refund.graph.json", EXAMPLES / "broken-items.json"
    parked = salvor.json("graph", "run", graph, "--input", f"@{ticket}")
    done = salvor.json("resume", parked["run"], "--input", '{"approved": true}')
    assert done["status"]["state"] == "completed" and len(salvor.lines("ledger.jsonl")) == 4


def test_the_wheel_holds_every_source_file_and_runs_the_example(tmp_path):
    sources = (ROOT / project for project in PROJECTS)
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, *sources)
    with zipfile.ZipFile(next(tmp_path.glob("salvor_core-*.whl"))) as wheel:
        packed = set(wheel.namelist())
    assert set(run("git", "ls-files", "salvor_core", "salvor_plugins").splitlines()) <= packed
    check_installation(tmp_path, list(tmp_path.glob("*.whl")))


def test_an_installation_from_git_runs_the_example(tmp_path):
    url = f"git+{ROOT.as_uri()}"
    check_installation(tmp_path, [url, *(f"{url}#subdirectory={path}" for path in PROJECTS[1:])])

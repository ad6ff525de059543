"""Virtual environments for the scripts in this folder, made with the standard library alone."""

from __future__ import annotations

import hashlib
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

if sys.version_info < (3, 11):  # noqa: UP036
    sys.exit(f"Salvor needs Python 3.11 or later, and python3 is {sys.version.split()[0]}.")


def prepare(name: str, *, extras: str = "", group: str = "") -> Path:
    """Install the project and its example plugins, if anything changed. Returns the bin folder."""
    import tomllib

    folder, stamp = ROOT / name, ROOT / name / "installed.sha256"
    examples = sorted(file.parent for file in ROOT.glob("plugins-example/*/pyproject.toml"))
    arguments = [f"--editable={path}" for path in (f"{ROOT}{extras}", *examples)]
    if group:  # Only a recent pip reads dependency groups by itself.
        project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
        arguments += project["dependency-groups"][group]
    projects = [(path / "pyproject.toml").read_bytes() for path in (ROOT, *examples)]
    digest = hashlib.sha256(repr((arguments, projects)).encode()).hexdigest()
    python = folder / "bin" / "python"
    if not (python.exists() and stamp.exists() and stamp.read_text() == digest):
        print(f"Installing Salvor and its example plugins into {name} ...", flush=True)
        if not (python.exists() and python.with_name("pip").exists()):
            _run(sys.executable, "-m", "venv", folder)
        _run(python, "-m", "pip", "install", "-q", "--disable-pip-version-check", *arguments)
        stamp.write_text(digest)
    return python.parent


def _run(*command: str | Path) -> None:
    """Silent unless it fails."""
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if result.returncode:
        sys.exit(result.stdout)

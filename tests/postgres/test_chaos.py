import subprocess
import sys
from pathlib import Path

CHAOS = Path(__file__).parents[2] / "scripts" / "chaos"


def test_each_write_happens_once_through_kills_freezes_and_restarts(postgres_server):
    options = "--runs 100 --concurrency 12 --write-seconds 0.25 --lease 1 --fault-seconds 1.2"
    options += " --faults 6 --timeout 150 --seed 1"
    done = subprocess.run([sys.executable, CHAOS, *options.split()], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "500 writes: 0 repeated, 0 missing" in done.stdout
    assert all(fault in done.stdout for fault in ("killed", "frozen", "restarts"))


def test_each_child_starts_writes_and_ends_once_through_kills(postgres_server):
    command = [sys.executable, CHAOS.with_name("children"), "--children", "150", "--kills", "1"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "150 children, 150 ends, 0 writes repeated, 0 missing" in done.stdout

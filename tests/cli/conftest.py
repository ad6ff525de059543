import shutil
from pathlib import Path

import pytest
from commands import EXAMPLES, Salvor


@pytest.fixture
def salvor(tmp_path):
    """In a folder that has the example graph, its inputs and `desk.py`."""
    for file in (*EXAMPLES.glob("*.json"), Path(__file__).with_name("desk.py")):
        shutil.copy(file, tmp_path)
    command = Salvor(tmp_path)
    yield command
    command.close()


@pytest.fixture
def ticket(salvor):
    """The example graph, parked at its gate as `ticket`. This is what it printed."""
    return salvor(
        *("graph", "run", "refund.graph.json", "--input", "@broken-items.json"),
        *("--run-id", "ticket", "--label", "desk=eu"),
    )

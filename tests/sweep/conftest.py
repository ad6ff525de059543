import pytest
from sweep_cases import Bank


@pytest.fixture
def bank(tmp_path):
    return Bank(tmp_path)

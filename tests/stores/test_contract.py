import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from salvor_core.testing import StoreContract
from salvor_plugins.memory import MemoryStore
from salvor_plugins.sqlite import SqliteStore


class TestMemoryStore(StoreContract):
    @pytest.fixture
    def make_store(self):
        return MemoryStore().another_driver


class TestSqliteStore(StoreContract):
    @pytest.fixture
    def make_store(self, tmp_path):
        return lambda: SqliteStore(tmp_path / "salvor.db")


def test_the_contract_catches_each_flaw_in_a_project_with_no_settings(tmp_path):
    shutil.copy(Path(__file__).with_name("broken_stores.py"), tmp_path / "test_stores.py")
    command = [sys.executable, "-m", "pytest", "-rA", "--tb=line", "-k", "not 20000000"]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    results = set(re.findall(r"^(PASSED|FAILED|ERROR) \S+::test_(\w+)\[(\w+)", report, re.M))
    assert {result for result, _, store in results if store == "Sound"} == {"PASSED"}
    assert {(store, test) for result, test, store in results if result == "FAILED"} >= {
        ("IgnoresEpochs", "a_wrong_seq_or_epoch_is_fenced"),
        ("KeepsRunsWhenClosed", "a_run_given_up_passes_on"),
        ("ChecksClaimsBeforeLocking", "one_of_racing_claims_wins"),
        ("KeepsClaimsOfRefusedCommits", "a_failed_guard_undoes_its_whole_commit"),
        ("DropsUnreadMail", "a_commit_consumes_all_the_mail_or_fails"),
        ("CutsTextAtNul", "any_text_is_kept_and_matched_exactly"),
        ("PagesForwardsOnly", "queries_filter_and_page"),
    }
    assert "assert [] == ['r']" in report  # Failures show their values.


def test_start_up_loads_neither_pytest_nor_sqlite():
    code = (
        "import sys, salvor_core.testing, salvor_plugins.sqlite, salvor_plugins.memory;"
        "print({'pytest', 'sqlite3'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"

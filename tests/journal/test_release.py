"""What becomes of a run when its driver lets go of it."""

import pytest

from salvor_core import ConfigError
from salvor_core.journal import Ending, Outcome, Release, release_for


class Coded(Exception):
    code = ["bad_config"]  # noqa: RUF012


PARKED, DUE = Release(False, 7, "an old reason"), Release(True, None, "an old reason")
BUG, MISSING = KeyError("price"), ConfigError("no key")


@pytest.mark.parametrize(
    ("outcome", "so_far", "expected"),
    [
        (Outcome(Ending.RECORDED), PARKED, PARKED),
        (Outcome(Ending.RECORDED, BUG), DUE, DUE),
        (Outcome(Ending.WOKEN), PARKED, Release(True, 7, None)),
        (Outcome(Ending.SET_ASIDE, MISSING), DUE, Release(False, None, "no key")),
        (Outcome(Ending.NOT_LOADED, MISSING), DUE, Release(True, None, "no key")),
        (Outcome(Ending.NOT_LOADED, MISSING), PARKED, PARKED),
        (Outcome(Ending.EXECUTED), Release(), Release()),
        (Outcome(Ending.EXECUTED, None, 9), Release(), Release(False, 9, None)),
        (Outcome(Ending.EXECUTED), Release(runnable=True), Release(runnable=True)),
        (Outcome(Ending.EXECUTED, BUG), Release(), Release(False, None, "KeyError: 'price'")),
        (Outcome(Ending.EXECUTED, MISSING), Release(), Release(True, None, "no key")),
        (Outcome(Ending.EXECUTED, KeyboardInterrupt()), Release(), Release(runnable=True)),
        (Outcome(Ending.EXECUTED, Coded()), Release(), Release(False, None, "Coded")),
        (Outcome(Ending.INTERRUPTED, None, 9), Release(), Release(True, 9, None)),
    ],
)
def test_the_release_follows_from_the_outcome(outcome, so_far, expected):
    assert release_for(outcome, so_far) == expected

from concurrent.futures.process import _RemoteTraceback

from salvor_core.values import describe_exception


def test_a_groups_inner_errors_are_described():
    group = ExceptionGroup("tasks", [ValueError("no stock"), OSError("no route")])
    assert describe_exception(group).endswith("[ValueError: no stock; OSError: no route]")


def test_a_description_holds_no_traceback():
    error = ValueError("no stock")
    error.__cause__ = _RemoteTraceback('Traceback (most recent call last):\n  File "shop.py"')
    assert describe_exception(error) == "ValueError: no stock"

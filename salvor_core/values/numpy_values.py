"""NumPy's scalars and arrays as Python's own values, without importing NumPy."""

import sys
from typing import Any

_FINER_THAN_PYTHON = ("ns", "ps", "fs", "as")  # NumPy would turn such times into bare integers.


def from_numpy(value: Any) -> Any:
    """A number, date or list for one of NumPy's values. Any other value is returned as it is."""
    numpy = sys.modules.get("numpy")
    if numpy is None or not isinstance(value, (numpy.generic, numpy.ndarray)):
        return value
    kind = value.dtype.kind
    if kind == "f" and value.dtype.itemsize != 8:
        # By way of its digits, so that a 32-bit 0.1 does not become 0.10000000149011612.
        value = value.astype(str).astype(float)
    elif kind in "Mm" and numpy.datetime_data(value.dtype)[0] in _FINER_THAN_PYTHON:
        value = value.astype(f"{kind}8[us]")
    return value.tolist()

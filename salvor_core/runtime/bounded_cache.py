"""A cache of bounded size."""

from collections import OrderedDict
from typing import TypeVar

V = TypeVar("V")


class BoundedCache(OrderedDict[object, V]):
    """A mapping that forgets its oldest entries, if they are added with `put`."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self._size = size

    def put(self, key: object, value: V) -> V:
        self[key] = value
        self.move_to_end(key)
        if len(self) > self._size:
            self.popitem(last=False)
        return value

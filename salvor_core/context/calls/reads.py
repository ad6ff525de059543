"""Any function as a recorded read."""

from collections.abc import Callable, Mapping, Sequence
from inspect import iscoroutinefunction
from typing import Any, get_type_hints

from ...specs import Attempt, Tool
from ...values import InvalidValue, Json, parse_as


class Read(Tool):
    """What `ctx.read` calls. Only its name and its result are recorded."""

    effect = "read"

    def __init__(
        self,
        name: str,
        function: Callable[..., object],
        args: Sequence[object],
        kwargs: Mapping[str, object],
    ) -> None:
        if not isinstance(name, str) or not name or not callable(function):
            raise InvalidValue('write `ctx.read("name", function)`, and do not call the function')
        self.name, self._function = name, function
        self._args, self._kwargs = args, kwargs
        self.threaded = not iscoroutinefunction(function)

    @property
    def input_schema(self) -> Json:
        return True

    def bind(self, input: Json) -> Attempt:
        return lambda _: self._function(*self._args, **self._kwargs)

    def parse_output(self, output: Json) -> Any:
        try:
            hint = get_type_hints(getattr(self._function, "func", self._function))["return"]
        except Exception:  # It has no hint, or one that cannot be resolved.
            return output
        return parse_as(hint, output, f"the output of `{self.name}`")

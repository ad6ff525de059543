"""The code of a child run: finding it for a start, and lending it again after a restart."""

from collections.abc import Mapping

from ...context import ChildProgram, Funds
from ...values import Json
from .inputs import accept_input
from .loader import Programs
from .program import Program


class Prepared:
    """A program, as `ctx.start` uses it."""

    def __init__(self, program: Program) -> None:
        self.program, self.label = program, program.as_child()[0]
        self.output_type = program.output_type

    def accept(self, input: object) -> Json:
        return accept_input(self.program.target, input)

    def check(self, input: Json) -> None:
        self.program.check_input(input)


class ChildCode:
    """What `ctx.start` needs in any replay. A live drive has a `Minder`, which adds the rest."""

    funds: Funds | None = None

    def __init__(self, programs: Programs) -> None:
        self._programs = programs
        self._latest: tuple[object, Prepared] | None = None  # A loop starts one program many times.

    def prepare(self, target: object) -> Prepared:
        if self._latest is None or self._latest[0] is not target:
            self._latest = target, Prepared(self._programs.prepare(target))
        return self._latest[1]

    def lend(self, child: str, program: ChildProgram) -> None:
        assert isinstance(program, Prepared)
        if program.program.lent is not None:
            self._programs.loans.lend(child, program.program.lent, replace=False)

    async def create(self, child: str, program: ChildProgram, head: Mapping[str, Json]) -> None:
        raise AssertionError("a replay makes no run")

    async def end_of(self, child: str) -> Mapping[str, Json] | None:
        raise AssertionError("a replay reads no other run")

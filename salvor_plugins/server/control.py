"""What the routes share: the runtime, the settings, and the parameters that most of them take."""

import asyncio
from collections import OrderedDict
from typing import Annotated, Any

from fastapi import Depends, Path, Query, Request
from pydantic import Field

from salvor_core import (
    Budgets,
    InvalidValue,
    Run,
    RunInfo,
    Runtime,
    UnknownRun,
    run_uuid,
    validate_labels,
)
from salvor_core.specs import ConfigError
from salvor_core.toolkit import brief, brief_json

from .registry import Registry

_LONG_LOG = 200  # Events from which a run costs more to read again than to remember.
_REMEMBERED = 256

_Pair = Annotated[str, Field(json_schema_extra={"pattern": "="})]


class Control:
    def __init__(self, runtime: Runtime, work: int, trusted: bool, max_body_bytes: int) -> None:
        if work < 0:
            raise ConfigError("`work` is the number of runs to drive at once, or 0 for none.")
        self.runtime, self.work, self.max_body_bytes = runtime, work, max_body_bytes
        self.registry = Registry(runtime, trusted)
        self.closing = False  # Tells streams to hang up, so that their clients reconnect.
        self._loaded = False
        self._runs: OrderedDict[str, Run[Any]] = OrderedDict()

    async def start(self) -> None:
        """Start the work loop if need be. Requests call this, as a mounted app gets no lifespan."""
        if first := not self._loaded:
            await self.registry.refresh()
            self._loaded = True
        if self.work:
            ready = self.runtime.work_in_background(self.work)
            if first:
                await ready

    def preflight(self, program: object, budgets: Budgets | None) -> None:
        if self.work:  # Otherwise the workers' keys are the ones that count.
            self.runtime.preflight(program, budgets)

    async def read(self, info: RunInfo) -> Run[Any]:
        """The full run for a summary. Long runs are cached, because pages poll unchanged runs."""
        run = self._runs.pop(info.id, None)
        if run is None or RunInfo.to_dict(run) != info.to_dict():
            await asyncio.sleep(0)  # Reading many logs in a row must not starve the runs.
            run = await self.runtime.get(info.id)
        if run.event_count >= _LONG_LOG:
            self._runs[info.id] = run
            if len(self._runs) > _REMEMBERED:
                self._runs.popitem(last=False)
        return run


async def _control(request: Request) -> Control:
    control: Control = request.app.state.control
    await control.start()
    return control


Server = Annotated[Control, Depends(_control)]


async def _run(
    server: Server, run_id: Annotated[str, Path(description="A UUID, or the run's own name.")]
) -> RunInfo:
    try:
        return await server.runtime.info(run_id)
    except UnknownRun:
        if run_uuid(run_id) == run_id.lower():
            raise
        raise InvalidValue(
            f"No run is named {brief_json(run_id)}, and it is not a whole UUID."
        ) from None


async def _user(request: Request) -> str | None:
    return request.scope.get("salvor.user")


async def _labels(
    label: Annotated[list[_Pair], Query(description="`key=value`; all must match.")] = [],  # noqa: B006
) -> dict[str, str]:
    if stray := [text for text in label if "=" not in text]:
        raise InvalidValue(f"A label filter is `key=value`, not `{brief(stray[0])}`.")
    return validate_labels(dict(text.split("=", 1) for text in label))


ThisRun = Annotated[RunInfo, Depends(_run)]
User = Annotated[str | None, Depends(_user)]
Labels = Annotated[dict[str, str], Depends(_labels)]
After = Annotated[str | None, Query(min_length=1, description="The `next` of the page before.")]

"""Schedules: each tick of a cron expression is one run, whose id follows from the tick."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import NamedTuple

from ...graph import Graph
from ...log import SECOND, format_time
from ...specs import Config, ConfigError, StoreError
from ...values import Json, SalvorError, brief_json, describe_exception, printable, validate_labels
from ..create import Options, RunIdTaken, Starts
from ..programs.program import Program
from ..supervisor import Supervisor
from ..views import run_uuid
from .queues import QueueFilter, named_tables

_SCHEDULE = {
    "required": ["cron", "run"],
    "properties": {
        "cron": {"type": "string"},
        "run": {"type": "string"},
        "input": True,
        "labels": {"type": "object"},
    },
}

logger = logging.getLogger("salvor")


class _Schedule(NamedTuple):
    """What each tick of a schedule starts."""

    program: Program
    input: Json
    labels: Mapping[str, str]


class Schedules:
    """The schedules in the settings that one worker starts runs for."""

    def __init__(self, supervisor: Supervisor) -> None:
        self.crons: dict[str, str] = {}
        self._programs, self._starts = supervisor.programs, Starts(supervisor)
        self._by_name: dict[str, _Schedule] = {}

    async def load(self, config: Config, selection: QueueFilter) -> None:
        """Read the schedules whose runs this worker would take. It must have their code."""
        for name, table in named_tables(config, "schedules", _SCHEDULE).items():
            try:
                labels = validate_labels(_labels(name, table.get("labels", {}), 0))
                if selection.includes(labels):
                    program = await self._find(table["run"])
                    program.check_input(table.get("input"))
                    self._by_name[name] = _Schedule(program, table.get("input"), labels)
                    self.crons[name] = table["cron"]
            except StoreError:
                raise
            except SalvorError as error:
                raise ConfigError(f"Schedule {brief_json(name)} cannot run: {error}") from None

    async def tick(self, name: str, at: int) -> None:
        program, input, labels = self._by_name[name]
        labels = _labels(name, labels, at)
        run_id = run_uuid(f"schedule:{name}:{labels['scheduled_for']}")
        try:
            await self._starts.start(run_id, program, input, labels, Options(detach=True))
        except RunIdTaken:
            pass  # A worker with older or newer settings has started this tick.
        except StoreError:
            raise
        except SalvorError as error:  # Trying again would not help.
            logger.warning("A schedule missed a tick: %s", printable(describe_exception(error)))

    async def _find(self, name: str) -> Program:
        document = await self._programs.document(f"graph:{name}")
        return self._programs.prepare(name if document is None else Graph.load(document))


def _labels(name: str, labels: Mapping[str, str], at: int) -> dict[str, str]:
    return {**labels, "schedule": name, "scheduled_for": format_time(at * SECOND)}

"""The tables `[schedules.NAME]` of the settings."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields
from typing import Any

from ....log import format_time
from ....specs import Budgets, Config, ConfigError, StoreError
from ....values import Json, SalvorError, brief_json, validate_labels
from ...views import run_uuid
from ..queues import named_tables
from .cron import Cron

SCHEDULE_LABEL, TICK_LABEL = "schedule", "scheduled_for"

_SCHEDULE = {
    "required": ["cron", "run"],
    "properties": {
        "cron": {"type": "string"},
        "run": {"type": "string"},
        "input": True,
        "labels": {"type": "object"},
        "timezone": {"type": "string"},
        "overlap": {"enum": ["allow", "skip", "queue"]},
        "catch_up": {"type": "integer", "minimum": 0, "maximum": 1000},
        "catch_up_seconds": {"type": "number", "minimum": 0, "maximum": 10**9},
        "budgets": {
            "type": "object",
            "properties": {limit.name: True for limit in fields(Budgets)},
            "additionalProperties": False,
        },
    },
}


@dataclass(frozen=True)
class Schedule:
    name: str
    cron: Cron
    run: str
    input: Json
    labels: Mapping[str, str]
    budgets: Budgets | None
    overlap: str
    catch_up: int | None
    catch_up_seconds: float | None

    def run_id(self, tick: int) -> str:
        return run_id_of(self.name, tick)

    def labels_for(self, tick: int) -> dict[str, str]:
        return {**self.labels, SCHEDULE_LABEL: self.name, TICK_LABEL: format_time(tick)}


def run_id_of(name: str, tick: int) -> str:
    return run_uuid(f"schedule:{name}:{format_time(tick)}")


def read_schedules(config: Config) -> list[Schedule]:
    return [_read(*each) for each in named_tables(config, "schedules", _SCHEDULE).items()]


@contextmanager
def blaming(name: str) -> Iterator[None]:
    """Turn a refusal into a `ConfigError` that names the schedule."""
    try:
        yield
    except StoreError:
        raise
    except SalvorError as error:
        raise ConfigError(f"Schedule {brief_json(name)} cannot run: {error}") from None


def _read(name: str, table: Mapping[str, Any]) -> Schedule:
    with blaming(name):
        schedule = Schedule(
            name,
            Cron(table["cron"], table.get("timezone", "UTC")),
            table["run"],
            table.get("input"),
            table.get("labels", {}),
            Budgets(**table["budgets"]) if "budgets" in table else None,
            table.get("overlap", "allow"),
            int(table["catch_up"]) if "catch_up" in table else None,
            table.get("catch_up_seconds"),
        )
        validate_labels(schedule.labels_for(0))
    return schedule

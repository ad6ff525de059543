"""Named queues: which due runs a worker takes, and how many of each kind at a time."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ...specs import DEFAULT_QUEUE, QUEUE_LABEL, Config, ConfigError, RunQuery
from ...values import (
    InvalidValue,
    Json,
    join_violations,
    to_json,
    validate_against_schema,
    validate_labels,
)
from ..queries import as_list

_QUEUE = {"properties": {"concurrency": {"type": "integer", "minimum": 1}}}


@dataclass
class Source:
    """One query for due runs, so that a backlog in one queue costs the others nothing."""

    labels: Mapping[str, str]
    without_labels: list[tuple[str, str | None]]
    queue: str
    limit: int | None

    def query(self, now: int) -> RunQuery:
        return RunQuery(due_by=now, labels=self.labels, without_labels=self.without_labels)


class QueueFilter:
    """The runs that a worker is for: those in `queues`, or in any, that have all the `labels`."""

    def __init__(self, queues: Iterable[str] | None, labels: Mapping[str, str]) -> None:
        self.queues = None if queues is None else as_list(queues)
        self._labels = labels
        if self.queues == []:
            raise InvalidValue("queues is empty; name at least one, or pass None for all of them")
        for name in self.queues or ():
            validate_labels({QUEUE_LABEL: name})

    def includes(self, labels: Mapping[str, str]) -> bool:
        served = self.queues is None or labels.get(QUEUE_LABEL, DEFAULT_QUEUE) in self.queues
        return served and self._labels.items() <= labels.items()

    def sources(self, config: Config) -> list[Source]:
        settings = named_tables(config, "queues", _QUEUE)
        limits = {name: table.get("concurrency") for name, table in settings.items()}
        if self.queues is None:  # A queue that has no settings is served along with the default.
            names = [name for name in limits if name != DEFAULT_QUEUE]
            without: list[tuple[str, str | None]] = [(QUEUE_LABEL, name) for name in names]
        else:
            names, without = list(dict.fromkeys(self.queues)), [(QUEUE_LABEL, None)]
        sources = [
            Source({**self._labels, QUEUE_LABEL: name}, [], name, limits.get(name))
            for name in names
            if self._labels.get(QUEUE_LABEL, name) == name
        ]
        if self.queues is None or DEFAULT_QUEUE in self.queues:
            sources.append(Source(self._labels, without, DEFAULT_QUEUE, limits.get(DEFAULT_QUEUE)))
        return sources


def named_tables(config: Config, key: str, shape: Json) -> Mapping[str, Mapping[str, Any]]:
    """The tables `[key.NAME]` of the settings, checked against the keys in `shape`."""
    if key not in config:
        return {}
    table = {"type": "object", "additionalProperties": False, **shape}
    schema = {"properties": {key: {"type": "object", "additionalProperties": table}}}
    settings = to_json({key: config[key]})
    if violations := validate_against_schema(settings, schema):
        raise ConfigError(f"The `{key}` settings cannot be used: {join_violations(violations)}")
    tables: Mapping[str, Mapping[str, Any]] = settings[key]
    return tables

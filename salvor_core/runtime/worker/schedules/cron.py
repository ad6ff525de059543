"""The instants that a cron expression names in a time zone.

croniter finds times on the wall clock, and the rule for daylight saving is here. An expression
that names its hours fires once for each wall time: the first time round if that is repeated, and
at the jump if it is skipped. One for every hour follows elapsed time, with no gap and no extra.
"""

from __future__ import annotations

import heapq
import re
from bisect import bisect_left
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta, tzinfo

from ....log import SECOND
from ....values import InvalidValue, brief_json

_EPOCH = datetime(1970, 1, 1)
_RANDOM = re.compile(r"(^|[\s,])r($|[\s,(/])", re.IGNORECASE)  # Workers would not agree on it.


class Cron:
    """Times are Unix nanoseconds."""

    def __init__(self, expression: str, timezone: str) -> None:
        from croniter import croniter

        self.expression, self.timezone, self.zone = expression, timezone, _zone(timezone)
        try:
            self._every_hour = croniter(expression).expanded[1] in (["*"], list(range(24)))
            names_a_time = next(self.after(0), None) is not None
        except ValueError:
            names_a_time = False
        if not names_a_time or _RANDOM.search(expression):
            raise InvalidValue(
                f"the cron expression {brief_json(expression)} names no time. Write minute, hour,"
                " day, month and weekday, as in `0 3 * * *`."
            )

    def after(self, at: int) -> Iterator[int]:
        """The ticks later than `at`, earliest first."""
        return self._walk(at // SECOND, +1)

    def until(self, at: int) -> Iterator[int]:
        """The ticks at or before `at`, latest first."""
        return self._walk(at // SECOND + 1, -1)

    def _walk(self, start: int, sign: int) -> Iterator[int]:
        """The ticks beyond the second `start`. With times multiplied by `sign`, all go upward."""
        from croniter import CroniterBadDateError, croniter

        # In a repeated hour, wall times on the other side of `start` may be still to come.
        local = datetime.fromtimestamp(start, self.zone)
        offsets = [sign * _offset(local.replace(fold=fold)) for fold in (0, 1)]
        walls = croniter(self.expression, _EPOCH + timedelta(seconds=start + sign * min(offsets)))
        step = walls.get_next if sign > 0 else walls.get_prev
        found: list[int] = []
        last = sign * start
        while True:
            try:
                instants = sorted(sign * each for each in self._instants(step(datetime)))
            except CroniterBadDateError:
                yield from (sign * each * SECOND for each in sorted(found) if each > last)
                return
            for each in instants:
                heapq.heappush(found, each)
            while instants and found and found[0] <= instants[0]:
                if (each := heapq.heappop(found)) > last:
                    last = each
                    yield sign * each * SECOND

    def _instants(self, wall: datetime) -> list[int]:
        first, second = (int(wall.replace(tzinfo=self.zone, fold=f).timestamp()) for f in (0, 1))
        if first <= second:
            return [first, second] if self._every_hour and first < second else [first]
        if self._every_hour:
            return []
        around = range(second, first + 1)
        jump = bisect_left(around, wall, key=self._wall)
        return [around[jump]]

    def _wall(self, second: int) -> datetime:
        return datetime.fromtimestamp(second, self.zone).replace(tzinfo=None)


def _offset(moment: datetime) -> int:
    return int((moment.utcoffset() or timedelta()).total_seconds())


def _zone(name: str) -> tzinfo:
    if name == "UTC":
        return UTC
    from difflib import get_close_matches
    from zoneinfo import ZoneInfo, available_timezones

    try:
        if name != "localtime":  # It differs from one worker to the next.
            return ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        pass
    near = get_close_matches(name, available_timezones() - {"localtime"}, 1)
    hint = f"Did you mean {near[0]}?" if near else "Write one such as Europe/Berlin."
    raise InvalidValue(f"there is no time zone {brief_json(name)}. {hint}")

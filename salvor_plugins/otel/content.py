"""Content as the text of an attribute, short enough for a collector to take."""

from itertools import islice

from salvor_core import Json
from salvor_core.toolkit import ordered_json

_LONGEST = 32_768  # Characters. A collector drops a whole batch that is too large.


def fitted_text(value: Json) -> str:
    return value[:_LONGEST] if isinstance(value, str) else fitted_json(value)


def fitted_json(value: Json) -> str:
    """Valid JSON that fits. Texts and collections are cut ever shorter until it does."""
    limit = _LONGEST
    while len(text := ordered_json(value)) > _LONGEST:
        limit //= 2
        # Of a list of messages, the latest matter most.
        value = _cut(
            value[max(0, len(value) - limit) :] if isinstance(value, list) else value, limit
        )
        if limit == 0:  # Only a huge number is left.
            return ordered_json(value if isinstance(value, str | list | dict) else None)
    return text


def _cut(value: Json, limit: int) -> Json:
    if isinstance(value, str):
        return value if len(value) <= limit else value[:limit] + "…"
    if isinstance(value, list):
        return [_cut(item, limit) for item in value[:limit]]
    if isinstance(value, dict):
        return {key: _cut(item, limit) for key, item in islice(value.items(), limit)}
    return value

"""Labels: a small map of text that a run carries and is found by."""

from collections.abc import Mapping

from .canonical import to_json
from .display import brief_json
from .errors import InvalidValue

MAX_LABELS = 16
MAX_KEY_BYTES = 64
MAX_LABEL_BYTES = 256


class InvalidLabels(InvalidValue):
    """Labels are not a map of text to text within the limits."""


def validate_labels(labels: Mapping[str, str]) -> dict[str, str]:
    """Return the labels as they will be recorded, or raise `InvalidLabels`."""
    if not isinstance(labels, Mapping) or not all(
        isinstance(part, str) for pair in labels.items() for part in pair
    ):
        raise InvalidLabels("labels must map text to text")
    if len(labels) > MAX_LABELS:
        raise InvalidLabels(f"there are {len(labels)} labels; the limit is {MAX_LABELS}")
    checked: dict[str, str] = to_json(labels)
    for key, value in checked.items():
        for part, text, limit in (("key", key, MAX_KEY_BYTES), ("value", value, MAX_LABEL_BYTES)):
            if len(text.encode()) > limit:
                raise InvalidLabels(
                    f"the {part} of label {brief_json(key)} is too long; the limit is {limit} bytes"
                )
    return checked

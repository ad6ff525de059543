"""Whether one name is a misspelling of another.

A match stops a call, and an object passed on from another step often has many unrelated keys. False
matches are therefore costly, so a typo counts only if it is unlikely to be a real word.
"""

import re
from functools import lru_cache

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[^\W_A-Z]+")
_KEYBOARD = "qwertyuiop asdfghjkl zxcvbnm"
# Pairs that are one typo apart, but are both ordinary words.
_BOTH_WORDS = [
    {*pair.split()}
    for pair in (
        *("form from", "trail trial", "county country", "contact contract", "expert export"),
        *("cost const", "casual causal", "complaint compliant"),
    )
]


def is_near_miss(given: str, wanted: str) -> bool:
    """Whether `given` is `wanted` in another case, with other separators, or with one typo."""
    return given != wanted and max(len(given), len(wanted)) <= 200 and _are_alike(given, wanted)


@lru_cache(maxsize=4096)
def _are_alike(given: str, wanted: str) -> bool:
    typed, meant = _words(given), _words(wanted)
    whole_typed, whole_meant = "".join(typed), "".join(meant)
    if whole_typed == whole_meant:
        return bool(typed) and not given.startswith(("_", "$", "@"))  # `_id` is not `id`.
    if len(typed) != len(meant):
        if any(len(word) == 1 for word in {*typed} ^ {*meant}):
            return False  # `offset_x` beside `offset`.
        return _is_slip(whole_typed, whole_meant, len(whole_meant))
    differing = [pair for pair in zip(typed, meant, strict=True) if pair[0] != pair[1]]
    return len(differing) == 1 and _is_slip(*differing[0], len(whole_meant))


def _words(name: str) -> list[str]:
    return [word.casefold() for word in _WORD.findall(name)]


def _is_slip(typed: str, meant: str, length: int) -> bool:
    """Whether one word is a typo of another, in a name of `length` letters."""
    start = _shared_start(typed, meant)
    end = _shared_start(typed[start:][::-1], meant[start:][::-1])
    extra, missing = typed[start : len(typed) - end], meant[start : len(meant) - end]
    changed = extra + missing
    if len(meant) < 3 or length < 4 or not changed.isalpha() or {typed, meant} in _BOTH_WORDS:
        return False
    if len(extra) == 2 and extra == missing[::-1]:
        return True
    if len(extra) > 1 or len(missing) > 1 or start == 0:  # `rice` and `price`.
        return False
    if extra and missing:  # Most other changes of a letter make a word: `content` and `context`.
        if len(meant) >= 6 and {extra, missing} <= {*"aeiou"}:
            return True
        return length >= 6 and (changed in _KEYBOARD or changed[::-1] in _KEYBOARD)
    if changed == typed[start - 1]:  # A letter doubled, or not doubled.
        return True
    if end == 0:  # An ending makes a plural, a past or a person: `lines`, `created`, `manager`.
        return length >= 6 and extra not in {*"sdr"} and missing not in {*"sr"}
    return length >= 5


def _shared_start(left: str, right: str) -> int:
    pairs = enumerate(zip(left, right, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(left), len(right)))

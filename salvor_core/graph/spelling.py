"""How near two names are."""

import re


def edit_distance(left: bytes, right: bytes) -> int:
    row = list(range(len(right) + 1))
    for i, a in enumerate(left, 1):
        above, row = row, [i]
        for j, b in enumerate(right):
            row.append(min(above[j] + (a != b), above[j + 1] + 1, row[j] + 1))
    return row[-1]


def bare(name: str) -> str:
    """A name without its case and punctuation."""
    return re.sub(r"[\W_]", "", name.casefold())


def is_slip(written: str, meant: str) -> bool:
    """Whether two names differ only by case, punctuation, one letter, or two swapped letters.

    Short names and numbered ones, such as `date` and `data` or `line1` and `line2`, are not slips.
    """
    left, right = bare(written), bare(meant)
    if left == right:
        return bool(left) and written != meant
    if abs(len(left) - len(right)) > 1 or not 5 <= max(len(left), len(right)) <= 64:
        return False
    if re.findall(r"\d", left) != re.findall(r"\d", right):
        return False
    distance = edit_distance(left.encode(), right.encode())
    return distance == 1 or (distance == 2 and sorted(left) == sorted(right))

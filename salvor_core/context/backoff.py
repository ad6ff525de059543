"""The one retry policy, for tools and for models."""

import random

_jitter = random.SystemRandom()


def backoff(failures: int, first: float, longest: float) -> float:
    """Seconds to wait after this many failures: doubling, with jitter so that runs spread out."""
    return min(first * 2.0 ** min(failures - 1, 30), longest) * _jitter.uniform(0.5, 1.0)

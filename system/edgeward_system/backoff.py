"""How long to wait before trying again."""

import random


def backoff_s(failures: int, *, first_s: float, longest_s: float) -> float:
    """Doubles with each failure, and is drawn from the upper half so that a fleet falls out of step."""
    return min(longest_s, first_s * 2.0 ** min(failures, 30)) * random.uniform(0.5, 1)

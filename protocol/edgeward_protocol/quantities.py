"""Durations and sizes as people write and read them."""

import re

from edgeward_protocol.errors import BadInput

_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_DURATION_PART = r"(\d{1,9}(?:\.\d+)?)\s*(ms|s|m|h|d)"


def parse_duration(text: str) -> float:
    """Seconds from `90`, `90s`, `10m` or `1h30m`."""
    spelt = text.strip().lower()
    if re.fullmatch(r"\d{1,9}(\.\d+)?", spelt):
        return float(spelt)
    if not re.fullmatch(rf"(?:{_DURATION_PART}\s*){{1,5}}", spelt):
        raise BadInput(f'"{text[:80]}" is not a duration: write it as 30s, 10m, 1h30m or 7d')
    return sum(float(number) * _SECONDS[unit] for number, unit in re.findall(_DURATION_PART, spelt))


def format_bytes(count: float) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"

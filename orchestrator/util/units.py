"""Counts, sizes and durations as people write and read them."""

import operator
import re
from contextlib import suppress
from datetime import timedelta
from decimal import Decimal
from typing import Any

from orchestrator.errors import CheckpointError

_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)
_SECONDS = {"ms|msecs?": 0.001, "s|secs?|seconds?": 1, "m|mins?|minutes?": 60}
_SECONDS |= {"h|hrs?|hours?": 3600, "d|days?": 86400}
_DURATION = re.compile(rf"\s*(\d+\.?\d*|\.\d+)\s*({'|'.join(_SECONDS)})(?![a-z])\s*")


def parse_count(name: str, value: Any, least: int = 1) -> int:
    """An integer of Python, NumPy or torch. `name` is the argument's."""
    with suppress(TypeError):
        if not isinstance(value, bool) and least <= (count := operator.index(value)) < 1 << 63:
            return count
    raise CheckpointError(f"{name} must be a whole number from {least} up, not {value!r}")


def parse_duration(name: str, value: Any) -> float:
    """Seconds, from a number, a `timedelta` or text such as `10min`. `name` is the argument's."""
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(value, str):
        seconds = parse_seconds(value.lower()) or value
    with suppress(TypeError, ValueError):
        if not isinstance(value, bool) and 0 <= float(seconds) < 1e9:
            return float(seconds)
    raise CheckpointError(
        f"{name} must be a number of seconds, or a time such as '30s' or '10min', not {value!r}"
    )


def parse_timeout(name: str, value: Any) -> float:
    if not (seconds := parse_duration(name, value)):
        raise CheckpointError(f"{name} must be above 0 seconds, not {value!r}")
    return seconds


def parse_size(size: int | str) -> int:
    """`5GB` and `1.5gb` count in thousands, `500 MiB` in 1,024s, and a bare number is bytes."""
    count = 0
    if match := _SIZE.fullmatch(str(size).strip()):
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        count = int(Decimal(number) * (1024 if binary else 1000) ** power)
    if count < 1:
        raise CheckpointError(f"{size!r} is not a size; write it like 5GB, 1.5GB or 500MiB")
    return count


def parse_seconds(text: str) -> float | None:
    """Such as `30s`, `10 min`, `1.5h` or `1h30m`. None if it is no time."""
    if _DURATION.sub("", text):
        return None
    return sum(
        float(number) * seconds
        for number, unit in _DURATION.findall(text)
        for names, seconds in _SECONDS.items()
        if re.fullmatch(names, unit)
    )


def format_size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.{0 if unit == 'B' else 1}f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def format_seconds(seconds: float) -> str:
    if seconds < 1:
        return f"{1000 * seconds:.0f} ms"
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"

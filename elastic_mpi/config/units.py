"""Parses and formats durations and sizes, as people and batch systems write them."""

from __future__ import annotations

import re

_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d{1,2})?"

_SECONDS = {
    name: seconds
    for seconds, names in {
        0.001: "ms millisecond milliseconds",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
        604800: "w week weeks",
    }.items()
    for name in names.split()
}

# A lone letter is binary, because that is how Slurm reads --mem=4G.
_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgtp", start=1)
    for suffix, base in {"": 1024, "i": 1024, "ib": 1024, "b": 1000}.items()
}


def parse_duration(text: str) -> float:
    """Parse `90`, `90s`, `1h30m` or Slurm's `MM:SS`, `HH:MM:SS` and `D-HH[:MM[:SS]]` as seconds."""
    text = text.strip().lower()
    if re.fullmatch(_NUMBER, text):
        return float(text)
    if match := re.fullmatch(r"(\d+)-(\d+)(?::(\d+))?(?::(\d+))?", text):
        return _clock(*match.groups("0"))
    if match := re.fullmatch(r"(?:(\d+):)?(\d+):(\d+)", text):
        return _clock("0", *match.groups("0"))
    term = rf"({_NUMBER})\s*([a-z]+)\s*"
    terms = re.findall(term, text)
    if terms and not re.sub(term, "", text) and all(unit in _SECONDS for _, unit in terms):
        return float(sum(float(number) * _SECONDS[unit] for number, unit in terms))
    raise ValueError("is not a duration. Write it like 90s, 10m, 2h or 1-12:00:00")


def seconds_in(duration: object) -> float:
    """Convert a number, a `timedelta` or a text that `parse_duration` reads to seconds."""
    if hasattr(duration, "total_seconds"):
        return float(duration.total_seconds())
    return parse_duration(str(duration))


def _clock(days: str, hours: str, minutes: str, seconds: str) -> float:
    return ((float(days) * 24 + float(hours)) * 60 + float(minutes)) * 60 + float(seconds)


def parse_size(text: str) -> int:
    """Parse `4e9`, `4GB`, `4 GiB` or Slurm's `4G`, which is 4 GiB, as bytes."""
    match = re.fullmatch(rf"({_NUMBER})\s*([a-z]*)", text.strip().lower())
    if not match or match[2] not in _BYTES:
        raise ValueError("is not a size. Write it like 4GB, 4GiB or 4G")
    return round(float(match[1]) * _BYTES[match[2]])


def format_duration(seconds: float) -> str:
    """Write a duration briefly, as in `0.4s`, `40s`, `2m05s` or `1d12h`."""
    if seconds < 0:
        return "-" + format_duration(-seconds)
    if seconds < 9.95:
        return f"{round(seconds, 1):g}s"
    whole = round(seconds)
    for large, size, small, step in (
        ("d", 86400, "h", 3600),
        ("h", 3600, "m", 60),
        ("m", 60, "s", 1),
    ):
        if whole >= size:
            rest = whole % size // step
            return f"{whole // size}{large}" + (f"{rest:02}{small}" if rest else "")
    return f"{whole}s"


def format_size(size: float) -> str:
    """Write a size briefly and in decimal units, as in `512 B` or `2.15 GB`."""
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} PB"

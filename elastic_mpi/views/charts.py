"""Computes the geometry of the report's charts. Both axes run from 0 to 100, and y points down."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from elastic_mpi.config.units import format_duration
from elastic_mpi.views.model import KINDS, Overview, Section

MAX_TICKS = 10

_TICK_STEPS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 43200)
_DAY = 86400


@dataclass(frozen=True)
class Axis:
    """The time axis, which maps a time to an x."""

    start_at: float
    end_at: float

    def x(self, at: float) -> float:
        share = (at - self.start_at) / max(self.end_at - self.start_at, 1e-3)
        return round(100 * min(max(share, 0.0), 1.0), 2)

    def ticks(self) -> list[tuple[float, str]]:
        length = self.end_at - self.start_at
        days = _DAY * math.ceil(length / _DAY / MAX_TICKS)
        step = next((step for step in _TICK_STEPS if length <= step * MAX_TICKS), days)
        offsets = range(0, int(length) + 1, step)
        return [(self.x(self.start_at + offset), format_duration(offset)) for offset in offsets]


@dataclass(frozen=True)
class Column:
    """The mean numbers of threads in an interval: on offer, and spent on each of `KINDS`."""

    start_at: float
    end_at: float
    offered: float
    spent: tuple[float, ...]


def first_worker_at(section: Section) -> float | None:
    """Return the time at which the section's first worker joined."""
    return next((change.at for change in section.changes if change.state == "active"), None)


def section_columns(section: Section, overview: Overview) -> list[Column]:
    """Make a column for each interval of the history's grid in which the section had workers."""
    begin = first_worker_at(section)
    if begin is None:
        return []
    # A clock that was set back can date a section's end after the pool's.
    end = min(section.ended_at or math.inf, overview.pool.as_of)
    usage = section.usage
    origin = overview.pool.started_at
    step = _step(overview)
    first = round((usage.start_at - origin) / step) if usage else 0
    series: list[list[float]] = [getattr(usage, kind) if usage else [] for kind in KINDS]
    columns = []
    for index in range(int((begin - origin) / step), math.ceil((end - origin) / step)):
        left = max(begin, origin + index * step)
        right = min(end, origin + (index + 1) * step)
        if right > left:
            seconds = (v[index - first] if 0 <= index - first < len(v) else 0.0 for v in series)
            spent = tuple(value / (right - left) for value in seconds)
            columns.append(Column(left, right, section.peak_threads, spent))
    return columns


def pool_columns(lanes: Iterable[Sequence[Column]], overview: Overview) -> list[Column]:
    """Add up the sections' columns for the whole pool."""
    origin = overview.pool.started_at
    step = _step(overview)
    sums: dict[int, list[float]] = defaultdict(lambda: [0.0] * (1 + len(KINDS)))
    for lane in lanes:
        for column in lane:
            total = sums[int(((column.start_at + column.end_at) / 2 - origin) / step)]
            for index, threads in enumerate((column.offered, *_capped(column))):
                total[index] += threads * (column.end_at - column.start_at)
    columns = []
    for index in range(min(sums, default=0), max(sums, default=-1) + 1):
        left = origin + index * step
        right = min(left + step, overview.pool.as_of)
        offered, *spent = (seconds / (right - left) for seconds in sums[index])
        columns.append(Column(left, right, offered, tuple(spent)))
    return columns


def areas(columns: Sequence[Column], axis: Axis, top: float) -> list[tuple[str, str]]:
    """Return each kind with its SVG path, back to front. `top` threads reach y = 0."""
    if not columns or not top:
        return []
    levels = [(*accumulate(_capped(column)), column.offered) for column in columns]
    paths = []
    for index, kind in enumerate((*KINDS, "idle")):
        heights = [level[index] / top for level in levels]
        paths.append((kind, "".join(_outline(columns, heights, axis))))
    # A layer that adds nothing would still bleed around the edges of the one in front.
    behind = [path for i, path in enumerate(paths) if i == 0 or path[1] != paths[i - 1][1]]
    return behind[::-1]


def _outline(columns: Sequence[Column], heights: Sequence[float], axis: Axis) -> Iterator[str]:
    yield f"M{axis.x(columns[0].start_at):g} 100"
    level = 100
    for column, height in zip(columns, heights, strict=True):
        y = round(100 * (1 - height))
        if y != level:
            yield f"H{axis.x(column.start_at):g}V{y}"
            level = y
    yield f"H{axis.x(columns[-1].end_at):g}V100Z"


def _capped(column: Column) -> tuple[float, ...]:
    """Scale the spent threads down to those on offer.

    A task's time is spread over its intervals by estimate, so the sum can overshoot.
    """
    total = sum(column.spent)
    scale = column.offered / total if total > column.offered else 1.0
    return tuple(threads * scale for threads in column.spent)


def _step(overview: Overview) -> float:
    """Return the width of the history's grid, in seconds."""
    steps = (section.usage.step for section in overview.sections if section.usage)
    # With no work to show, the grid only has to be fine enough for arrivals and departures.
    return next(steps, max(overview.pool.as_of - overview.pool.started_at, 1.0) / 160)

"""Renders the pool's history as one HTML page, with no script and nothing to fetch."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass

import jinja2
import msgspec

from elastic_mpi.config.units import format_size
from elastic_mpi.core.text import counted, one_line, shorten
from elastic_mpi.views import charts, words
from elastic_mpi.views.model import Overview, Section

FAILURES_SHOWN = 200
CRASHES_SHOWN = 50  # This limit holds for each lane.


@dataclass(frozen=True)
class Marker:
    """An event that is drawn on a lane."""

    kind: str
    x: float
    title: str


@dataclass(frozen=True)
class Lane:
    """One section's row in the chart."""

    section: Section
    waits: list[tuple[str, float, float]]  # Each has a state, and the x of its start and end.
    areas: list[tuple[str, str]]
    markers: list[Marker]


def report_page(overview: Overview) -> str:
    axis = charts.Axis(overview.pool.started_at, overview.pool.as_of)
    sections = sorted(overview.sections, key=lambda s: s.joined_at or s.submitted_at or 0)
    columns = [charts.section_columns(section, overview) for section in sections]
    crashes = _crashes(overview, axis)
    lanes = [
        Lane(
            section,
            _waits(section, axis),
            charts.areas(own, axis, section.peak_threads),
            _changes(section, axis) + crashes[section.id][-CRASHES_SHOWN:],
        )
        for section, own in zip(sections, columns, strict=True)
    ]
    together = charts.pool_columns(columns, overview)
    threads = math.ceil(round(max((column.offered for column in together), default=0), 2))
    return _template().render(
        msgspec.structs.asdict(overview),
        ticks=axis.ticks(),
        lanes=lanes,
        threads=threads,
        pool_areas=charts.areas(together, axis, threads),
        failures=overview.failures[-FAILURES_SHOWN:],
        failures_hidden=max(0, len(overview.failures) - FAILURES_SHOWN),
        failed_sections=[section for section in sections if section.state == "failed"],
        gaps=words.gaps_in_words(overview),
    )


def _waits(section: Section, axis: charts.Axis) -> list[tuple[str, float, float]]:
    ends = [change.at for change in section.changes[1:]] + [axis.end_at]
    return [
        (change.state, axis.x(change.at), axis.x(end))
        for change, end in zip(section.changes, ends, strict=False)
        if change.state in ("pending", "starting", "draining")
    ]


def _changes(section: Section, axis: charts.Axis) -> list[Marker]:
    markers = []
    if at := section.joined_at:
        markers.append(Marker("joined", axis.x(at), f"joined at {words.date(at)}"))
    if at := section.ended_at:
        title = f"{section.state} at {words.date(at)}: {section.reason or 'no reason known'}"
        markers.append(Marker(f"end {section.state}", axis.x(at), title))
    return markers


def _crashes(overview: Overview, axis: charts.Axis) -> dict[str | None, list[Marker]]:
    markers = defaultdict(list)
    for story in overview.stories:
        for step in story.steps:
            if step.verdict in ("crashed", "bystander"):
                title = f"{story.call or story.key} {words.step_in_words(step)}"
                markers[step.section].append(Marker("crash", axis.x(step.at), title))
    return markers


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("elastic_mpi.views", "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals["words"] = words
    environment.filters.update(
        counted=counted,
        duration=words.compute_time,
        size=format_size,
        number="{:,}".format,
        brief=lambda text, limit: shorten(one_line(text or ""), limit),
    )
    return environment.get_template("report.html")

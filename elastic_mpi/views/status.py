"""Lays out the pool on one screen, for `elastic-mpi status`."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import chain, zip_longest

from rich.text import Text

from elastic_mpi.config.units import format_duration, format_size
from elastic_mpi.core.text import counted, one_line, shorten
from elastic_mpi.views import words
from elastic_mpi.views.model import STATES, Fleet, Overview, Script, Section, Tasks
from elastic_mpi.views.terminal import headings, line, span, state, table

MIN_ROWS = 6
QUEUE_REASONS = 3
JOBS_NAMED = 4
WARNINGS = 2
STALLS = 3


def status_lines(overview: Overview, height: int | None) -> list[Text]:
    """Fill about `height` lines, or with `None` as many as it takes to show every section."""
    head = _headline(overview)
    foot = table([(span(label, "bold"), text) for label, text in _totals(overview)])
    if overview.omitted.damaged_records:
        foot.append(span("The journal is damaged, so the totals may be too low.", "yellow"))
    sections = overview.sections
    if height is not None:
        sections = [section for section in sections if section.state != "pending"]
    room = len(sections) if height is None else max(MIN_ROWS, height - len(head + foot) - 4)
    shown = _choose_sections(sections, room)
    body = [*_table(shown), Text()] if shown else []
    if hidden := len(sections) - len(shown):
        body.insert(-1, span(f"... and {hidden:,} more (--all shows them)", "dim"))
    return [*head, Text(), *body, *foot]


def _headline(overview: Overview) -> list[Text]:
    pool = overview.pool
    lines = [line(span("Pool ", "bold"), state(pool.state), " ", words.pool_in_words(pool))]
    if pool.state == "running" and pool.dashboard:
        lines[0].append(span(f", dashboard at {pool.dashboard}"))
    if pool.state in ("crashed", "unreachable"):
        lines.append(span("This is how its journal last saw it.", "dim"))
    return lines


def _choose_sections(sections: list[Section], room: int) -> list[Section]:
    """Choose the newest of each state in turn, so that 400 active sections hide no failed one."""
    newest = sorted(sections, key=lambda s: s.ended_at or s.joined_at or 0, reverse=True)
    live = [section for section in newest if not section.ended_at]
    # While all live sections fit with room to spare, history pushes none of them out.
    certain = live if len(live) <= room - 2 else []
    rest = newest if not certain else [section for section in newest if section.ended_at]
    by_state = ([s for s in rest if s.state == name] for name in reversed(STATES))
    in_turn = [section for section in chain(*zip_longest(*by_state)) if section]
    chosen = (certain + in_turn)[:room]
    return sorted(chosen, key=lambda s: (bool(s.ended_at), s.joined_at or s.submitted_at or 0))


def _table(sections: list[Section]) -> list[Text]:
    # Most pools repeat nothing, and the reasons need the room.
    costs = ["lost", "repeated"] if any(s.tasks_repeated for s in sections) else ["lost"]
    titles = ["SECTION", "STATE", "WORKERS", "JOB", "AGE", "LEFT", "DONE"]
    titles += [*(kind.upper() for kind in costs), "WHY"]
    rows = [_row(section, costs) for section in sections]
    return table([headings(*titles), *rows], right=(2, *range(4, len(titles) - 1)))


def _row(section: Section, costs: list[str]) -> list[Text | str]:
    joined = section.joined_at is not None
    wasted = (getattr(section.compute, kind) for kind in costs)
    workers = f"{section.workers}/{section.ranks}" if joined and not section.ended_at else "-"
    return [
        shorten(section.id if joined else section.name, 32),
        state(section.state),
        workers,
        section.job or "-",
        format_duration(section.age),
        "-" if section.time_left is None else format_duration(section.time_left),
        f"{section.tasks_done:,}" if joined else "-",
        *(words.compute_time(seconds) if seconds else "-" for seconds in wasted),
        shorten(one_line(section.reason or ""), 200),
    ]


def _totals(overview: Overview) -> list[tuple[str, Text | str]]:
    """Make the labelled lines below the table of sections."""
    counts = [line(f"{n:,} ", state(name)) for name, n in overview.section_counts.items() if n]
    sections = Text(", ").join(counts) if counts else span("none yet")
    if workers := sum(section.workers for section in overview.sections):
        threads = sum(section.threads for section in overview.sections)
        sections.append(f"; {counted(workers, 'worker')}, {counted(threads, 'thread')}")
    # A live coordinator says which stalls still last.
    notes = (note for note in overview.notes if not note.stall or overview.stalls is None)
    stalls = (overview.stalls or [])[:STALLS]
    room = min(WARNINGS, STALLS - len(stalls))
    warnings = [note for note in notes if note.level != "info"][-room:] if room else []
    return [
        ("Sections", sections),
        *(("Queued", text) for text in _queue(overview.sections)),
        *(("Fleet", text) for text in _fleet(overview)),
        *_bans(overview),
        ("Tasks", _tasks(overview)),
        *_progress(overview.tasks),
        ("Kept", _kept(overview)),
        ("Churn", _churn(overview)),
        *_coordinators(overview),
        ("Cost", words.bill_in_words(overview.core_hours)),
        *(("Stalled", span(shorten(one_line(text), 400), "red")) for text in stalls),
        *(("Warning", span(shorten(one_line(note.text), 300), "yellow")) for note in warnings),
    ]


def _queue(sections: list[Section]) -> list[str]:
    """Describe the queued jobs, grouped by the reason for which they wait."""
    by_reason: dict[str, list[Section]] = defaultdict(list)
    for section in sections:
        if section.state == "pending":
            by_reason[one_line(section.reason or "no reason given yet")].append(section)
    groups = sorted(by_reason.items(), key=lambda group: -len(group[1]))
    lines = []
    for reason, jobs in groups[:QUEUE_REASONS]:
        named = [job.job or job.id for job in jobs[:JOBS_NAMED]]
        if len(jobs) > JOBS_NAMED:
            named.append("...")
        waited = format_duration(max(job.age for job in jobs))
        lines.append(f"{counted(len(jobs), 'job')} for {waited} ({', '.join(named)}): {reason}")
    if others := sum(len(jobs) for _, jobs in groups[QUEUE_REASONS:]):
        lines.append(f"{counted(others, 'job')} for other reasons (--all shows them)")
    return lines


def _fleet(overview: Overview) -> list[Text]:
    fleet = overview.fleet
    if fleet is None or not (fleet.maximum or fleet.paused):
        return []
    if len(fleet.scripts) < 2:
        return [_target(fleet)]
    live = Counter(s.script for s in overview.sections if s.state in ("active", "draining"))
    return [
        line(f"{shorten(one_line(script.name), 60)} has {live[script.name]} and ", _target(script))
        for script in fleet.scripts
    ]


def _target(fleet: Fleet | Script) -> Text:
    text = span(f"wants {counted(fleet.wanted or 0, 'section')}")
    if fleet.minimum != fleet.maximum:
        text.append(f" (between {fleet.minimum} and {fleet.maximum})")
    if fleet.paused:
        text.append(span(f"; paused: {shorten(one_line(fleet.paused), 300)}", "red"))
    return text


def _bans(overview: Overview) -> Iterator[tuple[str, str]]:
    if overview.bans:
        hosts = ", ".join(f"{b.host} for {format_duration(b.time_left)}" for b in overview.bans)
        yield "Banned", f"{shorten(one_line(hosts), 200)} (elastic-mpi unban)"


def _tasks(overview: Overview) -> Text:
    tasks = overview.tasks
    text = span(f"{tasks.finished:,} finished, ")
    if tasks.repeated:
        text.append(f"{tasks.repeated:,} repeated, ")
    cancelled = f" ({tasks.cancelled:,} cancelled but still busy)" if tasks.cancelled else ""
    text.append(f"{tasks.running:,} running{cancelled}, {tasks.waiting:,} waiting")
    if tasks.failed:
        return line(text, ", ", span(f"{tasks.failed:,} failed", "red"), " (elastic-mpi explain)")
    return line(text, ", 0 failed")


def _progress(tasks: Tasks) -> Iterator[tuple[str, str]]:
    if row := tasks.oldest:
        age = format_duration(row.age or 0)
        key = shorten(one_line(row.key), 60)
        yield "Oldest", f"{key}, for {age} on {row.host} (elastic-mpi tasks)"
    if tasks.rate:
        left = tasks.time_left and f"; about {format_duration(max(1, round(tasks.time_left)))} left"
        yield "Rate", f"{words.rate_in_words(tasks.rate)}{left or ''}"


def _kept(overview: Overview) -> str:
    kept = overview.kept
    text = f"{counted(kept.results, 'result')}, {format_size(kept.bytes)}"
    if kept.limit:
        text += f" of {format_size(kept.limit)}"
    if kept.mirrored:
        text += f"; {kept.mirrored:,} copied to other sections"
    if kept.reused:
        text += f"; {kept.reused:,} reused from an earlier run"
    return text


def _coordinators(overview: Overview) -> Iterator[tuple[str, str]]:
    if overview.pool.standbys:
        yield "Standby", f"{overview.pool.standbys:,} ready to take over"
    if takeovers := overview.takeovers:
        changes = overview.pool.coordinators - 1
        count = f"{counted(changes, 'time')}, the last " if changes > 1 else ""
        yield "Moved", f"{count}{words.takeover_in_words(takeovers[-1])}"


def _churn(overview: Overview) -> str:
    compute = overview.compute
    tasks = overview.tasks
    costs = []
    if tasks.interrupted:
        attempts = counted(tasks.interrupted, "interrupted attempt")
        costs.append(f"{words.compute_time(compute.lost)} of compute lost in {attempts}")
    if tasks.repeated:
        attempts = counted(tasks.repeated, "attempt")
        costs.append(f"{words.compute_time(compute.repeated)} of compute repeated in {attempts}")
    text = "; ".join(costs) or "no compute lost"
    if compute.goodput is not None:
        text += f"; goodput {words.percent(compute.goodput)}"
    return text

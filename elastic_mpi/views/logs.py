"""Shows what a task or a section has printed, for `elastic-mpi logs`."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator

from rich.text import Text

from elastic_mpi.core.progress.present import Matches
from elastic_mpi.core.text import counted, one_line, plain
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.site.jobs.log_files import last_bytes
from elastic_mpi.store.journal.output_log import OutputEntry
from elastic_mpi.store.journal.output_search import FoundOutput, find_output
from elastic_mpi.views import words
from elastic_mpi.views.model import Overview, Section
from elastic_mpi.views.overview import overview_of
from elastic_mpi.views.source import Reading, ask
from elastic_mpi.views.terminal import block, span

LOG_BYTES = 100_000
# This matches what a progress bar has overwritten.
_OVERWRITTEN = re.compile(r"^.*\r(?=[^\r\n])", re.MULTILINE)


def log_lines(reading: Reading, subject: str, limit: int) -> list[Text]:
    """Return the last `limit` lines of a task's or a section's output, or with 0 all of them."""
    overview = overview_of(reading)
    sections = overview.sections_called(subject)
    found = _find(reading, subject, sections)
    if sections:
        lines = list(_passages(found.entries, name_tasks=True)) or _read_job_log(sections[-1])
    elif len(found.keys) > 1:
        title = f"{'Over ' if found.more else ''}{len(found.keys):,} tasks match."
        return [span(f"{title} Give more of a key.", "bold"), *map(span, found.keys)]
    else:
        lines = list(_passages(found.entries, name_tasks=False))
        if not lines:
            return [_explain_missing_output(reading, overview, subject)]
    if limit and len(lines) > limit:
        hidden = counted(len(lines) - limit, "earlier line")
        lines = [_remark(f"{hidden} left out (--lines 0 shows them)"), *lines[-limit:]]
    elif found.more:
        lines.insert(0, _remark("earlier output left out"))
    printers = {entry.section for entry in found.entries}
    logs = {s.log: None for s in overview.sections if s.log and (s in sections or s.id in printers)}
    return lines + [_remark(f"the job's whole log is {log}") for log in list(logs)[-3:]]


def _find(reading: Reading, subject: str, sections: list[Section]) -> FoundOutput:
    ids = [section.id for section in sections]
    if reading.journal:
        return find_output(reading.journal.parent, subject, ids)
    return ask(reading, "logs", FoundOutput, subject=subject, sections=ids)


def _passages(entries: list[OutputEntry], *, name_tasks: bool) -> Iterator[Text]:
    """Group consecutive output from the same rank and tasks under one heading."""

    def source(entry: OutputEntry) -> object:
        return entry.section, entry.rank, entry.excerpt.writers

    for _, group in itertools.groupby(entries, source):
        passage = list(group)
        yield _remark(_heading(passage[0], name_tasks=name_tasks))
        text = ""
        for excerpt in (entry.excerpt for entry in passage):
            if excerpt.omitted:
                yield from _as_lines(text)
                yield _remark(f"{counted(excerpt.omitted, 'character')} left out")
                text = ""
            text += excerpt.text
        yield from _as_lines(text)


def _heading(entry: OutputEntry, *, name_tasks: bool) -> str:
    keys = [key for _, key in entry.excerpt.writers]
    place = f"{words.date(entry.at)}, section {entry.section}, rank {entry.rank}, host {entry.host}"
    if len(keys) > 1:
        more = f" or {len(keys) - 3:,} more" if len(keys) > 3 else ""
        return f"{place}, from one of the tasks {', '.join(keys[:3])}{more}"
    return f"{place}, task {keys[0]}" if keys and name_tasks else place


def _as_lines(text: str) -> list[Text]:
    return block(_OVERWRITTEN.sub("", text), 0) if plain(text).strip() else []


def _read_job_log(section: Section) -> list[Text]:
    """Read the job's own log, for a job that never joined or whose output the pool cannot see."""
    if section.log is None:
        return [_remark(f"the pool has no output of section {section.id}, and knows no log of it")]
    try:
        return _as_lines(last_bytes(section.log, LOG_BYTES).decode(errors="backslashreplace"))
    except OSError as error:
        raise ElasticMPIError(
            f"The pool has no output of section {section.id}, and its log {section.log} cannot be "
            f"read: {error.strerror}."
        ) from None


def _explain_missing_output(reading: Reading, overview: Overview, subject: str) -> Text:
    """Say that a task has printed nothing, or raise if no such task is known."""
    keys = [story.key for story in overview.stories]
    if reading.contact:
        matches = ask(reading, "explain", Matches, subject=subject, exactly=False)
        keys += [row.key for row in matches.found.tasks]
    if not any(subject in key for key in keys):
        raise ElasticMPIError(
            f"No section or job is called {one_line(subject)!r}, and no task with that in its key "
            "has output. It printed nothing, or its output is among the oldest of very much."
        )
    return _remark(f"the pool has no output of task {one_line(subject)}")


def _remark(text: str) -> Text:
    return span(f"--- {text}", "dim")

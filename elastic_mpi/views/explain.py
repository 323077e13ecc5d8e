"""Tells the story of one task or section, for `elastic-mpi explain`."""

from __future__ import annotations

import time
from collections.abc import Sequence

from rich.text import Text

from elastic_mpi.config.units import format_duration
from elastic_mpi.core.progress.present import Matches, TaskDetails, TaskList, TaskRow
from elastic_mpi.core.text import counted, one_line, shorten
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.views import words
from elastic_mpi.views.model import KINDS, Overview, Section, Step, Story
from elastic_mpi.views.tasks import details_lines, headline, task_table
from elastic_mpi.views.terminal import STYLES, block, headings, line, span, state, table

MAX_LISTED = 30
MAX_STORIES = 3
INDENT = 10  # This puts a step's details to the right of its time of day.


def explain_lines(
    overview: Overview, subject: str | None, live: Matches | None = None
) -> list[Text]:
    """Explain the task or section that `subject` names, or without one list what has failed.

    `live` has the tasks that the coordinator finds for the subject.
    """
    if not subject:
        return _list_failures(overview)
    live = live or Matches(TaskList([]), [])
    stories = {story.key: story for story in overview.stories}
    rows = {row.key: row for row in live.found.tasks}
    calls = {key: story.call for key, story in stories.items()}
    calls |= {key: row.call for key, row in rows.items()}
    exact = [subject] if subject in calls else []
    if sections := overview.sections_called(subject):
        of_task = [Text(), *_explain_task(stories.get(subject), live.details)] if exact else []
        return _explain_sections(overview, sections) + of_task
    keys = (
        exact
        or [key for key in calls if key.startswith(subject)]
        or [key for key, call in calls.items() if subject in f"{key}\n{call or ''}"]
    )
    if len(keys) == 1:
        details = [each for each in live.details if each.row.key == keys[0]]
        return _explain_task(stories.get(keys[0]), details)
    if keys:
        past = [stories[key] for key in keys if key not in rows]
        return _list_matches([rows[key] for key in keys if key in rows], past, more=live.found.more)
    if sections := [section for section in overview.sections if section.id.startswith(subject)]:
        return _explain_sections(overview, sections)
    unknown = (
        f"No section, job or task matches {one_line(subject)!r}. A task that had no trouble is "
        "known only while the pool runs and holds it. 'elastic-mpi tasks' lists what runs, and "
        "'elastic-mpi explain' lists what failed."
    )
    raise ElasticMPIError(" ".join([unknown, *words.gaps_in_words(overview)]))


def _list_matches(rows: list[TaskRow], stories: list[Story], *, more: bool) -> list[Text]:
    count = f"{'At least ' if more else ''}{len(rows) + len(stories):,}"
    lines = [span(f"{count} tasks match. Give more of a key to pick one.", "bold")]
    if rows:
        lines += task_table(rows)
    if rows and stories:
        lines.append(Text())
    if stories:
        lines += _list_tasks(sorted(stories, key=lambda story: story.outcome == "failed"))
    return lines


def _explain_task(story: Story | None, details: list[TaskDetails]) -> list[Text]:
    """Tell a task's story. Unless that has ended, add what the coordinator knows of it now."""
    has_ended = story and story.outcome != "unfinished"
    current = [d for d in details if d.row.state in ("running", "waiting") or not has_ended]
    if not current:
        assert story is not None
        return [*headline(TaskRow(story.key, story.call, story.outcome)), *_task_story(story)]
    lines = headline(current[0].row) + ([*_task_story(story), Text()] if story else [])
    return lines + [text for each in current for text in (Text(), *details_lines(each))][1:]


def _list_failures(overview: Overview) -> list[Text]:
    failed = [section for section in overview.sections if section.state == "failed"]
    lost = [section for section in overview.sections if section.state == "lost"]
    lines = [] if overview.failures or failed else [span("No task or section has failed."), Text()]
    if stories := overview.failures:
        title = span(f"{counted(len(stories), 'task')} failed:", "bold")
        lines += [title, *_list_tasks(stories), Text()]
    for sections, what in ((failed, "failed"), (lost, "vanished without explanation")):
        if sections:
            title = span(f"{counted(len(sections), 'section')} {what}:", "bold")
            lines += [title, *_list_sections(sections), Text()]
    if takeovers := overview.takeovers:
        moves = counted(overview.pool.coordinators - 1, "time")
        rows = [
            (words.date(each.at), words.takeover_in_words(each)) for each in takeovers[-MAX_LISTED:]
        ]
        title = span(f"The coordinator has moved {moves}:", "bold")
        lines += [title, *table(rows), *_omitted_line(len(takeovers)), Text()]
    lines += [span(gap, "dim") for gap in words.gaps_in_words(overview)]
    return [*lines, span("'elastic-mpi explain KEY' or 'explain SECTION' tells one story.", "dim")]


def _list_tasks(stories: Sequence[Story]) -> list[Text]:
    rows = [
        (
            story.key,
            shorten(story.call or "-", 60),
            shorten(words.failure_in_words(story), 120)
            if story.outcome == "failed"
            else f"{story.outcome}, after {counted(story.attempts, 'attempt')} with no result",
        )
        for story in stories[-MAX_LISTED:]
    ]
    return table([headings("KEY", "CALL", "OUTCOME"), *rows]) + _omitted_line(len(stories))


def _list_sections(sections: Sequence[Section]) -> list[Text]:
    rows = [
        (section.id, state(section.state), section.job or "-", shorten(section.reason or "", 200))
        for section in sections[-MAX_LISTED:]
    ]
    return table([headings("SECTION", "STATE", "JOB", "WHY"), *rows]) + _omitted_line(len(sections))


def _omitted_line(count: int) -> list[Text]:
    text = f"... and {count - MAX_LISTED:,} more, which elastic_mpi.read_history() gives."
    return [span(text, "dim")] if count > MAX_LISTED else []


def _task_story(story: Story) -> list[Text]:
    lines = []
    shown: set[str] = set()
    for number, step in enumerate(story.steps):
        lines += _task_step(step, shown)
        if number == 0 and story.omitted_steps:
            lines += block(f"({counted(story.omitted_steps, 'step')} omitted)", INDENT)
    if story.message:
        # The journal has a crash's diagnosis as one text, which repeats the attempts above
        # before it gives its advice. Any other message is shown whole.
        _, title, advice = story.message.rpartition("What to try:\n")
        lines += [Text(), *block(title + advice, 0)]
    return lines


def _task_step(step: Step, shown: set[str]) -> list[Text]:
    """Describe one step, but for evidence that is already `shown`, as repeated crashes share it."""
    style = STYLES.get(step.verdict or step.event, "")
    lines = [_dated(step.at, span(words.step_in_words(step), style))]
    if step.event != "moved" and (place := words.place_in_words(step)):
        lines += block(f"in {place}", INDENT)
    if saved := words.saved_in_words(step):
        lines += block(saved, INDENT)
    if cost := words.cost_in_words(step):
        lines += block(f"verdict: {step.verdict} ({cost})", INDENT)
    for title, text in (("Python stack", step.stack), ("Last lines of stderr", step.stderr)):
        if text and text not in shown:
            lines += [*block(f"{title}:", INDENT), *block(text, INDENT + 4)]
            shown.add(text)
    if step.log and step.log not in shown:
        lines += block(f"Log: {step.log}", INDENT)
        shown.add(step.log)
    return lines


def _explain_sections(overview: Overview, sections: list[Section]) -> list[Text]:
    if len(sections) <= MAX_STORIES:
        stories = [_section_story(overview, section) for section in sections]
        return [text for story in stories for text in (Text(), *story)][1:]
    # The first incarnation's id is the bare name, so this is the only way to ask for it.
    first, *later = sections
    title = span(f"{counted(len(later), 'later section')} match too:", "bold")
    return [*_section_story(overview, first), Text(), title, *_list_sections(later)]


def _section_story(overview: Overview, section: Section) -> list[Text]:
    events = [(change.at, _change(change.state, change.reason)) for change in section.changes]
    of_tasks = sorted(
        (step.at, f"task {story.key} {words.step_in_words(step)}")
        for story in overview.stories
        for step in story.steps
        if step.event != "finished" and section.id in (step.section, step.source)
    )
    events += [(at, [span(shorten(text, 300))]) for at, text in of_tasks[-MAX_LISTED:]]
    lines = [line(span(f"Section {section.id} ", "bold"), state(section.state))]
    lines += [*table([("  ", name, text) for name, text in _facts(section) if text]), Text()]
    for at, (first, *rest) in sorted(events, key=lambda event: event[0]):
        lines += [_dated(at, first), *rest]
    return lines + _omitted_line(len(of_tasks))


def _change(name: str, reason: str | None) -> list[Text]:
    """Describe a change of state. Its reason may go on with the last lines of a log."""
    first, _, rest = (reason or "").partition("\n")
    return [
        line(state(name), f": {first}" if first else ""),
        *(block(rest, INDENT) if rest else ()),
    ]


def _facts(section: Section) -> list[tuple[str, str | None]]:
    facts = [("Job", section.job), ("Hosts", ", ".join(section.hosts)), ("Log", section.log)]
    if section.joined_at is None:
        return facts
    compute = section.compute
    spent = (f"{words.compute_time(getattr(compute, kind))} {kind}" for kind in (*KINDS, "idle"))
    tasks = (
        f"{section.tasks_done:,} done, {section.tasks_repeated:,} repeated, "
        f"{section.tasks_interrupted:,} interrupted"
    )
    return [
        *facts,
        ("Joined", f"{words.date(section.joined_at)}, for {format_duration(section.age)}"),
        ("Workers", f"{section.peak_workers} of {section.ranks} started"),
        ("Tasks", tasks),
        ("Compute", ", ".join(spent)),
    ]


def _dated(at: float, text: Text) -> Text:
    return line(span(time.strftime("%H:%M:%S", time.localtime(at)), "dim"), "  ", text)

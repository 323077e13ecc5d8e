"""The story of one task or section, in order."""

from __future__ import annotations

import time
from collections.abc import Sequence

from rich.text import Text

from elastic_mpi.config.units import format_duration
from elastic_mpi.core.text import counted, one_line, shorten
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.views import words
from elastic_mpi.views.model import KINDS, Overview, Section, Step, Story
from elastic_mpi.views.terminal import STYLES, block, headings, line, span, state, table

LISTED = 30
STORIES_TOLD = 3
INDENT = 10  # past the time of day


def explain_lines(overview: Overview, subject: str | None) -> list[Text]:
    if not subject:
        return _what_failed(overview)
    exact = [story for story in overview.stories if story.key == subject]
    if sections := _find_sections(overview.sections, subject):
        return _about_sections(overview, sections) + [
            text for story in exact for text in (Text(), *_task_story(story))
        ]
    stories = (
        exact
        or [story for story in overview.stories if story.key.startswith(subject)]
        or [story for story in overview.stories if subject in f"{story.key}\n{story.call or ''}"]
    )
    if len(stories) == 1:
        return _task_story(stories[0])
    if stories:
        title = span(f"{len(stories):,} tasks match. Give more of a key to pick one.", "bold")
        return [title, *_list_tasks(sorted(stories, key=lambda s: s.outcome == "failed"))]
    if sections := [section for section in overview.sections if section.id.startswith(subject)]:
        return _about_sections(overview, sections)
    unknown = (
        f"No section, job or troubled task matches {one_line(subject)!r}. A task that simply ran "
        "once and finished leaves no story. 'elastic-mpi explain' lists what failed."
    )
    raise ElasticMPIError(" ".join([unknown, *words.gaps_in_words(overview)]))


def _find_sections(sections: list[Section], subject: str) -> list[Section]:
    """A name or a job stands for all its incarnations."""
    return [section for section in sections if subject in (section.id, section.name, section.job)]


def _what_failed(overview: Overview) -> list[Text]:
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
        for story in stories[-LISTED:]
    ]
    return table([headings("KEY", "CALL", "OUTCOME"), *rows]) + _more(len(stories))


def _list_sections(sections: Sequence[Section]) -> list[Text]:
    rows = [
        (section.id, state(section.state), section.job or "-", shorten(section.reason or "", 200))
        for section in sections[-LISTED:]
    ]
    return table([headings("SECTION", "STATE", "JOB", "WHY"), *rows]) + _more(len(sections))


def _more(count: int) -> list[Text]:
    text = f"... and {count - LISTED:,} more, which elastic_mpi.read_history() gives."
    return [span(text, "dim")] if count > LISTED else []


def _task_story(story: Story) -> list[Text]:
    lines = [line(span(f"Task {story.key} ", "bold"), state(story.outcome))]
    if story.call:
        lines += block(story.call, 4)
    lines.append(Text())
    said: set[str] = set()
    for number, step in enumerate(story.steps):
        lines += _task_step(step, said)
        if number == 0 and story.omitted_steps:
            lines += block(f"({counted(story.omitted_steps, 'step')} omitted)", INDENT)
    if story.message:
        # The diagnosis of a crash repeats the attempts above before it gives its advice.
        _, title, advice = story.message.rpartition("What to try:\n")
        lines += [Text(), *block(title + advice, 0)]
    return lines


def _task_step(step: Step, said: set[str]) -> list[Text]:
    """`said` is the evidence already shown, which repeated crashes mostly share."""
    style = STYLES.get(step.verdict or step.event, "")
    lines = [_dated(step.at, span(words.step_in_words(step), style))]
    if step.event != "moved" and (place := words.place_in_words(step)):
        lines += block(f"in {place}", INDENT)
    if saved := words.saved_in_words(step):
        lines += block(saved, INDENT)
    if cost := words.cost_in_words(step):
        lines += block(f"verdict: {step.verdict} ({cost})", INDENT)
    for title, text in (("Python stack", step.stack), ("Last lines of stderr", step.stderr)):
        if text and text not in said:
            lines += [*block(f"{title}:", INDENT), *block(text, INDENT + 4)]
            said.add(text)
    if step.log and step.log not in said:
        lines += block(f"Log: {step.log}", INDENT)
        said.add(step.log)
    return lines


def _about_sections(overview: Overview, sections: list[Section]) -> list[Text]:
    if len(sections) <= STORIES_TOLD:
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
    events += [(at, [span(shorten(text, 300))]) for at, text in of_tasks[-LISTED:]]
    lines = [line(span(f"Section {section.id} ", "bold"), state(section.state))]
    lines += [*table([("  ", name, text) for name, text in _facts(section) if text]), Text()]
    for at, (first, *rest) in sorted(events, key=lambda event: event[0]):
        lines += [_dated(at, first), *rest]
    return lines + _more(len(of_tasks))


def _change(name: str, reason: str | None) -> list[Text]:
    """A reason may go on with the tail of a log."""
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

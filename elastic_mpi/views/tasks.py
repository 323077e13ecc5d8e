"""Lists tasks, and describes what one of them is doing now."""

from __future__ import annotations

from collections.abc import Sequence

from rich.text import Text

from elastic_mpi.config.units import format_duration, format_size
from elastic_mpi.core.progress.present import TaskDetails, TaskList, TaskRow
from elastic_mpi.core.text import one_line, shorten
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.views import words
from elastic_mpi.views.model import Story
from elastic_mpi.views.overview import overview_of
from elastic_mpi.views.source import Reading, ask
from elastic_mpi.views.terminal import block, headings, line, span, state, table

CALL_WIDTH = 60


def find_tasks(reading: Reading, states: Sequence[str], text: str, limit: int) -> TaskList:
    """Ask the coordinator for tasks, and add the failed ones that only the history still has."""
    if reading.contact:
        found = ask(reading, "tasks", TaskList, states=list(states), text=text, limit=limit)
    elif reading.state == "unreachable" and set(states) != {"failed"}:
        raise ElasticMPIError(
            "The coordinator does not answer, and only it knows what runs and waits. It is "
            "suspended or swamped, or this host cannot reach it."
        )
    else:
        found = TaskList([])
    if "failed" not in states:
        return found
    recorded = {story.key: _row_of(story) for story in overview_of(reading).failures}
    rows = [recorded.pop(row.key, row) if row.state == "failed" else row for row in found.tasks]
    live = {row.key for row in rows}
    rows += [r for r in recorded.values() if r.key not in live and text in f"{r.key}\n{r.call}"]
    return TaskList(rows[:limit], found.more or len(rows) > limit)


def _row_of(story: Story) -> TaskRow:
    row = TaskRow(story.key, story.call, "failed", words.failure_in_words(story))
    if last := next((step for step in reversed(story.steps) if step.event == "attempt"), None):
        row.attempt = story.attempts
        row.section = last.section
        row.rank = last.rank
        row.host = last.host
    return row


def task_table(rows: Sequence[TaskRow]) -> list[Text]:
    """Lay out the tasks as a table, without the columns that are empty in every row."""
    titles = "KEY", "CALL", "STATE", "AGE", "ATTEMPT", "SECTION", "HOST", "MEMORY", "WHY"
    cells = [_cells(row) for row in rows]
    shown = [column for column in range(len(titles)) if any(row[column] for row in cells)]
    body = [[row[column] or "-" for column in shown] for row in cells]
    numbers = [at for at, c in enumerate(shown) if titles[c] in ("AGE", "ATTEMPT", "MEMORY")]
    return table([headings(*(titles[column] for column in shown)), *body], right=numbers)


def _cells(row: TaskRow) -> list[Text | str | None]:
    return [
        row.key,
        row.call and shorten(row.call, CALL_WIDTH),
        _state_of(row),
        None if row.age is None else format_duration(row.age),
        str(row.attempt) if row.attempt else None,
        row.section,
        row.host,
        format_size(row.memory) if row.memory else None,
        row.reason and shorten(one_line(_reason_of(row)), 200),
    ]


def _state_of(row: TaskRow) -> Text:
    return span("running, cancelled", "yellow") if row.cancelled else state(row.state)


def _reason_of(row: TaskRow) -> str:
    return f"waits for {row.reason}" if row.state == "waiting" else row.reason or ""


def headline(row: TaskRow) -> list[Text]:
    title = line(span(f"Task {row.key} ", "bold"), _state_of(row))
    return [title, *(block(row.call, 4) if row.call else ()), Text()]


def details_lines(details: TaskDetails) -> list[Text]:
    row = details.row
    lines = [span(sentence) for sentence in _sentences(details)]
    if details.stack:
        lines += [Text(), span("Python stack:", "bold"), *block(details.stack, 4)]
    if details.remark:
        lines += [span(details.remark, "dim")]
    if details.subprocesses:
        children = [
            [str(c.pid), c.state, format_duration(c.seconds), format_size(c.memory), c.command]
            for c in details.subprocesses
        ]
        titles = headings("PID", "STATE", "AGE", "MEMORY", "COMMAND")
        lines += _titled("Subprocesses:", table([titles, *children], right=(0, 2, 3)))
    if details.inputs:
        lines += _titled("Inputs that are missing:", task_table(details.inputs))
    if details.blockers:
        lines += _titled("It is behind:", task_table(details.blockers))
    if row.state == "running":
        advice = "'elastic-mpi logs KEY' shows its output, and 'elastic-mpi cancel KEY' ends it."
        lines += [Text(), span(advice, "dim")]
    return lines


def _sentences(details: TaskDetails) -> list[str]:
    row = details.row
    rank = "" if row.rank is None else f", rank {row.rank}"
    place = f"section {row.section}{rank}, host {row.host}"
    if row.state == "running":
        attempt = f"Attempt {row.attempt}" if row.attempt else "It"
        limit = f" of at most {format_duration(details.timeout)}" if details.timeout else ""
        age = format_duration(row.age or 0)
        sentences = [f"{attempt} has run for {age}{limit}, in {place}."]
        if row.cancelled:
            sentences.append("Its future was cancelled or dropped, but it keeps its thread busy.")
        if row.memory:
            sentences.append(f"Its worker uses {format_size(row.memory)}, with its subprocesses.")
        return sentences
    if row.state == "finished":
        return [f"Its result is in {place if row.section else 'the state folder'}."]
    return [f"It {_reason_of(row)}." if row.state == "waiting" else f"Why: {row.reason}."]


def _titled(title: str, lines: list[Text]) -> list[Text]:
    return [Text(), span(title, "bold"), *(line("    ", text) for text in lines)]

"""Shows a progress line while `elastic-mpi run` runs a script, and the cost of churn afterwards."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator

from elastic_mpi.config.units import format_duration
from elastic_mpi.core.history.departures import Departure
from elastic_mpi.core.history.fold import History
from elastic_mpi.core.text import counted
from elastic_mpi.views.words import compute_time, percent

BAR_WIDTH = 20


def bar(done: int, total: int) -> str:
    return f"[{'#' * (BAR_WIDTH * done // total if total else 0):.<{BAR_WIDTH}}]"


def progress(history: History) -> str:
    """Describe the tasks and the workers in one line."""
    tasks = history.totals.tasks
    done = tasks.get("finished", 0) + tasks.get("failed", 0)
    total = done + tasks.get("waiting", 0) + tasks.get("running", 0)
    working = [section for section in history.sections.values() if section.workers]
    workers = sum(section.workers for section in working)
    parts = [f"{bar(done, total)} {done:,}/{total:,} tasks"]
    parts.append(f"{counted(workers, 'worker')} in {counted(len(working), 'section')}")
    if history.fleet and history.fleet["paused"]:
        parts.append("fleet paused")
    for number, what in (
        (tasks.get("failed", 0), "failed"),
        (sum(job.state == "pending" for job in history.jobs.values()), "queued"),
        (history.interrupted, "interrupted"),
        (tasks.get("repeated", 0), "repeated"),
    ):
        if number:
            parts.append(f"{number:,} {what}")
    return ", ".join(parts)


def summary(history: History) -> str:
    """Describe the finished run and what preemptions have cost it."""
    tasks = history.totals.tasks
    pool = history.pool
    failed = f" and {tasks['failed']:,} failed" if tasks.get("failed") else ""
    lines = [
        f"{counted(tasks.get('finished', 0), 'task')} finished{failed} in "
        f"{format_duration(pool.updated_at - pool.started_at)}, "
        f"on {counted(history.totals.sections_joined, 'section')}."
    ]
    if reused := history.totals.kept.get("reused"):
        lines.append(f"Reused {counted(reused, 'result')} of an earlier run.")
    lines += [*_departures(history), _cost(history)]
    return "\n".join(f"elastic-mpi: {line}" for line in lines)


def _departures(history: History) -> Iterator[str]:
    departures = history.departures
    drained = departures[Departure.DRAINED]
    if preempted := drained + departures[Departure.CUT_SHORT]:
        if preempted == 1:
            yield f"1 job was preempted; it {'drained' if drained else 'did not drain'} in time."
        else:
            share = {0: "none", preempted: "all"}.get(drained, f"{drained:,}")
            yield f"{preempted:,} jobs were preempted; {share} drained in time."
    if vanished := departures[Departure.VANISHED]:
        yield f"{counted(vanished, 'section')} vanished without explanation."


def _cost(history: History) -> str:
    compute = history.compute
    costs = []
    if history.interrupted:
        attempts = counted(history.interrupted, "interrupted attempt")
        costs.append(f"{compute_time(compute.lost)} of compute in {attempts}")
    if repeated := history.totals.tasks.get("repeated", 0):
        attempts = counted(repeated, "repeated attempt")
        costs.append(f"{compute_time(compute.repeated)} of compute in {attempts}")
    if not costs:
        return "Churn cost nothing."
    goodput = "" if compute.goodput is None else f" (goodput {percent(compute.goodput)})"
    return f"Churn cost {' and '.join(costs)}{goodput}."


class StatusLine:
    """Keeps a text on the terminal's last row.

    The rows above it scroll as usual, so the script's output needs no pipe.
    """

    def __init__(self) -> None:
        plain = os.environ.get("NO_COLOR") or os.environ.get("TERM", "dumb") == "dumb"
        self.is_wanted = sys.stderr.isatty() and not plain
        self._rows = 0
        self._shown = ""

    def __enter__(self) -> StatusLine:
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(OSError):  # The terminal has gone.
            self._release()

    def show(self, text: str) -> None:
        if self.is_wanted:
            with contextlib.suppress(OSError):
                self._draw(text)

    def _draw(self, text: str) -> None:
        columns, rows = os.get_terminal_size(sys.stderr.fileno())
        if rows < 3 or not in_foreground():
            self._release()
            return
        if rows != self._rows:
            self._rows = rows
            self._shown = ""
            # Make room for the line, and confine scrolling to the rows above it.
            _write(f"\n\x1b7\x1b[1;{rows - 1}r\x1b8\x1b[A")
        if text != self._shown:
            self._shown = text
            _write(f"\x1b7\x1b[{rows};1H\x1b[2K{text[: columns - 1]}\x1b8")

    def _release(self) -> None:
        if self._rows:
            rows = self._rows
            self._rows = 0
            _write(f"\x1b7\x1b[r\x1b[{rows};1H\x1b[2K\x1b8")


def in_foreground() -> bool:
    """Return whether this process is in its terminal's foreground, where Ctrl-C reaches it."""
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


def _write(codes: str) -> None:
    # A single write cannot be split by the script's own output.
    os.write(sys.stderr.fileno(), codes.encode())

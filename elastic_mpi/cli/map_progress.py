"""Prints the plan, the progress and the failed rows of `elastic-mpi map`."""

from __future__ import annotations

import contextlib
import os
import time
from collections import Counter
from collections.abc import Collection, Sequence

import click

from elastic_mpi.cli.run_progress import StatusLine, bar
from elastic_mpi.config.units import format_duration
from elastic_mpi.core.text import counted, one_line, shorten
from elastic_mpi.sweep.attempt import STDERR, SUCCEEDED
from elastic_mpi.sweep.folder import OutFolder, RowRecord
from elastic_mpi.sweep.index import RunReason
from elastic_mpi.sweep.review import Doubts

FAILURES_SHOWN = 10
NAMES_SHOWN = 10
MAX_LOG_INTERVAL = 60.0  # Without a terminal, progress goes to the log ever less often, up to this.


def say(text: str) -> None:
    with contextlib.suppress(OSError):  # The terminal has gone.
        click.echo(f"elastic-mpi: {text}", err=True)


def plan(rows: int, reasons: Counter[RunReason], outdated: int, out: OutFolder) -> str:
    """Say how many rows will run and why, and where outdated results go."""
    to_run = reasons.total()
    why = ", ".join(f"{count:,} {reason}" for reason, count in reasons.most_common())
    text = f"{counted(rows, 'row')}: {rows - to_run:,} done already, {to_run:,} to run"
    text += f" ({why})." if why else "."
    if outdated:
        text += (
            f" {counted(outdated, 'outdated result')} will be kept in {_short_path(out.earlier)}."
        )
    if rows > out.last_flat_row:
        first = out.last_flat_row + 1
        text += f" Rows from {first:,} on are in groups, such as {_short_path(out.of_row(first))}."
    return text


def listed(names: Collection[str]) -> str:
    shown = ", ".join(shorten(one_line(name), 200) for name in sorted(names)[:NAMES_SHOWN])
    return f"{shown} and {len(names) - NAMES_SHOWN:,} more" if len(names) > NAMES_SHOWN else shown


def question(doubts: Doubts) -> str:
    """Say why it is not known whether the finished rows hold, and how to go on."""
    kinds = (
        ("Edited or deleted, and perhaps read by the program", doubts.files),
        ("Variables with another value", doubts.variables),
        ("Changed while rows ran, by the program or by an edit", doubts.outputs_or_edits),
        ("Folders with too many files to compare", doubts.large_folders),
    )
    lines = [f"  {kind}: {listed(names)}" for kind, names in kinds if names]
    advice = "Add --keep-finished if that makes no difference to them, or --redo to run them again."
    return "\n".join(["The finished rows may be out of date, so nothing was run.", *lines, advice])


class SweepProgress:
    """Counts the rows that have ended, and shows the count on the status line or in the log."""

    def __init__(self, rows: int, to_run: int, out: OutFolder, line: StatusLine) -> None:
        self._rows = rows
        self._to_run = to_run
        self._out = out
        self._line = line
        self._ended = 0
        self._failed = 0
        self._began = time.monotonic()
        self._log_after = 2.0
        # The pace is measured from the first rows to end, as they have also waited for the pool.
        self._first_ended_at = self._began
        self._first_ended = 0

    @property
    def all_ended(self) -> bool:
        return self._ended == self._to_run

    @property
    def all_succeeded(self) -> bool:
        return self.all_ended and not self._failed

    def report(self, records: Sequence[RowRecord]) -> None:
        """Count the rows that have just ended, if any, and update the display."""
        if not self._ended:
            self._first_ended_at = time.monotonic()
            self._first_ended = len(records)
        self._ended += len(records)
        for record in records:
            if record.outcome.state != SUCCEEDED:
                self._failed += 1
                if self._failed <= FAILURES_SHOWN:
                    say(self._failure(record))
        seconds = time.monotonic() - self._began
        text = f"{bar(self._ended, self._to_run)} {self._ended:,}/{self._to_run:,} rows"
        if self._failed:
            text += f", {self._failed:,} failed"
        if 2 * self._first_ended < self._ended < self._to_run:
            each = (time.monotonic() - self._first_ended_at) / (self._ended - self._first_ended)
            text += f", about {format_duration(each * (self._to_run - self._ended))} left"
        self._line.show(text)
        if not self._line.is_wanted and seconds >= self._log_after:
            self._log_after = seconds + min(seconds, MAX_LOG_INTERVAL)
            say(text)

    def summary(self) -> str:
        left = self._to_run - self._ended
        parts = [f"{self._rows - left - self._failed:,} of {counted(self._rows, 'row')} succeeded"]
        if self._failed:
            parts.append(f"{self._failed:,} failed")
        if left:
            parts.append(f"{left:,} did not finish")
        again = "" if self.all_succeeded else " Run the same command again to do those."
        return f"{', '.join(parts)}.{again} See {_short_path(self._out.table)}."

    def _failure(self, record: RowRecord) -> str:
        path = os.path.join(self._out.of_row(record.row), STDERR)
        last = ""
        # The program may have removed the file.
        with contextlib.suppress(OSError), open(path, "rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - 1000))
            last = file.read().decode(errors="replace").strip().rpartition("\n")[2]
        quoted = f" It ends: {shorten(one_line(last), 200)}" if last else ""
        cause = record.outcome.in_words()
        return f"Row {record.row} failed: {cause}. See {_short_path(path)}.{quoted}"


def _short_path(path: str | os.PathLike[str]) -> str:
    return min(os.path.relpath(path), str(path), key=len)

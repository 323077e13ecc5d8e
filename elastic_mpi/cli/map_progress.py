"""What `elastic-mpi map` says: what it will do and why, how far it is, and which rows fail."""

from __future__ import annotations

import contextlib
import os
import time
from collections import Counter
from collections.abc import Sequence

import click

from elastic_mpi.cli.run_progress import StatusLine, bar
from elastic_mpi.config.units import format_duration
from elastic_mpi.core.text import counted, one_line, shorten
from elastic_mpi.sweep.attempt import STDERR, SUCCEEDED
from elastic_mpi.sweep.folder import OutFolder, RowRecord
from elastic_mpi.sweep.index import RunReason

FAILURES_SHOWN = 10
LONGEST_SILENCE = 60.0  # in a log, where each line stays


def say(text: str) -> None:
    with contextlib.suppress(OSError):  # the terminal has gone
        click.echo(f"elastic-mpi: {text}", err=True)


def plan(rows: int, reasons: Counter[RunReason], outdated: int, out: OutFolder) -> str:
    """Say how many rows will run and why, and where outdated results go."""
    to_run = reasons.total()
    why = ", ".join(f"{count:,} {reason}" for reason, count in reasons.most_common())
    text = f"{counted(rows, 'row')}: {rows - to_run:,} done already, {to_run:,} to run"
    text += f" ({why})." if why else "."
    if outdated:
        text += f" {counted(outdated, 'outdated result')} will be kept in {_short(out.earlier)}."
    return text


class SweepProgress:
    def __init__(self, rows: int, to_run: int, out: OutFolder, line: StatusLine) -> None:
        self._rows, self._to_run, self._out, self._line = rows, to_run, out, line
        self._ended = self._failed = 0
        self._began = time.monotonic()
        self._log_after = 2.0

    @property
    def all_succeeded(self) -> bool:
        return self._ended == self._to_run and not self._failed

    def report(self, records: Sequence[RowRecord]) -> None:
        if not self._ended:  # the wait for the first says little of the others
            self._pace_from = time.monotonic(), len(records)
        self._ended += len(records)
        for record in records:
            if record.outcome.state != SUCCEEDED:
                self._failed += 1
                if self._failed <= FAILURES_SHOWN:
                    say(self._failure(record))
        seconds = time.monotonic() - self._began
        text = f"{bar(self._ended, self._to_run)} {self._ended:,}/{self._to_run:,} rows"
        text += f", {self._failed:,} failed" * bool(self._failed)
        since, ended_then = self._pace_from
        if 2 * ended_then < self._ended < self._to_run:
            each = (time.monotonic() - since) / (self._ended - ended_then)
            text += f", about {format_duration(each * (self._to_run - self._ended))} left"
        self._line.show(text)
        if not self._line.is_wanted and seconds >= self._log_after:
            self._log_after = seconds + min(seconds, LONGEST_SILENCE)
            say(text)

    def summary(self) -> str:
        left = self._to_run - self._ended
        parts = [f"{self._rows - left - self._failed:,} of {counted(self._rows, 'row')} succeeded"]
        parts += [f"{self._failed:,} failed"] * bool(self._failed)
        parts += [f"{left:,} did not finish"] * bool(left)
        again = "" if self.all_succeeded else " Run the same command again to do those."
        return f"{', '.join(parts)}.{again} See {_short(self._out.table)}."

    def _failure(self, record: RowRecord) -> str:
        path, last = os.path.join(self._out.of_row(record.row), STDERR), ""
        with contextlib.suppress(OSError), open(path, "rb") as file:  # the program has removed it
            file.seek(max(0, os.fstat(file.fileno()).st_size - 1000))
            last = file.read().decode(errors="replace").strip().rpartition("\n")[2]
        quoted = f" It ends: {shorten(one_line(last), 200)}" if last else ""
        return f"Row {record.row} failed: {record.outcome.in_words()}. See {_short(path)}.{quoted}"


def _short(path: str | os.PathLike[str]) -> str:
    return min(os.path.relpath(path), str(path), key=len)

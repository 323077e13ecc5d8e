"""Stores what the tasks of one run print, as JSON Lines in two files of bounded size."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import msgspec

from elastic_mpi.core.pool.attempts import Place
from elastic_mpi.core.pool.messages import Excerpt, Printed
from elastic_mpi.runtime.recurring import Cleared, RecurringWarning, Warn
from elastic_mpi.runtime.writer import BackgroundWriter, Step, Write

logger = logging.getLogger(__name__)

T = TypeVar("T")

OLDER = "output-older.jsonl"
NEWER = "output.jsonl"
FILE_BYTES = 16_000_000
BACKLOG_BYTES = 8_000_000
RUNS_WITH_OUTPUT = 3
TIMEOUT = 5.0


class OutputEntry(msgspec.Struct, omit_defaults=True):
    at: float
    section: str
    rank: int | None
    host: str
    excerpt: Excerpt


class OutputLog:
    def __init__(
        self,
        run: Path | None,
        warn: Warn,
        cleared: Cleared | None = None,
        now: Callable[[], float] = time.time,
    ) -> None:
        self.run = run
        self._now = now
        self._lines: list[bytes] = []
        self._backlog_bytes = 0
        self._file_bytes = 0
        self._is_first_write = True
        self._is_torn = False  # The last write may have ended in the middle of a line.
        self._incomplete = RecurringWarning("output", warn, cleared)
        self._writer = BackgroundWriter(self._collect)

    def add(self, place: Place, printed: Printed) -> None:
        if self._backlog_bytes > BACKLOG_BYTES:
            self._warn_of_loss("the disk is too slow")
        elif self.run:
            where = round(self._now(), 3), place.section, place.rank, place.host
            lines = [msgspec.json.encode(OutputEntry(*where, each)) for each in printed.excerpts]
            self._lines += lines
            self._backlog_bytes += sum(map(len, lines))

    def tick(self) -> None:
        self._writer.tick()

    async def after_writing(self, call: Callable[[], T]) -> T:
        """Make a call on the writer's thread, once all output so far is in the files."""
        await self._writer.flush()
        return await self._writer.disk.run(call, TIMEOUT)

    async def close(self) -> None:
        await self._writer.flush(TIMEOUT)
        self._writer.close()

    def _collect(self) -> Write | None:
        steps: list[Step] = []
        if self.run and self._is_first_write:
            self._is_first_write = False
            steps.append(functools.partial(_remove_old_output, self.run))
        if self.run and self._lines:
            steps.append(functools.partial(self._append, self.run, self._lines))
            self._lines = []
            self._backlog_bytes = 0
        return Write(steps, self._on_written, TIMEOUT) if steps else None

    def _append(self, run: Path, lines: list[bytes]) -> None:
        data = b"\n".join([*lines, b""])
        if self._file_bytes + len(data) > FILE_BYTES:
            with contextlib.suppress(FileNotFoundError):
                os.replace(run / NEWER, run / OLDER)
            self._file_bytes = 0
        if self._is_torn:
            data = b"\n" + data
        self._is_torn = True
        self._file_bytes += len(data)
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        with open(os.open(run / NEWER, flags, 0o600), "wb") as file:
            file.write(data)
        self._is_torn = False

    def _on_written(self, error: Exception | None) -> None:
        if error is None:
            self._incomplete.clear()
        else:
            self._warn_of_loss(getattr(error, "strerror", None) or repr(error))

    def _warn_of_loss(self, why: str) -> None:
        self._incomplete.give(
            f"'elastic-mpi logs' will lack some output, which cannot be written to {self.run}: "
            f"{why}. The jobs' own logs have all of it."
        )


def read_output(run: Path) -> Iterator[OutputEntry]:
    """Yield a run's output, oldest first. Skip a line that a kill or a full disk has torn."""
    decoder = msgspec.json.Decoder(OutputEntry)
    for name in (OLDER, NEWER):
        with contextlib.suppress(FileNotFoundError), open(run / name, "rb") as file:
            for line in file:
                try:
                    yield decoder.decode(line)
                except msgspec.DecodeError:
                    continue


def _remove_old_output(run: Path) -> None:
    earlier = sorted({path.parent for path in run.parent.glob("*/output*.jsonl")} - {run})
    for old in earlier[: -(RUNS_WITH_OUTPUT - 1)]:
        try:
            remove_output(old)
        except OSError as error:
            logger.warning("Cannot remove the old output in %s: %s", old, error)


def remove_output(run: Path) -> None:
    for name in (OLDER, NEWER):
        (run / name).unlink(missing_ok=True)

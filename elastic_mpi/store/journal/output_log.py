"""What the tasks of one run have printed, as JSON Lines in two files of bounded size."""

from __future__ import annotations

import asyncio
import contextlib
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import TypeVar

import msgspec

from elastic_mpi.core.pool.attempts import Place
from elastic_mpi.core.pool.messages import Excerpt, Printed
from elastic_mpi.runtime.disk_threads import DiskThreads, ends_within

T = TypeVar("T")

OLDER, NEWER = "output-older.jsonl", "output.jsonl"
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
    def __init__(self, run: Path | None, warn: Callable[[str, str], None]) -> None:
        self.run, self._warn = run, warn
        self._thread = DiskThreads(1)
        self._writing: Future[None] | None = None
        self._lines: list[bytes] = []
        self._size = self._written = 0
        self._is_torn = False
        if run:
            self._thread.submit(lambda: _remove_that_of_old_runs(run), TIMEOUT)

    def add(self, place: Place, printed: Printed) -> None:
        if self._size > BACKLOG_BYTES:
            self._cannot_write("the disk is too slow")
        elif self.run:
            where = round(time.time(), 3), place.section, place.rank, place.host
            lines = [msgspec.json.encode(OutputEntry(*where, each)) for each in printed.excerpts]
            self._lines += lines
            self._size += sum(map(len, lines))

    def tick(self) -> None:
        if self._writing and self._writing.done():
            if error := self._writing.exception():
                self._cannot_write(getattr(error, "strerror", None) or repr(error))
            self._writing = None
        if self._writing is None:
            self._write_soon()

    async def after_writing(self, call: Callable[[], T]) -> T:
        """Make a call on the thread that writes, once all that has come is in the files."""
        self._write_soon()
        return await asyncio.wrap_future(self._thread.submit(call, TIMEOUT))

    async def close(self) -> None:
        self._write_soon()
        if self._writing:
            await ends_within(asyncio.ensure_future(self.after_writing(lambda: None)), TIMEOUT)
        self._thread.close()

    def _write_soon(self) -> None:
        if self._lines:
            data, self._lines, self._size = b"\n".join([*self._lines, b""]), [], 0
            self._writing = self._thread.submit(lambda: self._write(data), TIMEOUT)

    def _write(self, data: bytes) -> None:
        assert self.run is not None
        if self._written + len(data) > FILE_BYTES:
            with contextlib.suppress(FileNotFoundError):
                os.replace(self.run / NEWER, self.run / OLDER)
            self._written = 0
        data, self._is_torn = b"\n" * self._is_torn + data, True
        self._written += len(data)
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        with open(os.open(self.run / NEWER, flags, 0o600), "wb") as file:
            file.write(data)
        self._is_torn = False

    def _cannot_write(self, why: str) -> None:
        self._warn(
            "output",
            f"'elastic-mpi logs' will lack some output, which cannot be written to {self.run}: "
            f"{why}. The jobs' own logs have all of it.",
        )


def read_output(run: Path) -> Iterator[OutputEntry]:
    """Oldest first. A line that a kill or a full disk has torn is skipped."""
    decoder = msgspec.json.Decoder(OutputEntry)
    for name in (OLDER, NEWER):
        with contextlib.suppress(FileNotFoundError), open(run / name, "rb") as file:
            for line in file:
                try:
                    yield decoder.decode(line)
                except msgspec.DecodeError:
                    continue


def _remove_that_of_old_runs(run: Path) -> None:
    earlier = sorted({path.parent for path in run.parent.glob("*/output*.jsonl")} - {run})
    for old in earlier[: -(RUNS_WITH_OUTPUT - 1)]:
        remove_output(old)


def remove_output(run: Path) -> None:
    for name in (OLDER, NEWER):
        (run / name).unlink(missing_ok=True)

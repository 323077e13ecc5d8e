"""Writes and reads the journal, which records one coordinator's run as JSON Lines.

The first line gives the format. The second may be a snapshot of the history. Each further line
is one event. When the events outgrow `EVENT_BYTES`, a new file with a fresh snapshot is renamed
over the old one. So the size is bounded, and a kill at any point tears at most the last line.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import math
import os
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec import MsgspecError

from elastic_mpi.core.history.bill import Bill, bill_of
from elastic_mpi.core.history.fold import History
from elastic_mpi.core.text import plain, shorten
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.runtime.atomic import remove_drafts, replace_bytes
from elastic_mpi.runtime.recurring import RecurringWarning
from elastic_mpi.runtime.retries import disk_error
from elastic_mpi.runtime.writer import BackgroundWriter, Step, Write
from elastic_mpi.store.journal.old_bills import add_old_bill
from elastic_mpi.store.journal.output_log import remove_output

logger = logging.getLogger(__name__)

FORMAT = 1
FILE_NAME = "journal.jsonl"
EVENT_BYTES = 1_000_000
JOURNALS_KEPT = 20  # A state folder holds at most this many.
FLUSH_EVERY = 0.25
ALIVE_EVERY = 15.0  # An "alive" event dates a crash, even of a pool in which nothing happened.
RETRY_EVERY = 30.0  # A write that the disk has refused is tried again this often.
CLOSE_TIMEOUT = 5.0

_TEXT_LIMITS = {"text": 12_000, "stack": 4_000, "stderr": 4_000}
_TEXT_LIMIT = 2_000
_MALFORMED = (MsgspecError, ValueError, TypeError, LookupError, AttributeError, ArithmeticError)


class Journal:
    """Folds events into `history` at once, and writes them on a thread of its own."""

    def __init__(
        self, run: Path | None, history: History | None = None, clock_offset: float = 0.0
    ) -> None:
        """`history` is that of the last coordinator, if this one continues its campaign.

        The clock of that history is `clock_offset` seconds ahead of this host's.
        """
        self.history = history or History()
        self._clock_offset = clock_offset
        # Until it has its own start, an inherited history would look like a copy of the last run.
        self._has_begun = history is None
        self._run = run
        self._lock = threading.Lock()
        self._lines: list[bytes] = []
        self._event_bytes = 0
        # While this is set, the file does not lead up to `_lines`, and only a snapshot mends it.
        self._needs_snapshot = True
        self._is_first_write = True
        self._malformed_kinds: set[str] = set()
        self._cannot_write = RecurringWarning("journal")
        self._writer = BackgroundWriter(self._collect)
        if run is not None:
            self._writer.run_every(FLUSH_EVERY, retry_after=RETRY_EVERY)

    def now(self) -> float:
        """Return the time for events. It is one clock for all hosts that a campaign passes over."""
        return time.time() + self._clock_offset

    def record(self, kind: str, **fields: Any) -> None:
        """Add an event. This never waits for the disk and never raises."""
        try:
            event = _as_data({"t": round(self.now(), 3), "kind": kind, **fields})
            with self._lock:
                self.history.apply(event)
                self._has_begun |= kind == "pool-started"
                if not self._needs_snapshot:
                    self._queue(_encode(event))
        except Exception as error:
            if kind not in self._malformed_kinds:
                self._malformed_kinds.add(kind)
                logger.warning("The journal dropped a malformed %r event: %r", kind, error)

    def snapshot(self) -> dict[str, Any]:
        with self._lock:
            return self.history.to_dict()

    def close(self) -> None:
        """Write what is left. This blocks, for at most `CLOSE_TIMEOUT` seconds."""
        if not self._writer.close(CLOSE_TIMEOUT):
            logger.warning("The journal in %s is incomplete: the disk does not answer.", self._run)

    def _queue(self, line: bytes) -> None:
        self._lines.append(line)
        self._event_bytes += len(line)
        if self._event_bytes > EVENT_BYTES:
            self._needs_snapshot = True

    def _collect(self) -> Write | None:
        assert self._run is not None
        steps: list[Step] = []
        is_quiet = self.now() - self.history.pool.updated_at > ALIVE_EVERY
        if self._is_first_write:
            self._is_first_write = False
            steps.append(functools.partial(_remove_old_journals, self._run))
        elif self._has_begun and is_quiet and not self._writer.closed:
            self.record("alive")
        steps += self._take_changes(self._run)
        return Write(steps, self._on_written) if steps else None

    def _take_changes(self, run: Path) -> list[Step]:
        with self._lock:
            if not self._has_begun:
                return []
            lines = self._lines
            self._lines = []
            if not self._needs_snapshot:
                return [functools.partial(_append, run, lines)] if lines else []
            snapshot = self.history.to_dict()
            self._needs_snapshot = False
            self._event_bytes = 0
        return [functools.partial(_write_snapshot, run, snapshot)]

    def _on_written(self, error: Exception | None) -> None:
        if error is None:
            self._cannot_write.clear()
            return
        with self._lock:
            self._needs_snapshot = True
        if isinstance(error, OSError):
            self._cannot_write.give(
                f"Cannot write the journal in {self._run}: {error.strerror}. The pool goes on, but "
                "its history may not outlive it. Free some space, or move it with --state-dir."
            )


def read_journal(path: Path) -> History:
    """Fold a journal into a history, and count its damaged records. It may be in use."""
    try:
        lines = path.read_bytes().split(b"\n")[:-1]  # The last piece is no whole record.
    except OSError as error:
        raise disk_error(error, f"Cannot read the journal {path}: {error.strerror}.") from None
    history = History()
    for line in lines:
        try:
            record = msgspec.json.decode(line)
            if "kind" in record:
                history.apply(record)
            elif "snapshot" in record:
                history = History.from_dict(record["snapshot"])
            elif record["format"] > FORMAT:
                raise ElasticMPIError(
                    f"The journal {path} has format {record['format']}, and this release reads "
                    f"up to {FORMAT}. Upgrade elastic-mpi to read it."
                )
        except _MALFORMED:
            history.count_damaged_record()
    return history


def read_bill(path: Path) -> Bill:
    """Work out the cost of a run that has ended, from its journal."""
    history = read_journal(path)
    return bill_of(history, history.pool.ended_at or history.pool.updated_at)


def _as_data(value: Any, name: str = "") -> Any:
    """Convert a value as JSON would, so that the live history equals the one read later."""
    if isinstance(value, str):
        limit = _TEXT_LIMITS.get(name, _TEXT_LIMIT)
        return shorten(plain(shorten(str(value), limit)), limit)
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, Mapping):
        return {_as_data(str(key)): _as_data(item, key) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_as_data(item) for item in value]
    return _as_data(str(value), name)


def _encode(record: dict[str, Any]) -> bytes:
    return msgspec.json.encode(record) + b"\n"


def _append(run: Path, lines: list[bytes]) -> None:
    # Other hosts of a network file system see the lines only once the file is closed.
    descriptor = os.open(run / FILE_NAME, os.O_WRONLY | os.O_APPEND)
    try:
        data = b"".join(lines)
        while data:
            data = data[os.write(descriptor, data) :]
    finally:
        os.close(descriptor)


def _write_snapshot(run: Path, snapshot: dict[str, Any]) -> None:
    run.mkdir(mode=0o700, exist_ok=True)  # The disk may have been full when this run began.
    replace_bytes(run / FILE_NAME, _encode({"format": FORMAT}) + _encode({"snapshot": snapshot}))


def _remove_old_journals(run: Path) -> None:
    earlier = sorted(path.parent for path in run.parent.glob(f"*/{FILE_NAME}") if path.parent < run)
    for old in earlier[: -(JOURNALS_KEPT - 1)]:
        try:
            add_old_bill(old, read_bill(old / FILE_NAME))
            remove_output(old)
            remove_drafts(old, FILE_NAME)
            (old / FILE_NAME).unlink(missing_ok=True)
        except (OSError, ElasticMPIError) as error:
            logger.warning("Cannot remove the old journal in %s: %s", old, error)
            return
        with contextlib.suppress(OSError):  # The folder stays while it holds kept results.
            old.rmdir()

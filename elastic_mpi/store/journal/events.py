"""The journal: what happened in one run of a coordinator, as JSON Lines.

The first line gives the format. The second may be a snapshot of the history. Each further line
is one event. When the events outgrow `EVENT_BYTES`, a new file with a fresh snapshot is renamed
over the old one. So the size is bounded, and a kill at any point tears at most the last line.
"""

from __future__ import annotations

import contextlib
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
from elastic_mpi.store.journal.old_bills import add_old_bill
from elastic_mpi.store.journal.output_log import remove_output

logger = logging.getLogger(__name__)

FORMAT = 1
FILE_NAME = "journal.jsonl"
EVENT_BYTES = 1_000_000
JOURNALS_KEPT = 20  # in one state folder
FLUSH_EVERY = 0.25
ALIVE_EVERY = 15.0  # dates a crash, even of a pool in which nothing happened
RETRY_EVERY = 30.0  # after a failed write
CLOSE_WITHIN = 5.0

_DRAFT_NAME = FILE_NAME + ".new"
_TEXT_LIMITS = {"text": 12_000, "stack": 4_000, "stderr": 4_000}
_TEXT_LIMIT = 2_000
_MALFORMED = (MsgspecError, ValueError, TypeError, LookupError, AttributeError, ArithmeticError)


class Journal:
    """Folds events into `history` at once, and writes them on a thread of its own."""

    def __init__(self, run: Path | None, history: History | None = None) -> None:
        """It goes on from the `history` of the last coordinator, if that is given."""
        self.history = history or History()
        self._has_begun = history is None  # else it would pass for a second copy of that one's
        self._run = run
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._lines: list[bytes] = []
        self._event_bytes = 0
        self._rewrite = True  # the file does not lead up to `_lines`, so only a snapshot will do
        self._warned: set[str] = set()
        self._writer = threading.Thread(target=self._keep_writing, name="journal", daemon=True)
        if run is not None:
            self._writer.start()

    def record(self, kind: str, **fields: Any) -> None:
        """Add an event. It never waits for the disk and never raises."""
        try:
            event = _as_data({"t": round(time.time(), 3), "kind": kind, **fields})
            with self._lock:
                self.history.apply(event)
                self._has_begun |= kind == "pool-started"
                if not self._rewrite:
                    self._queue(_encode(event))
        except Exception as error:
            self._warn_once(kind, f"The journal dropped a malformed {kind!r} event: {error!r}")

    def snapshot(self) -> dict[str, Any]:
        with self._lock:
            return self.history.to_dict()

    def close(self) -> None:
        self._closing.set()
        if self._writer.is_alive():
            self._writer.join(CLOSE_WITHIN)
        if self._writer.is_alive():
            logger.warning("The journal in %s is incomplete: the disk does not answer.", self._run)

    def _queue(self, line: bytes) -> None:
        self._lines.append(line)
        self._event_bytes += len(line)
        if self._event_bytes > EVENT_BYTES:
            self._rewrite = True

    def _keep_writing(self) -> None:
        assert self._run is not None
        written = self._flush(self._run)
        _remove_old_journals(self._run)
        while not self._closing.wait(FLUSH_EVERY if written else RETRY_EVERY):
            if self._has_begun and time.time() - self.history.pool.updated_at > ALIVE_EVERY:
                self.record("alive")
            written = self._flush(self._run)
        self._flush(self._run)

    def _flush(self, run: Path) -> bool:
        with self._lock:
            if not self._has_begun:
                return True
            lines, self._lines = self._lines, []
            snapshot = None
            if self._rewrite:
                snapshot, self._rewrite, self._event_bytes = self.history.to_dict(), False, 0
        try:
            if snapshot is not None:
                _replace(run, _encode({"format": FORMAT}) + _encode({"snapshot": snapshot}))
            elif lines:
                _write(run / FILE_NAME, os.O_APPEND, b"".join(lines))
        except OSError as error:
            with self._lock:
                self._rewrite = True
            self._warn_once(
                "disk",
                f"Cannot write the journal in {run}: {error.strerror}. The pool goes on, but its "
                "history may not outlive it. Free some space, or move it with --state-dir.",
            )
            return False
        return True

    def _warn_once(self, topic: str, text: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            logger.warning("%s", text)


def read_journal(path: Path) -> History:
    """Fold a journal, counting the records that are damaged. It may still be being written."""
    try:
        lines = path.read_bytes().split(b"\n")[:-1]  # the rest is a record that is not whole
    except OSError as error:
        raise ElasticMPIError(f"Cannot read the journal {path}: {error.strerror}.") from None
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
            history.record_was_damaged()
    return history


def read_bill(path: Path) -> Bill:
    """Of a run that is over."""
    history = read_journal(path)
    return bill_of(history, history.pool.ended_at or history.pool.updated_at)


def _as_data(value: Any, name: str = "") -> Any:
    """The value as JSON would give it back, so that the live fold equals the one read later."""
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


def _write(path: Path, flags: int, data: bytes, *, sync: bool = False) -> None:
    # Closing after each write is what lets other hosts of a network file system see it.
    with open(os.open(path, os.O_WRONLY | flags, 0o600), "wb") as file:
        file.write(data)
        if sync:
            file.flush()
            os.fsync(file.fileno())


def _replace(run: Path, data: bytes) -> None:
    run.mkdir(mode=0o700, exist_ok=True)  # the disk may have been full when this run began
    _write(run / _DRAFT_NAME, os.O_CREAT | os.O_TRUNC, data, sync=True)
    os.replace(run / _DRAFT_NAME, run / FILE_NAME)


def _remove_old_journals(run: Path) -> None:
    earlier = sorted(path.parent for path in run.parent.glob(f"*/{FILE_NAME}") if path.parent < run)
    for old in earlier[: -(JOURNALS_KEPT - 1)]:
        try:
            add_old_bill(old, read_bill(old / FILE_NAME))
            remove_output(old)
            (old / _DRAFT_NAME).unlink(missing_ok=True)
            (old / FILE_NAME).unlink(missing_ok=True)
        except (OSError, ElasticMPIError) as error:
            logger.warning("Cannot remove the old journal in %s: %s", old, error)
            return
        with contextlib.suppress(OSError):  # it stays while it holds kept results
            old.rmdir()

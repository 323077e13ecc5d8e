"""The notes that a coordinator leaves for its successor, in one small file for each subject.

Each file is SUBJECT.msgpack, and holds [campaign, notes]. `core/failover/handover.py` has the
fields.

    members    the sections and clients to wait for
    underway   the running attempts, to count what the change has cost
    pasts      the failed attempts that count against each task
    plugins    the pickles of plugins
    names      the names of queues, variables and the like
"""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import msgpack
import msgspec

from elastic_mpi.core.results.cost import timeout_for
from elastic_mpi.runtime.atomic import remove_drafts, replace_bytes
from elastic_mpi.runtime.periodic import ErrorReporter
from elastic_mpi.runtime.recurring import Cleared, RecurringWarning, Warn
from elastic_mpi.runtime.retries import Retries
from elastic_mpi.runtime.writer import BackgroundWriter, Step, Write
from elastic_mpi.store.folder import OPEN_TIMEOUT, files_in

T = TypeVar("T")

FOLDER_NAME = "handover"
SUFFIX = ".msgpack"
FLUSH_TIMEOUT = 4.0
RETRY_AFTER = 5.0


class Handover:
    """Reads the predecessor's notes, and writes this coordinator's in the background."""

    def __init__(
        self,
        folder: Path | None,
        campaign: str,
        warn: Warn,
        in_charge: Callable[[], bool] = lambda: True,
        cleared: Cleared | None = None,
    ) -> None:
        """Nothing is written without a folder and a campaign, or while `in_charge` says no."""
        self._folder = folder if campaign else None
        self._campaign = campaign
        self._warn = warn
        self._in_charge = in_charge
        self._found: dict[str, Any] = {}
        self._changed: dict[str, Callable[[], object]] = {}
        self._unwritten: dict[str, bytes] = {}
        self._retry_at = 0.0
        self._to_remove: Path | None = None
        self._errors = ErrorReporter()
        self._cannot_write = RecurringWarning("handover", warn, cleared)
        self._writer = BackgroundWriter(self._collect)

    def load(self) -> None:
        """Read the predecessor's notes, and remove those of other campaigns. This blocks."""
        retries = Retries(OPEN_TIMEOUT)
        try:
            paths = retries.call(files_in, self._folder, SUFFIX) if self._folder else []
        except OSError as error:
            return self._warn_of_loss("all subjects", error)
        for path in paths:
            try:
                campaign, value = msgspec.msgpack.decode(retries.call(path.read_bytes))
                if campaign == self._campaign:
                    self._found[path.stem] = value
                else:
                    retries.call(path.unlink, missing_ok=True)
            except (OSError, ValueError, TypeError, msgspec.DecodeError) as error:
                self._warn_of_loss(path.stem, error)

    def take(self, subject: str, kind: Any, default: T) -> T:
        """Return the predecessor's note on a subject as a `kind`, and forget it."""
        try:
            found = self._found.pop(subject, None)
            return default if found is None else msgspec.convert(found, kind)
        except msgspec.ValidationError as error:
            self._warn_of_loss(subject, error)
            return default

    def note(self, subject: str, describe: Callable[[], object]) -> None:
        """Mark a subject as changed. `describe` gives its value once the disk is ready for it."""
        if self._folder:
            self._changed[subject] = describe

    def tick(self) -> None:
        self._writer.tick()

    async def flush(self) -> None:
        """Wait until all notes are written, unless the disk is slow."""
        self._retry_at = 0.0
        await self._writer.flush(FLUSH_TIMEOUT)

    def discard(self) -> None:
        """Remove the notes and write no more, because there will be no successor."""
        if self._folder:
            self._to_remove = self._folder
            self._folder = None
            self._writer.tick()

    async def close(self) -> None:
        await self.flush()
        self._folder = None
        self._writer.close()

    def _collect(self) -> Write | None:
        if folder := self._to_remove:
            self._to_remove = None
            remove = functools.partial(Retries(FLUSH_TIMEOUT).call, self._remove, folder)
            return Write([remove], self._on_written, timeout_for(0))
        is_retry_due = self._unwritten and time.monotonic() >= self._retry_at
        if self._folder is None or not (self._changed or is_retry_due):
            return None
        changed = self._changed
        self._changed = {}
        for subject, describe in changed.items():
            with self._errors.catching(subject):
                self._unwritten[subject] = self._encode(describe())
        size = sum(map(len, self._unwritten.values()))
        steps = self._steps(self._folder, dict(self._unwritten))
        return Write(steps, self._on_written, timeout_for(size))

    def _encode(self, value: object) -> bytes:
        plain = msgspec.to_builtins(value, builtin_types=[bytes])
        packed: bytes = msgpack.packb([self._campaign, plain], unicode_errors="backslashreplace")
        return packed

    def _steps(self, folder: Path, files: dict[str, bytes]) -> Iterator[Step]:
        # If the parent is gone, the user has discarded the state.
        if self._in_charge() and folder.parent.exists():
            folder.mkdir(mode=0o700, exist_ok=True)
            for subject, data in files.items():
                path = folder / f"{subject}{SUFFIX}"
                yield functools.partial(replace_bytes, path, data, sync=False)

    def _remove(self, folder: Path) -> None:
        if self._in_charge():
            for path in files_in(folder, SUFFIX):
                path.unlink(missing_ok=True)
            remove_drafts(folder, f"*{SUFFIX}")
            with contextlib.suppress(OSError):  # It was never made.
                folder.rmdir()

    def _on_written(self, error: Exception | None) -> None:
        if error is None:
            self._unwritten.clear()
            self._cannot_write.clear()
            return
        self._retry_at = time.monotonic() + RETRY_AFTER
        if isinstance(error, OSError):
            self._cannot_write.give(
                f"Cannot write the notes for a successor ({error}). If this coordinator ends, "
                "plugins and crash counts may be lost. Free some space, or use --state-dir."
            )

    def _warn_of_loss(self, subject: str, error: Exception) -> None:
        self._warn(subject, f"The last coordinator's notes on {subject} are lost: {error}.")

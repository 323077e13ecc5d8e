"""The notes that a coordinator leaves for its successor: one small file for each subject."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import msgpack
import msgspec

from elastic_mpi.core.results.cost import timeout_for
from elastic_mpi.runtime.disk_threads import DiskThreads, ends_within

T = TypeVar("T")

FOLDER_NAME = "handover"
SUFFIX = ".msgpack"
TIMEOUT = 2.0


class Handover:
    def __init__(
        self,
        folder: Path | None,
        campaign: str,
        warn: Callable[[str, str], None],
        in_charge: Callable[[], bool] = lambda: True,
    ) -> None:
        """Without a folder or a campaign, nothing is written."""
        self._folder = folder if campaign else None
        self._campaign, self._warn, self._in_charge = campaign, warn, in_charge
        self._found: dict[str, Any] = {}
        self._changed: dict[str, Callable[[], object]] = {}
        self._disk = DiskThreads(1)
        self._writing: asyncio.Future[None] | None = None

    def load(self) -> None:
        """It blocks. Notes of another campaign are removed."""
        for path in self._folder.glob(f"*{SUFFIX}") if self._folder else ():
            try:
                campaign, value = msgspec.msgpack.decode(path.read_bytes())
                if campaign == self._campaign:
                    self._found[path.stem] = value
                else:
                    path.unlink()
            except (OSError, ValueError, TypeError, msgspec.DecodeError) as error:
                self._is_unreadable(path.stem, error)

    def take(self, subject: str, kind: Any, default: T) -> T:
        """What the predecessor has noted."""
        try:
            found = self._found.pop(subject, None)
            return default if found is None else msgspec.convert(found, kind)
        except msgspec.ValidationError as error:
            self._is_unreadable(subject, error)
            return default

    def note(self, subject: str, describe: Callable[[], object]) -> None:
        """`describe` is called when the disk is ready for it."""
        if self._folder:
            self._changed[subject] = describe

    def tick(self) -> None:
        if self._changed and (self._writing is None or self._writing.done()):
            changed, self._changed = self._changed, {}
            files = {subject: self._encode(describe()) for subject, describe in changed.items()}
            self._submit(lambda: self._write(files), sum(map(len, files.values())))

    async def flush(self) -> None:
        """Returns when all is written, or the disk is slow."""
        for _ in range(2):  # a write may be under way that began before the last note
            self.tick()
            if self._writing and not self._disk.overdue:
                await ends_within(self._writing, TIMEOUT)

    def discard(self) -> None:
        """There will be no successor."""
        if folder := self._folder:
            self._submit(lambda: _remove(folder), 0)
        self._folder = None
        self._changed.clear()

    async def close(self) -> None:
        await self.flush()
        self._folder = None
        self._disk.close()

    def _submit(self, work: Callable[[], None], size: int) -> None:
        def if_in_charge() -> None:
            if self._in_charge():
                work()

        self._writing = asyncio.wrap_future(self._disk.submit(if_in_charge, timeout_for(size)))
        self._writing.add_done_callback(self._was_written)

    def _was_written(self, writing: asyncio.Future[None]) -> None:
        if not writing.cancelled() and (error := writing.exception()):
            self._warn(
                "handover",
                f"Cannot write the notes for a successor ({error}). If this coordinator ends, "
                "plugins and crash counts may be lost. Free some space, or use --state-dir.",
            )

    def _is_unreadable(self, subject: str, error: Exception) -> None:
        self._warn(subject, f"The last coordinator's notes on {subject} are lost: {error}.")

    def _encode(self, value: object) -> bytes:
        plain = msgspec.to_builtins(value, builtin_types=[bytes])
        packed: bytes = msgpack.packb([self._campaign, plain], unicode_errors="backslashreplace")
        return packed

    def _write(self, files: dict[str, bytes]) -> None:
        if (folder := self._folder) is None or not folder.parent.exists():  # the user discarded it
            return
        folder.mkdir(mode=0o700, exist_ok=True)
        for subject, data in files.items():
            draft = folder / f"{subject}.new"
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
                file.write(data)
            draft.replace(folder / f"{subject}{SUFFIX}")


def _remove(folder: Path) -> None:
    for path in folder.glob(f"*{SUFFIX}"):
        path.unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # it was never made
        folder.rmdir()

"""Lets a file that many tasks change in place, such as a NetCDF file, survive a kill of one.

A hidden folder beside the file holds a copy of it, and the changes that were made since. A writer
that finds the last change unfinished puts the copy back, and makes the others again.
"""

from __future__ import annotations

import glob
import os
import pickle
import shutil
from collections.abc import Callable
from pathlib import Path

import msgspec
from msgspec import Struct

from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.transport.shared_files import open_afresh

SUFFIX = ".elastic-mpi-undo"
# A new copy is made when the changes outgrow both this and the file.
MIN_LOG_BYTES = 2**28
_STATE_BYTES = 256  # The state is padded, so that one write replaces it in place.

Change = Callable[[], object]


class _LogState(Struct):
    copy: int = 0  # This is the number of the current copy.
    log_bytes: int = 0
    stamp: tuple[int, int] | None = None  # This is the file's stamp after the last change.
    is_changing: bool = False
    was_overtaken: bool = False  # Another computation has written to the file in mid-change.


class UndoLog:
    """The log of one computation. Its callers must hold one lock for the file."""

    def __init__(self, path: Path, script: str, computation: str) -> None:
        self._path = path
        self._script_prefix = f".{path.name}.{script}."
        self.folder = path.with_name(f"{self._script_prefix}{computation}{SUFFIX}")

    def apply(self, change: Change) -> None:
        """Make a change, which must be picklable and harmless to repeat."""
        self._check_other_logs()
        state = _read_state(self.folder)
        if state.is_changing:
            self._recover(state)
        elif self._needs_new_copy(state):
            state = self._copy_file(state.copy + 1)
        state.is_changing = True
        _write_state(self.folder, state)
        change()
        with open(self.folder / f"changes-{state.copy}", "r+b") as log:
            log.seek(state.log_bytes)
            pickle.dump(change, log, protocol=5)
            state.log_bytes = log.tell()
        state.stamp = self._stamp()
        state.is_changing = False
        _write_state(self.folder, state)

    def _needs_new_copy(self, state: _LogState) -> bool:
        size, mtime = self._stamp()
        return state.stamp != (size, mtime) or state.log_bytes > max(MIN_LOG_BYTES, size)

    def _check_other_logs(self) -> None:
        """Delete the logs of earlier scripts, and mark the interrupted ones of this script."""
        for other in self._path.parent.glob(f".{glob.escape(self._path.name)}.*{SUFFIX}"):
            if other.name.count(".") != self.folder.name.count(".") or other == self.folder:
                continue
            if not other.name.startswith(self._script_prefix):
                shutil.rmtree(other, ignore_errors=True)
            elif (state := _read_state(other)).is_changing:
                state.was_overtaken = True
                _write_state(other, state)

    def _copy_file(self, number: int) -> _LogState:
        self.folder.mkdir(mode=0o700, exist_ok=True)
        shutil.copyfile(self._path, self.folder / f"copy-{number}")
        (self.folder / f"changes-{number}").touch()
        state = _LogState(number, stamp=self._stamp())
        _write_state(self.folder, state)
        for name in ("copy", "changes"):
            (self.folder / f"{name}-{number - 1}").unlink(missing_ok=True)
        return state

    def _recover(self, state: _LogState) -> None:
        if state.was_overtaken:
            raise ElasticMPIError(
                f"A write to {self._path} was cut short, and another computation has written to "
                "the file since, so it cannot be repaired. Write the file again, and compute all "
                "of its parts in one call."
            )
        shutil.copyfile(self.folder / f"copy-{state.copy}", self._path)
        with open(self.folder / f"changes-{state.copy}", "rb") as log:
            while log.tell() < state.log_bytes:
                pickle.load(log)()

    def _stamp(self) -> tuple[int, int]:
        with self._path.open("rb") as file:  # Opening makes NFS ask its server.
            status = os.fstat(file.fileno())
        return status.st_size, status.st_mtime_ns


def _read_state(folder: Path) -> _LogState:
    try:
        with open_afresh(folder / "state") as file:
            return msgspec.json.decode(file.read() or b"{}", type=_LogState)
    except FileNotFoundError:
        return _LogState()


def _write_state(folder: Path, state: _LogState) -> None:
    with open(os.open(folder / "state", os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
        file.write(msgspec.json.encode(state).ljust(_STATE_BYTES))

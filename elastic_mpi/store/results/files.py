"""Handles the files that workers write. Each holds one large record, or shards of one shuffle.

The coordinator names them, and alone deletes them. A name is relative to the folder of all runs.

A file counts only once the coordinator has accepted its attempt and stored a record that names it.
The others are removed from time to time, and at a start.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from elastic_mpi.store.results import records
from elastic_mpi.store.results.records import Damaged, Frame, Label

# A reader pauses for these times after an error that may pass, such as ESTALE or EMFILE.
READ_RETRIES = (0.2, 1.0)
_NAME = re.compile(r"[0-9]+-[^/]+/kept/[0-9]+\.dat")


class WorkerFiles:
    def __init__(self, run: Path) -> None:
        self._run = run.absolute()
        self.named = 0

    def new_name(self) -> str:
        self.named += 1
        return self._name(self.named)

    def path_of(self, name: str) -> Path:
        return self._run.parent / name

    def remove(self, names: Iterable[str]) -> None:
        for name in filter(_NAME.fullmatch, names):
            path = self.path_of(name)
            path.unlink(missing_ok=True)
            if path.parents[1] != self._run:
                for folder in path.parents[:2]:
                    with contextlib.suppress(OSError):  # It is not empty.
                        folder.rmdir()

    def remove_orphans(self, run: Path, known: Collection[str], named: int | None = None) -> None:
        """Remove a run's files that are not `known`, such as those of a worker that was given up.

        Files after the first `named` stay, because they are newer than the list.
        """
        found = {f"{run.name}/kept/{path.name}": path.stem for path in run.glob("kept/*.dat")}
        self.remove(
            name
            for name, number in found.items()
            if name not in known and number.isdecimal() and (named is None or int(number) <= named)
        )

    def _name(self, number: int) -> str:
        return f"{self._run.name}/kept/{number:08}.dat"


def write_at(path: str, offset: int, pieces: Iterable[Frame], *, sync: bool = False) -> None:
    """Write into a file, but make no folder: only the coordinator's own folder will do."""
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
        file.seek(offset)
        file.writelines(pieces)
        if sync:
            file.flush()
            os.fsync(file.fileno())


def write_record(path: str, label: Label, frames: Sequence[Frame]) -> None:
    # The last checkpoint is deleted as soon as this one is reported.
    write_at(path, 0, records.encode(0, label, frames), sync=label.kind == "checkpoint")


def record_size(label: Label, frames: Sequence[Frame]) -> int:
    """Return an upper bound for the size of a record's file."""
    return sum(memoryview(frame).nbytes + 9 for frame in frames) + 4 * len(label.key) + 64


def read_record(path: str | Path, key: str) -> list[bytearray | memoryview]:
    with open(path, "rb") as file:
        try:
            head = records.read_head(file)
            if head.label.key != key:
                raise Damaged("another record is in its place")
            return records.read_body(file, head)
        except Damaged as error:
            raise Damaged(f"{key} in {path} is damaged: {error}") from None

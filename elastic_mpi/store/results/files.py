"""Handles the files that workers write. Each holds one large value, or shards of one shuffle.

The coordinator names them, and alone deletes them. A name is relative to the folder of all runs.

A file counts only once the coordinator has accepted its attempt and stored a record that names it.
A worker that was given up may still write one, so the folders in which a file has lately been
deleted are searched for such orphans, and all folders at a start.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import BinaryIO

from elastic_mpi.store.folder import files_in
from elastic_mpi.store.results.records import Frame

FILES_IN_A_FOLDER = 1000  # This holds for each kind of file.
# A reader pauses for these times after an error that may pass, such as ESTALE or EMFILE.
READ_RETRIES = (0.2, 1.0)
SEARCHES = 4  # A folder is searched so many times after a deletion.
_NAME = re.compile(r"[0-9]+-[^/]+/kept/([0-9]+/)?[0-9]+\.dat")


def place_of(number: int, name: str) -> Path:
    """Return where the file with this number goes, relative to a run's folder of kept files."""
    group = number // FILES_IN_A_FOLDER
    return Path(f"{group:05}", name) if group else Path(name)


def kept_files(kept: Path, suffix: str) -> list[Path]:
    """List a run's files of one kind, with those in its numbered subfolders."""
    entries = files_in(kept, "")
    below = [path for each in entries if each.name.isdecimal() for path in files_in(each, suffix)]
    return [path for path in entries if path.name.endswith(suffix)] + below


def tombstone_name(segment: Path) -> str:
    """Return the name of the files, in whichever run, that list a segment's deleted records."""
    run = segment.parents[2 if segment.parent.name.isdecimal() else 1]
    return f"{run.name}.{segment.stem}.dead"


def tombstone_files(kept_folders: Iterable[Path]) -> dict[str, list[Path]]:
    """List the tombstone files of several runs by their names."""
    found: dict[str, list[Path]] = {}
    for kept in kept_folders:
        for path in kept_files(kept, ".dead"):
            found.setdefault(path.name, []).append(path)
    return found


def is_worker_file(name: str) -> bool:
    return _NAME.fullmatch(name) is not None


def remove_empty_folders(folder: Path, up_to: Path) -> None:
    """Remove a folder and those above it, but not `up_to`, for as long as they are empty."""
    with contextlib.suppress(OSError):  # It is not empty, or is gone already.
        while folder != up_to:
            folder.rmdir()
            folder = folder.parent


class WorkerFiles:
    def __init__(self, run: Path) -> None:
        self._run = run.absolute()
        self._searches_left: dict[Path, int] = {}
        self.named = 0

    def new_name(self) -> str:
        self.named += 1
        return f"{self._run.name}/kept/{place_of(self.named, f'{self.named:08}.dat')}"

    def path_of(self, name: str) -> Path:
        return self._run.parent / name

    def remove(self, names: Iterable[str]) -> None:
        for name in filter(is_worker_file, names):
            path = self.path_of(name)
            path.unlink(missing_ok=True)
            if path.is_relative_to(self._run):
                self._searches_left[path.parent] = SEARCHES
            else:
                remove_empty_folders(path.parent, up_to=self._run.parent)

    def remove_earlier_orphans(self, run: Path, known: Collection[str]) -> None:
        paths = kept_files(run / "kept", ".dat")
        names = (path.relative_to(run.parent).as_posix() for path in paths)
        self.remove(name for name in names if name not in known)

    def remove_orphans(self, known: Collection[str], named: int) -> None:
        """Remove this run's files that are not `known`, and the subfolders that they leave empty.

        Files after the first `named` stay, because they are newer than the list.
        """
        kept = self._run / "kept"
        in_use = {self.path_of(name).parent for name in known} if self._searches_left else set()
        for folder in list(self._searches_left):
            for path in folder.glob("*.dat"):
                name = path.relative_to(self._run.parent).as_posix()
                if is_worker_file(name) and name not in known and int(path.stem) <= named:
                    path.unlink(missing_ok=True)
            is_full = folder != kept and int(folder.name) < named // FILES_IN_A_FOLDER
            if is_full and folder not in in_use:
                remove_empty_folders(folder, up_to=kept)
            self._searches_left[folder] -= 1
            if not self._searches_left[folder]:
                del self._searches_left[folder]


def create(path: str | Path) -> int:
    """Open a file for writing, and make its numbered subfolder if it is the first there.

    No other folder is made, because only the one that the coordinator has made will do.
    """
    folder = Path(path).parent
    for _ in range(2 * folder.name.isdecimal()):  # The coordinator removes it while it is empty.
        with contextlib.suppress(FileNotFoundError):
            return os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
        folder.mkdir(mode=0o700, exist_ok=True)
    return os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)


def opened_to_write(path: str) -> BinaryIO:
    return open(create(path), "wb")


def write_at(path: str, offset: int, pieces: Iterable[Frame]) -> None:
    with opened_to_write(path) as file:
        file.seek(offset)
        file.writelines(pieces)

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
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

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


def files_in(kept: Path) -> Iterator[Path]:
    """List a run's kept files. Unlike `glob`, raise if the disk fails."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        for path in list(kept.iterdir()):
            yield from files_in(path) if path.name.isdecimal() else [path]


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
        for name in filter(_NAME.fullmatch, names):
            path = self.path_of(name)
            path.unlink(missing_ok=True)
            if path.is_relative_to(self._run):
                self._searches_left[path.parent] = SEARCHES
            else:
                remove_empty_folders(path.parent, up_to=self._run.parent)

    def remove_earlier_orphans(self, run: Path, known: Collection[str]) -> None:
        names = (path.relative_to(run.parent).as_posix() for path in files_in(run / "kept"))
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
                if _NAME.fullmatch(name) and name not in known and int(path.stem) <= named:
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
    try:
        return os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
    except FileNotFoundError:
        if not Path(path).parent.name.isdecimal():
            raise
    with contextlib.suppress(FileExistsError):
        Path(path).parent.mkdir(mode=0o700)
    return os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)


def opened_to_write(path: str) -> BinaryIO:
    return open(create(path), "wb")


def write_at(path: str, offset: int, pieces: Iterable[Frame]) -> None:
    with opened_to_write(path) as file:
        file.seek(offset)
        file.writelines(pieces)

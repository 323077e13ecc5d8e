"""Opens the state folder, checks its format and privacy, and makes a run for each coordinator.

    format-3                        empty, since its name gives the version
    runs/                           private, since loading a result unpickles it
      earlier-runs.json             the cost of the runs whose journals were removed
      handover/                     notes for the next coordinator, until the pool is stopped
      exit-codes/SCRIPT.succeeded   empty, and --resume ignores the results of that script
      exit-codes/SCRIPT.exit        an exit code as one byte, until a coordinator has read it
      NUMBER-START-POOL/            one run
        journal.jsonl               its history
        output.jsonl                what its tasks have printed
        output-older.jsonl          what they had printed before that
        kept/00000001.seg           a segment of records
        kept/00000001.dat           a worker's file, with one large value or with shards
        kept/RUN.00000003.dead      which records of that run's third segment are deleted
        kept/00001/                 the same three kinds, for the numbers from 1,000 to 1,999

A coordinator and its workers write only in their own run, handover/ and exit-codes/. The files of
earlier runs are read and removed but never changed, so no lock is needed. A command that deletes
results while no coordinator runs makes a run of its own, with no journal.

Format 2 has no numbered subfolders, and a record in place of a value in a .dat file. Format 1 has
no .dat files. Both are read as they are, so opening them only renames the marker. A newer format is
refused, and left as it is.
"""

from __future__ import annotations

import calendar
import errno
import os
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from elastic_mpi.errors import ElasticMPIError

FORMAT = 3

# The version is in the name of an empty file, where no kill or full disk can tear it.
_FORMAT_NAME = re.compile(r"format-([0-9]+)")
_DATE = "%Y%m%dT%H%M%SZ"
_RUN_NAME = re.compile(r"([0-9]{6,7})-.+")

OPEN_TIMEOUT = 30.0  # A new coordinator waits this long for a disk that fails as it reads.


@dataclass(frozen=True)
class StateFolder:
    path: Path

    @classmethod
    def open(cls, path: Path) -> StateFolder:
        """Open the folder for writing, and make it if it is missing and the disk has room."""
        folder = cls(path)
        folder.make_unless_full()
        return folder

    def make_unless_full(self) -> OSError | None:
        """Make what is missing of the folder. If there is no room, return the error."""
        return _unless_full(self._make)

    def _make(self) -> None:
        path = self.path
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        _check_format(path)
        # The user may keep other things in the folder, so only our subfolder is made private.
        runs = path / "runs"
        runs.mkdir(mode=0o700, exist_ok=True)
        status = runs.stat()
        if status.st_uid != os.geteuid():
            raise ElasticMPIError(
                f"{runs} belongs to another user, and loading kept results runs code. "
                "Give --state-dir a folder of your own."
            )
        if status.st_mode & 0o077:
            runs.chmod(0o700)
        (path / f"format-{FORMAT}").touch(mode=0o600)
        for earlier in range(1, FORMAT):  # This format includes the earlier ones.
            (path / f"format-{earlier}").unlink(missing_ok=True)

    def new_run(self, pool_id: str) -> Path:
        """Make the one folder in which this coordinator writes.

        On a full disk this only chooses the name, and the first writer makes the folder. The
        results of earlier runs can still be read.
        """
        # Runs are numbered, because a successor may run on a host whose clock is behind.
        number = max(map(run_number, self.runs(self.path)), default=0) + 1
        date = time.strftime(_DATE, time.gmtime())
        pool = re.sub(r"[^A-Za-z0-9_-]", "_", pool_id)[:64]
        run = self.path / "runs" / f"{number:06}-{date}-{pool}"
        if not self.make_unless_full():
            make_unless_full(run)
        return run

    @staticmethod
    def runs(path: Path) -> list[Path]:
        """List the runs in a state folder, oldest first, without writing anything."""
        try:
            _check_format(path)
            with os.scandir(path / "runs") as entries:
                found = [
                    Path(e.path) for e in entries if _RUN_NAME.fullmatch(e.name) and e.is_dir()
                ]
        except (FileNotFoundError, NotADirectoryError):
            return []
        return sorted(found, key=lambda run: (run_number(run), run.name))


def is_lack_of_room(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


def make_unless_full(folder: Path) -> OSError | None:
    """Make a folder. If the disk has no room for it, return the error instead of raising it."""
    return _unless_full(lambda: folder.mkdir(mode=0o700, exist_ok=True))


def files_in(folder: Path, suffix: str) -> list[Path]:
    """List the files with a suffix, in order. Unlike `glob`, this hides no error of the disk."""
    try:
        return sorted(folder / name for name in os.listdir(folder) if name.endswith(suffix))
    except (FileNotFoundError, NotADirectoryError):
        return []


def _unless_full(make: Callable[[], None]) -> OSError | None:
    try:
        make()
    except OSError as error:
        if not is_lack_of_room(error):
            raise
        return error
    return None


def run_number(run: Path) -> int:
    return int(run.name.partition("-")[0])


def run_began_at(run: Path) -> float:
    """Return the end of the second in the run's name, or zero if the name has no date."""
    try:
        return calendar.timegm(time.strptime(run.name.split("-")[1], _DATE)) + 1.0
    except ValueError:
        return 0.0


def _check_format(path: Path) -> None:
    for name in os.listdir(path):
        if (match := _FORMAT_NAME.fullmatch(name)) and int(match[1]) > FORMAT:
            raise ElasticMPIError(
                f"The state in {path} has format {match[1]}, and this release of elastic-mpi "
                f"reads up to {FORMAT}. Upgrade elastic-mpi, give --state-dir another folder, "
                "or delete that one to discard the state."
            )

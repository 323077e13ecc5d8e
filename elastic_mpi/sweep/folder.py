"""Manages the output folder. A kill at any point leaves a state that the next run understands.

An attempt's folder moves whole: from `running/` to its row's place, and from there to `earlier/`
and perhaps back. The journal names the row before each move to it. So a folder that is not in
`earlier/` is at the place that the journal gave it last, unless a later one has that place.

    results.csv, 1/, 2/, ..., earlier/   what the user reads
    .elastic-mpi/journal-1.jsonl         a `RowRecord` on each line. The name gives the format
    .elastic-mpi/running/                attempts that have not been accepted
    .elastic-mpi/checkpoints/            what rows have saved in {checkpoints}

A damaged line of the journal is skipped. Its row runs again, and its old folder goes to earlier/.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import secrets
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
from msgspec import Struct

from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.sweep.attempt import STDERR, STDOUT, SUCCEEDED, RowOutcome
from elastic_mpi.sweep.command import Fingerprint

FORMAT = 1
TABLE = "results.csv"


class RowRecord(Struct, frozen=True):
    """A line of the journal."""

    row: int
    fingerprint: Fingerprint
    outcome: RowOutcome


class OutFolder:
    """The folder that `--out` names, with a numbered folder for each row and a journal."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.table = path / TABLE
        self.earlier = path / "earlier"
        self._own = path / ".elastic-mpi"
        self.running = self._own / "running"
        self.checkpoints = self._own / "checkpoints"
        self._journal = self._own / f"journal-{FORMAT}.jsonl"

    def of_row(self, number: int) -> str:
        return os.path.join(self.path, str(number))

    def check(self) -> None:
        """Refuse a folder of a later release, or one with files that `map` would replace."""
        if self._journal.exists():
            return
        if newer := next(self._own.glob("journal-*"), None):
            raise ElasticMPIError(f"{newer} is of a later release of elastic-mpi. Use that one.")
        for name in _names_in(self.path):
            if name.isdecimal() or name in (TABLE, self.earlier.name):
                raise ElasticMPIError(
                    f"{self.path} has {name}, which 'elastic-mpi map' has not made and would "
                    "replace. Give --out a new folder."
                )

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Lock the journal and open it for appending. End its last line if that was cut short."""
        self.running.mkdir(parents=True, exist_ok=True)
        with open(self._journal, "a+b", buffering=0) as self._file:
            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ElasticMPIError(
                    f"Another 'elastic-mpi map' is writing to {self.path}. Wait for it, or give "
                    "--out another folder."
                ) from None
            except OSError as error:  # Some shared file systems have no locks.
                if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
                    raise
            size = self._file.tell()
            if size and os.pread(self._file.fileno(), 1, size - 1) != b"\n":
                self._file.write(b"\n")
            yield

    # These methods only read the folder.

    def records(self) -> Iterator[RowRecord]:
        """Read the journal, oldest first. A damaged line is skipped, so its row runs again."""
        decoder = msgspec.json.Decoder(RowRecord)
        with contextlib.suppress(FileNotFoundError), open(self._journal, "rb") as file:
            for line in file:
                with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):
                    yield decoder.decode(line)

    def numbers(self) -> Iterator[int]:
        """List the numbers of the rows that have a folder."""
        names = (name for name in _names_in(self.path) if name.isdecimal() and len(name) < 18)
        return (int(name) for name in names if name == str(int(name)))

    def earlier_folders(self) -> Iterator[str]:
        return _names_in(self.earlier)

    # These methods change it.

    def vacate(self, number: int, outcome: RowOutcome | None) -> None:
        """Move a row's folder away. It is kept in `earlier/`, unless it is known to have failed."""
        if outcome and outcome.state != SUCCEEDED:
            target = self.running / f"replaced-{secrets.token_hex(8)}"
        else:
            self.earlier.mkdir(exist_ok=True)
            target = self.earlier / (
                outcome.folder if outcome else f"{number}-{secrets.token_hex(4)}"
            )
        with contextlib.suppress(FileNotFoundError):  # The user has removed it.
            os.rename(self.of_row(number), target)

    def place(self, records: Sequence[RowRecord], source: Path) -> None:
        """Journal the records, then move their folders from `source` to their vacant places."""
        lines = memoryview(msgspec.json.Encoder().encode_lines(records))
        while lines:
            lines = lines[self._file.write(lines) :]
        for record in records:
            os.rename(os.path.join(source, record.outcome.folder), self.of_row(record.row))

    def make_error_folder(self, number: int, error: str) -> str:
        """Make a folder for a row whose task failed without an outcome, and return its name."""
        folder = self.running / f"{number}-{secrets.token_hex(4)}"
        folder.mkdir()
        (folder / STDOUT).touch()
        (folder / STDERR).write_text(f"elastic-mpi: {error}\n", "utf-8", "backslashreplace")
        return folder.name

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def remove_checkpoints(self, name: str) -> None:
        shutil.rmtree(self.checkpoints / name, ignore_errors=True)

    def tidy(self, *, is_complete: bool) -> None:
        """Remove leftovers. What an abandoned attempt still writes is removed by the next run."""
        for name in _names_in(self.running):
            shutil.rmtree(self.running / name, ignore_errors=True)
        if is_complete:
            shutil.rmtree(self.checkpoints, ignore_errors=True)
        with contextlib.suppress(OSError):  # It is not empty.
            self.earlier.rmdir()


def _names_in(folder: Path) -> Iterator[str]:
    with contextlib.suppress(FileNotFoundError), os.scandir(folder) as entries:
        yield from (entry.name for entry in entries)

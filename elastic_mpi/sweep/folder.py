"""Manages the output folder. A kill or a power cut leaves a state that the next run understands.

An attempt's folder moves whole: from `running/` to its row's place, and from there to `earlier/`
and perhaps back. The journal names the row before each move to it. So a folder that is not in
`earlier/` is at the place that the journal gave it last, unless a later one has that place.
Each of these steps is synced before the next, since a disk may otherwise store them in any order.

    results.csv, 1/, 2/, ..., earlier/   what the user reads
    rows-4000-4999/4000/, ...            the folders of later rows
    .elastic-mpi/journal-1.jsonl         a `RowRecord` on each line. The name gives the format
    .elastic-mpi/inputs-1.json           a `SweepMemory`: the stamps that finished rows agree with
    .elastic-mpi/running*/               attempts that have not been accepted
    .elastic-mpi/checkpoints/            what rows have saved in {checkpoints}

A damaged line of the journal is skipped. Its row runs again, and its old folder goes to earlier/.
Without the stamps, all rows run again.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import functools
import json
import os
import secrets
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
from msgspec import Struct

from elastic_mpi.core.sweeps.surroundings import SweepMemory
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.runtime.atomic import drafted
from elastic_mpi.sweep import layout
from elastic_mpi.sweep.attempt import STDERR, STDOUT, SUCCEEDED, RowOutcome
from elastic_mpi.sweep.command import Fingerprint
from elastic_mpi.sweep.syncing import sync

FORMAT = 1
TABLE = "results.csv"


class RowRecord(Struct, frozen=True, omit_defaults=True):
    """A line of the journal."""

    row: int
    fingerprint: Fingerprint
    outcome: RowOutcome
    is_grouped: bool = False  # Earlier releases put no row in a group, whatever its number.


class OutFolder:
    """The folder that `--out` names, with a numbered folder for each row and a journal."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.table = path / TABLE
        self.earlier = path / "earlier"
        self.own = path / ".elastic-mpi"
        self.running = self.own / layout.RUNNING
        self.checkpoints = self.own / "checkpoints"
        self._journal = self.own / f"journal-{FORMAT}.jsonl"
        self._memory = self.own / f"inputs-{FORMAT}.json"
        self._unsynced: set[str] = set()  # The names in these folders have changed.
        self._shelves = self._free_shelves()

    @functools.cached_property
    def last_flat_row(self) -> int:
        """Find the last row that is in no group. What earlier releases stored stays in place."""
        stored = (record.row for record in self.records() if not record.is_grouped)
        return max(layout.LAST_FLAT_ROW, max(stored, default=0))

    def place_of(self, number: int) -> str:
        """Return the path of a row's folder within this one."""
        return layout.grouped(number) if number > self.last_flat_row else str(number)

    def of_row(self, number: int) -> str:
        return os.path.join(self.path, self.place_of(number))

    def attempts_of(self, number: int) -> str:
        return os.path.join(self.own, layout.running(number))

    def checkpoints_of(self, number: int, fingerprint: Fingerprint) -> str:
        """Name a row's checkpoints by its fingerprint, so that a changed row starts afresh."""
        name = "-".join([str(number), *(part[:8] for part in fingerprint)])
        return name if name in self._flat_checkpoints else f"{layout.bucket_of(number)}/{name}"

    @functools.cached_property
    def _flat_checkpoints(self) -> frozenset[str]:
        """List the checkpoints of earlier releases, which had them all in one folder."""
        return frozenset(_names_in(self.checkpoints))

    def is_own_name(self, name: str) -> bool:
        """Return whether `map` puts results under this name in the output folder."""
        is_of_rows = name.isdecimal() or layout.GROUP.fullmatch(name) is not None
        return is_of_rows or name in (TABLE, self.earlier.name)

    def check(self) -> None:
        """Refuse a folder of a later release, or one with files that `map` would replace."""
        if self._journal.exists():
            return
        if newer := next(self.own.glob("journal-*"), None):
            raise ElasticMPIError(f"{newer} is of a later release of elastic-mpi. Use that one.")
        for name in _names_in(self.path):
            if self.is_own_name(name):
                raise ElasticMPIError(
                    f"{self.path} has {name}, which 'elastic-mpi map' has not made and would "
                    "replace. Give --out a new folder."
                )

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Lock the journal and open it for appending. End its last line if that was cut short."""
        self._make(self.running)
        self._unsynced.add(str(self.own))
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

    def memory(self) -> SweepMemory:
        """Read the stamps of earlier runs. If they are damaged, no row will agree with them."""
        try:
            return msgspec.convert(json.loads(self._memory.read_bytes()), SweepMemory)
        except (FileNotFoundError, ValueError, msgspec.ValidationError):
            return SweepMemory(secrets.token_hex(8))

    def has_checkpoints(self) -> bool:
        """Return whether an unfinished row has saved anything."""
        return any(self.checkpoints.glob("*/*-*-*/*"))

    def numbers(self) -> Iterator[int]:
        """List the numbers of the rows that have a folder."""
        groups = [""]
        for group in groups:
            for name in _names_in(self.path / group):
                if layout.GROUP.fullmatch(name):
                    groups.append(f"{group}{name}/")
                elif _is_number(name) and self.place_of(int(name)) == group + name:
                    yield int(name)

    def earlier_folders(self) -> Iterator[tuple[str, str]]:
        """List the shelf and name of each. A shelf is a folder in `earlier/`, or "" for itself."""
        shelves = [""]
        for shelf in shelves:
            for name in filter(str.isascii, _names_in(self.earlier / shelf)):
                if name.startswith(layout.OVERFLOW) and not shelf:
                    shelves.append(name)
                else:
                    yield shelf, name

    def _free_shelves(self) -> Iterator[str]:
        """Yield the shelf for each next result that is moved to `earlier/`."""
        taken = sum(1 for _ in _names_in(self.earlier))
        yield from [""] * (layout.MAX_EARLIER - taken)
        while True:
            yield from [layout.OVERFLOW + secrets.token_hex(4)] * layout.MAX_EARLIER

    # These methods change it.

    def vacate(self, number: int, outcome: RowOutcome | None) -> str | None:
        """Move a row's folder away. Unless it is known to have failed, return its shelf."""
        if outcome and outcome.state != SUCCEEDED:
            shelf = None
            target = os.path.join(self.attempts_of(number), f"replaced-{secrets.token_hex(8)}")
        else:
            shelf = next(self._shelves)
            name = outcome.folder if outcome else f"{number}-{secrets.token_hex(4)}"
            target = os.path.join(self.earlier, shelf, name)
        with contextlib.suppress(FileNotFoundError):  # The user has removed it.
            self._move(self.of_row(number), target)
        return shelf

    def remember(self, memory: SweepMemory) -> None:
        # Unlike msgspec, json can hold the name of a file that is not UTF-8.
        text = json.dumps(msgspec.to_builtins(memory))
        with drafted(self.running / self._memory.name, text, 0o666) as draft:
            draft.replace(self._memory)
        sync(self.own)

    def place(self, moves: Sequence[tuple[RowRecord, str | Path]]) -> None:
        """Journal the records, and move their folders from the given ones to the vacant places."""
        if not moves:
            return
        self.journal([record for record, _ in moves])
        for record, source in moves:
            self._move(os.path.join(source, record.outcome.folder), self.of_row(record.row))
        self._sync_folders()

    def journal(self, records: Sequence[RowRecord]) -> None:
        """Append records to the journal. The last record of a folder replaces its others."""
        self._sync_folders()
        records = [
            msgspec.structs.replace(record, is_grouped=record.row > self.last_flat_row)
            for record in records
        ]
        lines = memoryview(msgspec.json.Encoder().encode_lines(records))
        while lines:
            lines = lines[self._file.write(lines) :]
        os.fsync(self._file.fileno())

    def _move(self, source: str, target: str) -> None:
        try:
            os.rename(source, target)
        except FileNotFoundError:
            self._make(Path(target).parent)
            os.rename(source, target)
        self._unsynced.update(map(os.path.dirname, (source, target)))

    def _make(self, folder: Path) -> None:
        missing = [each for each in (folder, *folder.parents) if not each.exists()]
        folder.mkdir(parents=True, exist_ok=True)
        self._unsynced.update(str(each.parent) for each in missing)

    def _sync_folders(self) -> None:
        while self._unsynced:
            with contextlib.suppress(FileNotFoundError):  # The user has removed it.
                sync(self._unsynced.pop())

    def make_error_folder(self, number: int, error: str) -> str:
        """Make a folder for a row whose task failed without an outcome, and return its name."""
        folder = Path(self.attempts_of(number), f"{number}-{secrets.token_hex(4)}")
        self._make(folder)
        (folder / STDOUT).touch()
        (folder / STDERR).write_text(f"elastic-mpi: {error}\n", "utf-8", "backslashreplace")
        return folder.name

    def remove_checkpoints(self, name: str) -> None:
        shutil.rmtree(self.checkpoints / name, ignore_errors=True)
        (self.checkpoints / f"{name}.json").unlink(missing_ok=True)

    def tidy(self, *, is_complete: bool) -> None:
        """Remove leftovers. What an abandoned attempt still writes is removed by the next run."""
        for name in _names_in(self.running):
            shutil.rmtree(self.running / name, ignore_errors=True)
        for bucket in self.own.glob(f"{layout.RUNNING}-*"):
            shutil.rmtree(bucket, ignore_errors=True)
        if is_complete:
            shutil.rmtree(self.checkpoints, ignore_errors=True)
        for folder in (*self.earlier.glob(f"{layout.OVERFLOW}*"), self.earlier):
            _remove_if_empty(folder)
        _remove_empty_groups(self.path)


def _is_number(name: str) -> bool:
    return name.isdecimal() and len(name) < 18


def _remove_empty_groups(folder: Path) -> None:
    for name in list(filter(layout.GROUP.fullmatch, _names_in(folder))):
        _remove_empty_groups(folder / name)
        _remove_if_empty(folder / name)


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


def _names_in(folder: Path) -> Iterator[str]:
    with contextlib.suppress(FileNotFoundError), os.scandir(folder) as entries:
        yield from (entry.name for entry in entries)

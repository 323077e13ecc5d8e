"""Reads a pool's history from its coordinator while that answers, and else from its journal."""

from __future__ import annotations

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec

from elastic_mpi.config.settings import Settings
from elastic_mpi.core.history.bill import Bill, add_up, bill_of
from elastic_mpi.core.history.fold import History
from elastic_mpi.core.progress.present import Present
from elastic_mpi.core.text import counted
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.store.folder import StateFolder, run_number
from elastic_mpi.store.journal.events import ALIVE_EVERY, FILE_NAME, read_bill, read_journal
from elastic_mpi.store.journal.old_bills import read_old_bills
from elastic_mpi.transport.control import Unreachable, request
from elastic_mpi.transport.scheduler_file import Contact, find_contact, probe_port
from elastic_mpi.transport.shared_files import age_of

T = TypeVar("T")
PoolState = Literal["running", "ended", "crashed", "unreachable"]

# These are short, because the journal is nearly as fresh as the coordinator's answer.
CONNECT_SECONDS = 1.0
ANSWER_SECONDS = 3.0
BUSY_SECONDS = 30.0  # A command that the journal cannot serve waits this long.
SEARCH_SECONDS = 120.0
# A live coordinator writes more often than this, even allowing for a file system's caches.
STALE_AFTER = 8 * ALIVE_EVERY


@dataclass(frozen=True)
class Reading:
    """A pool's history and its source: a `journal`, or a coordinator's `contact` and `present`."""

    history: History
    state: PoolState
    journal: Path | None = None
    contact: Contact | None = None
    present: Present | None = None
    answered_at: float = 0.0  # This is on the history's clock, which may not be this host's.

    @property
    def as_of(self) -> float:
        pool = self.history.pool
        if self.state == "running":
            return max(self.answered_at, pool.updated_at)
        return pool.ended_at or pool.updated_at


def find_history(settings: Settings, previous: int = 0, timeout: float = ANSWER_SECONDS) -> Reading:
    """Read the latest run of the pool, or the one `previous` runs before it."""
    contact = _contact(settings.scheduler_file)
    port = (
        _probe_port(contact.control) if contact and contact.control and not previous else "silent"
    )
    if contact and port == "open":
        try:
            reply = request(contact, "status", timeout=timeout)
        except Unreachable:
            pass  # It is suspended or swamped, which the state below will say.
        else:
            history = History.from_dict(reply["history"])
            present = msgspec.convert(reply["present"], Present)
            state: PoolState = "ended" if history.pool.ended_at else "running"
            return Reading(history, state, None, contact, present, reply["now"])

    journal = _find_journal(settings, contact, previous)
    history = read_journal(journal)
    if history.pool.ended_at:
        return Reading(history, "ended", journal)
    dead = previous or port == "closed" or (port == "silent" and _is_stale(journal, history))
    return Reading(history, "crashed" if dead else "unreachable", journal)


def find_bill(settings: Settings, reading: Reading) -> Bill:
    """Add up the bills of all runs in the state folder. `reading` is that of one of them."""
    folder = _state_folder(settings, reading.contact or _contact(settings.scheduler_file))
    old = read_old_bills(folder / "runs")
    own = f"-{reading.history.pool.pool}"
    others = [
        read_bill(journal)
        for journal in _journals_in(folder)
        if journal != reading.journal
        and not journal.parent.name.endswith(own)
        and run_number(journal.parent) > old.through
    ]
    return add_up([old.bill, *others, bill_of(reading.history, reading.as_of)])


def find_state(settings: Settings, previous: int) -> tuple[Path, int | None]:
    """Return the state folder, and the number of the run that `previous` goes back to, if any."""
    contact = _contact(settings.scheduler_file)
    run = run_number(_find_journal(settings, contact, previous).parent) if previous else None
    return _state_folder(settings, contact), run


def ask(reading: Reading, verb: str, kind: type[T], **arguments: Any) -> T:
    """Ask the coordinator that gave the reading about its tasks."""
    assert reading.contact is not None
    reply = request(reading.contact, verb, timeout=SEARCH_SECONDS, **arguments)
    return msgspec.convert(reply["answer"], kind)


def _is_stale(journal: Path, history: History) -> bool:
    try:
        return age_of(journal) > STALE_AFTER
    except OSError:  # A host that cannot write here has only the journal's word.
        return time.time() - history.pool.updated_at > STALE_AFTER


def _contact(path: Path | None) -> Contact | None:
    return find_contact(path) if path else None


def _probe_port(address: str) -> Literal["open", "closed", "silent"]:
    error = probe_port(address, CONNECT_SECONDS)
    if error is None:
        return "open"
    return "closed" if isinstance(error, ConnectionRefusedError) else "silent"


def _find_journal(settings: Settings, contact: Contact | None, previous: int) -> Path:
    if contact and contact.control is None and not (previous or settings.state_dir):
        raise ElasticMPIError(
            f"{settings.scheduler_file} was written by a stock Dask scheduler, which keeps no "
            "history. Start the pool with elastic-mpi."
        )
    folder = _state_folder(settings, contact)
    journals = _journals_in(folder)
    if not journals:
        raise ElasticMPIError(
            f"No pool answers on {settings.scheduler_file}, and {folder} holds no journal. Give "
            "the --scheduler-file that the pool was started with, and its --state-dir if any."
        )
    if previous >= len(journals):
        raise ElasticMPIError(
            f"--previous {previous} goes too far back: {folder} holds the journals of "
            f"{counted(len(journals), 'run')}."
        )
    return journals[-1 - previous]


def _state_folder(settings: Settings, contact: Contact | None) -> Path:
    published = Path(contact.state_dir) if contact and contact.state_dir else None
    folder = settings.state_dir or published or settings.state_folder
    assert folder is not None  # The scheduler file has a default.
    return folder


def _journals_in(folder: Path) -> list[Path]:
    try:
        journals = [run / FILE_NAME for run in StateFolder.runs(folder)]
        return [journal for journal in journals if journal.exists()]
    except OSError as error:
        raise ElasticMPIError(
            f"Cannot read the state folder {folder}: {error.strerror}. It is private to the user "
            "who started the pool."
        ) from None

"""Opens the state folder for a new coordinator, with what its predecessor has left there."""

from __future__ import annotations

import logging
import time
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from elastic_mpi.config.settings import Settings
from elastic_mpi.core.history.bill import campaign_bill
from elastic_mpi.core.history.fold import History
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.runtime.retries import DiskFault, Retries, may_pass
from elastic_mpi.site.jobs import batch
from elastic_mpi.site.processes import linux
from elastic_mpi.store.folder import OPEN_TIMEOUT, StateFolder, files_in
from elastic_mpi.store.journal.events import FILE_NAME, read_journal
from elastic_mpi.store.results.kept import KeptStore
from elastic_mpi.transport.scheduler_file import Contact

logger = logging.getLogger(__name__)


class OpenState(NamedTuple):
    run: Path | None = None
    kept: KeptStore | None = None
    history: History | None = None  # This covers the campaign so far.
    error: OSError | None = None


def open_state(settings: Settings, pool: str, campaign: str | None) -> OpenState:
    """Make a new run, and read the history of the `campaign` that it continues. This blocks.

    Raise `DiskFault` if the disk keeps failing, since a pool would do without it to its end.
    """
    if settings.state_folder is None:
        return OpenState()
    retries = Retries(OPEN_TIMEOUT)
    try:
        folder = retries.call(StateFolder.open, settings.state_folder)
        history = _history_of(folder, campaign, retries) if campaign else None
        run = retries.call(folder.new_run, pool)
        return OpenState(run, KeptStore(folder, run) if settings.keep else None, history)
    except OSError as error:
        if may_pass(error):
            raise DiskFault(
                f"The state folder {settings.state_folder} fails: {error.strerror}. Start again "
                "when its file system works, or give --state-dir a folder on another."
            ) from None
        return OpenState(error=error)


def start_fields(
    contact: Contact, history: History, why: str, seen_at: float = 0.0
) -> dict[str, Any]:
    """Make the fields of a `pool-started` event. `why` and `seen_at` describe the predecessor."""
    last = history.pool
    names = ("pool", "address", "host", "pid", "campaign")
    start = {name: getattr(contact, name) for name in names}
    if not last.pool:
        return start
    seen_at = max(seen_at, last.updated_at)
    billed = msgspec.to_builtins(campaign_bill(history, last.ended_at or seen_at))
    return {**start, "seen_at": seen_at, "why": why, "billed": billed}


def why_it_ended(history: History, presumed: str | None = None) -> str:
    return history.pool.reason or presumed or "it was killed or cut off"


def with_predecessor(last: Contact | None, history: History | None) -> History | None:
    """Add the start of the last coordinator to the history, if that lacks it.

    A coordinator serves before its journal is written, and may have been killed in between.
    """
    if last is not None and not (history and history.pool.pool == last.pool):
        history = history or History()
        start = start_fields(last, history, why_it_ended(history))
        history.apply({"t": round(last.started, 3), "kind": "pool-started", **start})
    return history


def own_allocation(now: float) -> dict[str, Any]:
    """Describe this process's batch job, for a `pool-started` event at the time `now`."""
    job = batch.current_job()
    own = batch.current_allocation()
    if job is None or own is None or not own.cores:
        return {"job": job and job.id}
    began_at = now - (time.time() - own.began_at if own.began_at else linux.process_age())
    return {"job": job.id, "allocation": own.id, "cores": own.cores, "allocated_at": began_at}


def _history_of(folder: StateFolder, campaign: str, retries: Retries) -> History | None:
    """Read the campaign's newest journal. The last coordinator may have ended without one."""
    for run in reversed(retries.call(folder.runs, folder.path)):
        if run / FILE_NAME not in retries.call(files_in, run, FILE_NAME):
            continue
        try:
            history = retries.call(read_journal, run / FILE_NAME)
        except ElasticMPIError as error:
            logger.warning("The pool's history starts afresh. %s", error)
            return None
        if history.pool.pool:
            return history if history.pool.campaign == campaign else None
    return None

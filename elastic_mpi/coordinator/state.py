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
from elastic_mpi.site.jobs import batch
from elastic_mpi.site.processes import linux
from elastic_mpi.store.folder import StateFolder
from elastic_mpi.store.journal.events import FILE_NAME, read_journal
from elastic_mpi.store.results.kept import KeptStore
from elastic_mpi.transport.scheduler_file import Contact

logger = logging.getLogger(__name__)


class OpenState(NamedTuple):
    run: Path | None = None
    kept: KeptStore | None = None
    history: History | None = None  # of the campaign so far
    error: OSError | None = None


def open_state(settings: Settings, pool: str, campaign: str | None) -> OpenState:
    """It blocks. `campaign` is the one to go on with, if any."""
    if settings.state_folder is None:
        return OpenState()
    try:
        folder = StateFolder.open(settings.state_folder)
        history = _history_of(folder, campaign) if campaign else None
        run = folder.new_run(pool)
        return OpenState(run, KeptStore(folder, run) if settings.keep else None, history)
    except OSError as error:
        return OpenState(error=error)


def start_of(contact: Contact, history: History, why: str, seen_at: float = 0.0) -> dict[str, Any]:
    """The fields of a `pool-started` event. `why` and `seen_at` are about the one before."""
    names, last = ("pool", "address", "host", "pid", "campaign"), history.pool
    start = {name: getattr(contact, name) for name in names}
    if not last.pool:
        return start
    seen_at = max(seen_at, last.updated_at)
    billed = msgspec.to_builtins(campaign_bill(history, last.ended_at or seen_at))
    return {**start, "seen_at": seen_at, "why": why, "billed": billed}


def why_it_ended(history: History, presumed: str | None = None) -> str:
    return history.pool.reason or presumed or "it was killed or cut off"


def including(last: Contact | None, history: History | None) -> History | None:
    """A coordinator serves before its journal is written, and may have been killed in between."""
    if last is not None and not (history and history.pool.pool == last.pool):
        history = history or History()
        start = start_of(last, history, why_it_ended(history))
        history.apply({"t": round(last.started, 3), "kind": "pool-started", **start})
    return history


def own_allocation() -> dict[str, Any]:
    job, own = batch.current_job(), batch.current_allocation()
    if job is None or own is None or not own.cores:
        return {"job": job and job.id}
    began_at = own.began_at or time.time() - linux.process_age()
    return {"job": job.id, "allocation": own.id, "cores": own.cores, "allocated_at": began_at}


def _history_of(folder: StateFolder, campaign: str) -> History | None:
    """The last coordinator may have ended before it had a journal."""
    journals = (run / FILE_NAME for run in reversed(folder.runs(folder.path)))
    for journal in filter(Path.exists, journals):
        try:
            history = read_journal(journal)
        except ElasticMPIError as error:
            logger.warning("The pool's history starts afresh. %s", error)
            return None
        if history.pool.pool:
            return history if history.pool.campaign == campaign else None
    return None

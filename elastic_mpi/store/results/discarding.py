"""Deletes kept results while no coordinator is running, and says how much they were."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from elastic_mpi.config.units import format_size
from elastic_mpi.core.resume.retention import SCRIPT
from elastic_mpi.core.text import counted
from elastic_mpi.store.folder import StateFolder
from elastic_mpi.store.results.copies import Copy
from elastic_mpi.store.results.kept import Entry, KeptStore

VALUES = ("result", "checkpoint")  # The other kinds of record only describe these.


def tally(kept: Iterable[Copy | Entry]) -> dict[str, int]:
    counts = {"results": 0, "checkpoints": 0, "bytes": 0}
    for one in kept:
        if one.label.kind in VALUES:
            counts[f"{one.label.kind}s"] += 1
            counts["bytes"] += one.size + one.label.meta.get("size", 0)
    return counts


def in_words(counts: Mapping[str, int], of_what: str = "") -> str:
    more = f" and {counted(counts['checkpoints'], 'checkpoint')}" if counts["checkpoints"] else ""
    return f"{counted(counts['results'], 'result')}{more}{of_what} ({format_size(counts['bytes'])})"


def left_behind(counts: Mapping[str, int], flag: str) -> str:
    return (
        f"Left {in_words(counts)} for the next run with {flag}. 'elastic-mpi discard' deletes them."
    )


def left_to_load(counts: Mapping[str, int]) -> str:
    return (
        f"The state folder has {in_words(counts)}. 'elastic-mpi results' lists them, and "
        "'elastic-mpi discard' deletes them."
    )


def discard_all(state: Path) -> dict[str, int]:
    """Delete all results and checkpoints, but no journal. The caller holds the pool's lock."""
    with _opened(state) as store:
        return _delete(store, store.earlier) if store else tally(())


def tally_of_script(state: Path, script: str) -> dict[str, int]:
    """Count what a script has left for a later run. The caller holds the pool's lock."""
    with _opened(state) as store:
        entries = store.earlier if store else []
        return tally(entry for entry in entries if entry.label.meta.get(SCRIPT) == script)


@contextlib.contextmanager
def _opened(state: Path) -> Iterator[KeptStore | None]:
    """Open the store with a new run for its tombstones, and remove that run if it stays empty."""
    if not any(any(run.glob("kept/*")) for run in StateFolder.runs(state)):
        yield None
        return
    folder = StateFolder.open(state)
    run = folder.new_run("discard")
    try:
        with contextlib.closing(KeptStore(folder, run)) as store:
            yield store
    finally:
        with contextlib.suppress(OSError):
            run.rmdir()


def _delete(store: KeptStore, entries: list[Entry]) -> dict[str, int]:
    store.delete(entries)
    store.files.remove(entry.label.meta.get("file", "") for entry in entries)
    return tally(entries)

"""Deletes kept results while no coordinator is running, and says how much they were."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path

from elastic_mpi.config.units import format_size
from elastic_mpi.core.text import counted
from elastic_mpi.store.folder import StateFolder
from elastic_mpi.store.results.copies import Copy, CopyStore
from elastic_mpi.store.results.kept import Entry, KeptStore, Label

VALUES = ("result", "checkpoint")  # The other kinds of record only describe these.
_CLAIM = "claim"
_CLAIMED_CHARACTERS = 16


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


def left_behind(counts: Mapping[str, int]) -> str:
    return (
        f"Left {in_words(counts)} for the next run with --resume. "
        "'elastic-mpi discard' deletes them."
    )


def discard_all(state: Path) -> dict[str, int]:
    """Delete all results and checkpoints, but no journal. The caller holds the pool's lock."""
    with _opened(state) as store:
        return _delete(store, store.earlier) if store else tally(())


def claim(store: CopyStore, process: str, copies: Collection[Copy]) -> None:
    """Note what a script that outlives its coordinator is to delete, if it succeeds."""
    if copies:
        claimed = [_short(copy.label) for copy in copies]
        label = Label(_CLAIM, process, None, {"claimed": claimed})
        store.add(label, (), 0, pinned=True)


def settle_claims(state: Path, process: str, *, succeeded: bool) -> dict[str, int]:
    """Count what a script has claimed, and delete it if the script has succeeded.

    The caller holds the pool's lock.
    """
    with _opened(state) as store:
        entries = store.earlier if store else []
        claims = [e for e in entries if (e.label.kind, e.label.key) == (_CLAIM, process)]
        claimed = {short for entry in claims for short in entry.label.meta["claimed"]}
        values = [entry for entry in entries if entry.label.kind in VALUES]
        spent = [entry for entry in values if _short(entry.label) in claimed]
        if store and succeeded and spent:
            _delete(store, entries if len(spent) == len(values) else spent + claims)
        return tally(spent)


def _short(label: Label) -> str:
    return (label.fingerprint or "")[-_CLAIMED_CHARACTERS:]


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

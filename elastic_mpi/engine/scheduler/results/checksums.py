"""What shows whether a result that is computed again has the value that its users have had."""

from __future__ import annotations

from collections.abc import Iterable

from distributed.scheduler import TaskState

from elastic_mpi.core.results.ledger import Ledger
from elastic_mpi.engine.scheduler.results.keeper import Keeper
from elastic_mpi.engine.scheduler.resume.origins import CHECKSUM
from elastic_mpi.engine.scheduler.resume.retention import Retention
from elastic_mpi.store.results.copies import Copy, CopyStore


class Checksums:
    """A checksum is in the label of its result's copy, or in a record of its own."""

    def __init__(
        self, ledger: Ledger[TaskState], store: CopyStore, resume: Retention, keeper: Keeper
    ) -> None:
        self._ledger, self._store, self._resume, self._keeper = ledger, store, resume, keeper
        self._known = resume.origins.checksums
        self._records: dict[TaskState, Copy] = {}
        self._fetched: set[TaskState] = set()  # by a client, or one of their descendants is
        self._has_varied: set[TaskState] = set()
        self._varying: set[str] = set()  # the kinds of task that have been seen to differ

    def __contains__(self, ts: TaskState) -> bool:
        return ts in self._known

    def varies(self, ts: TaskState) -> bool:
        return bool(self._varying) and _kind_of(ts) in self._varying

    def has_varied(self, ts: TaskState) -> bool:
        return ts in self._has_varied

    def differs(self, ts: TaskState, checksum: int | None) -> bool:
        """Compare a new value with the one that was lost while it was in use, if there is one."""
        is_same_use = self._ledger.is_repeat(ts) or ts in self._records
        if not is_same_use:
            self._fetched.discard(ts)
        elif checksum is not None and checksum != self._known.get(ts, checksum):
            self._has_varied.add(ts)
            self._varying.add(_kind_of(ts))
            return True
        return False

    def note(self, ts: TaskState, checksum: int | None) -> None:
        if ts in self._records:
            self._store.drop(self._records.pop(ts))
        if checksum is None:
            self._known.pop(ts, None)
        else:
            self._known[ts] = checksum

    def store(self, ts: TaskState) -> None:
        """Write it for a successor, before anything that is computed from the result."""
        if ts in self._known and ts not in self._records and self._needs_a_record(ts):
            label = self._resume.origins.label(CHECKSUM, ts, self._resume.origins.of(ts))
            self._records[ts] = self._store.add(label, (), 0, pinned=True)
            self._store.write_soon()

    def _needs_a_record(self, ts: TaskState) -> bool:
        """Under --resume, the copies of a result's users may outlast its own."""
        return ts not in self._keeper.copies or (self._resume.enabled and len(ts.dependents) > 1)

    def inherit(self, ts: TaskState, record: Copy) -> None:
        self.note(ts, None)
        self._resume.take(record, ts)
        self._records[ts], self._known[ts] = record, record.label.meta[CHECKSUM]

    def were_fetched(self, results: Iterable[TaskState]) -> None:
        stack = [ts for ts in results if ts not in self._fetched]
        self._fetched.update(stack)
        while stack:
            if inputs := stack.pop().dependencies - self._fetched:
                self._fetched |= inputs
                stack += inputs

    def was_fetched(self, ts: TaskState) -> bool:
        """Whether a client has had its value, or one that was computed from it."""
        return ts in self._fetched

    def forget(self, ts: TaskState, *, client_died: bool) -> None:
        if record := self._records.pop(ts, None):
            self._resume.release(ts, record, client_died=client_died)
        self._known.pop(ts, None)
        self._fetched.discard(ts)
        self._has_varied.discard(ts)

    def tick(self) -> None:
        for ts in list(self._records):
            if ts.state in ("released", "erred") and not self._ledger.is_needed(ts):
                self._resume.release(ts, self._records.pop(ts), client_died=False)
            elif not self._needs_a_record(ts):
                self._store.drop(self._records.pop(ts))


def _kind_of(ts: TaskState) -> str:
    return ts.prefix.name

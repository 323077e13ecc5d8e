"""Has the copies of results, as opaque bytes or files, and stands in for a lost worker.

The keeper is not among the scheduler's workers, so users and shuffles never see it. It appears
as a result's holder only while no worker holds that result, under the scheduler's own address.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence

from distributed import Scheduler
from distributed.core import Status
from distributed.scheduler import SchedulerState, TaskState, WorkerState

from elastic_mpi.core.results.ledger import Ledger
from elastic_mpi.engine.carried import Carried
from elastic_mpi.engine.packing import size_of
from elastic_mpi.engine.scheduler.resume.retention import Retention
from elastic_mpi.store.results.copies import Copy, CopyStore, Space
from elastic_mpi.store.results.records import Frame


class Keeper:
    def __init__(
        self,
        scheduler: Scheduler,
        ledger: Ledger[TaskState],
        store: CopyStore,
        resume: Retention,
        client_died: Carried[bool],
        *,
        enabled: bool,
    ) -> None:
        self._scheduler, self._ledger, self._store = scheduler, ledger, store
        self._resume, self._client_died = resume, client_died
        self.enabled = enabled
        self.headroom = 0  # bytes that results leave free, so that a checkpoint can be replaced
        self.copies: dict[TaskState, Copy] = {}
        self._owners: dict[Copy, TaskState] = {}

    @functools.cached_property
    def stand_in(self) -> WorkerState:
        stand_in = WorkerState(
            address=self._scheduler.address,
            status=Status.paused,
            pid=0,
            name="keeper",
            nthreads=1,
            memory_limit=0,
            local_directory="",
            nanny=None,
            server_id="keeper",
            scheduler=self._scheduler,
        )
        stand_in.metrics["memory"] = 0  # the dashboard shows it for each holder of a task
        return stand_in

    @property
    def room(self) -> int:
        """How large a result the disk would take now."""
        return self._store.room - self.headroom

    def takes(self, frames: Sequence[Frame]) -> bool:
        return size_of(frames) <= self.room and not self._store.is_behind

    def keep(self, ts: TaskState, frames: Sequence[Frame]) -> None:
        label = self._resume.origins.label_result(ts)
        self.adopt(ts, self._store.add(label, frames, size_of(frames), pinned=not ts.run_spec))

    def keep_file(self, ts: TaskState, space: Space) -> None:
        self.adopt(ts, self._store.add_file(self._resume.origins.label_result(ts), space))

    def adopt(self, ts: TaskState, copy: Copy) -> None:
        self.copies[ts], self._owners[copy] = copy, ts
        self.drop(self._ledger.copied(ts))

    def drop(self, results: Iterable[TaskState]) -> None:
        """Their copies are not needed any more, but may be of use to a later run."""
        for ts in results:
            self._resume.release(ts, self._give_up(ts), client_died=self._client_died.value)

    def delete(self, results: Iterable[TaskState]) -> None:
        """Their copies are not to be trusted."""
        for ts in results:
            self._store.drop(self._give_up(ts))

    def _give_up(self, ts: TaskState) -> Copy:
        del self._owners[copy := self.copies.pop(ts)]
        return copy

    def disown(self, copy: Copy) -> TaskState | None:
        """The copy is lost. Returns whose it was, if it was in use."""
        if ts := self._owners.pop(copy, None):
            del self.copies[ts]
            self._ledger.copy_lost(ts)
        return ts

    def make_room(self, nbytes: int) -> None:
        """Give up copies of results for a checkpoint, if that makes it fit."""
        short, chosen = nbytes - self._store.free, []
        for ts in self._ledger.expendable() if short > 0 else ():
            chosen.append(self.copies[ts])
            if (short := short - chosen[-1].whole_size) <= 0:
                for copy in chosen:
                    self._store.lose(copy)
                return

    def take_over(self, ts: TaskState) -> None:
        """Become a holder of a result that is kept."""
        self._ledger.restored(ts)
        SchedulerState.add_replica(self._scheduler, ts, self.stand_in)

    def hand_over(self, ts: TaskState) -> None:
        """A worker holds the result again."""
        if ts in self.stand_in.has_what:
            SchedulerState.remove_replica(self._scheduler, ts, self.stand_in)

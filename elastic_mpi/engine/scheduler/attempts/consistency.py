"""Sees that all users of a result have the same value, and one that is still of use.

Two things can break that. A result that is computed again may come out otherwise, and a result may
name files that have gone with their job.
"""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable, Collection, Mapping
from graphlib import TopologicalSorter
from typing import Any

from dask.typing import Key

from elastic_mpi.engine.scheduler.attempts.killer import AttemptKiller
from elastic_mpi.engine.scheduler.results import Results
from elastic_mpi.engine.scheduler.shuffle.p2p import PoolShuffles
from elastic_mpi.engine.scheduler.state.barriers import barrier_behind
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.records import Stage, TaskRecord, WorkerRecord
from elastic_mpi.errors import ElasticMPIError

Reply = dict[Any, Any]


class Consistency:
    def __init__(
        self, state: PoolState, results: Results, p2p: PoolShuffles, killer: AttemptKiller
    ) -> None:
        self._state = state
        self._results = results
        self._checksums = results.checksums
        self._p2p = p2p
        self._killer = killer
        self._undo_count = 0
        state.events.worker_left.subscribe(self._recompute_tied)

    # A result comes out otherwise

    def check(self, task: TaskRecord, checksum: int | None) -> ElasticMPIError | None:
        """Undo what was computed from another value. Return an error if it is too late for that."""
        if not self._checksums.differs(task, checksum):
            return None
        stale = self._computed_from(task)
        if task.was_fetched or any(each.ts.has_lost_dependencies for each in stale):
            return ElasticMPIError(
                f"The result of {task.key!r} was lost, and has another value now that it has been "
                "computed again. The first value has already gone into results that cannot be "
                "taken back. Give the task a seed, or hold a future of it and see that "
                "--keep-limit has room for its result. Under --resume, first run 'elastic-mpi "
                "discard'."
            )
        if finished := sum(each.stage is Stage.FINISHED for each in stale):
            self._state.log.warn(
                f"varies {task.ts.prefix.name}",
                f"The result of {task.key!r} was lost, and has another value now that it has been "
                f"computed again. So are {finished:,} that were computed from it. Results like it "
                "are kept from now on.",
            )
        for each in stale:
            self._results.checkpoints.delete(each)
            self._checksums.set(each, None)
        self._undo_count += 1
        # Dask's P2P would keep the old rows of a transfer that runs again.
        begun = [each.ts for each in stale if each.ts.state in ("processing", "memory")]
        for barrier in set(map(barrier_behind, begun)) - {barrier_behind(task.ts)}:
            if barrier and self._p2p.is_active(barrier):
                self._p2p.start_again(barrier, f"varies-{time.time()}")
        self.compute_again(stale)
        return None

    def note_checkpoint_inputs(self, task: TaskRecord, checksums: Mapping[Key, int]) -> None:
        """Count a checkpoint as one more user of its task's inputs, which have these checksums."""
        for each in self._state.tasks.of(task.ts.dependencies):
            if each.ts.run_spec and each.key in checksums and each.checksum is None:
                self._checksums.set(each, checksums[each.key])
            self._checksums.store(each)

    def mark_irreversible(self, task: TaskRecord) -> None:
        """Treat a task that is about to add to a file or a table as one whose result is out."""
        self._checksums.mark_fetched([task])

    async def fetch(self, keys: Collection[Key], read: Callable[[], Awaitable[Reply]]) -> Reply:
        """Hand results to a client, after which they cannot be undone."""
        while True:
            undo_count = self._undo_count
            results = [task for task in self._state.tasks.find(keys) if task.ts.state == "memory"]
            await self._results.tracker.wait_for_copies(results)
            reply = await read()
            if undo_count == self._undo_count:
                if reply.get("status") != "error":
                    self._checksums.mark_fetched(results)
                return reply

    def _computed_from(self, source: TaskRecord) -> list[TaskRecord]:
        """Return a task's descendants, less those that a client has had from an earlier use."""
        found = [source]
        seen = {source.ts}
        for task in found:
            unseen = self._state.tasks.of(task.ts.dependents - seen)
            found += [each for each in unseen if not each.was_fetched]
            seen |= task.ts.dependents
        return found[1:]

    # A result goes with its worker

    def _recompute_tied(self, worker: WorkerRecord) -> None:
        # Other workers may have replicas of the paths that this one has returned.
        self.compute_again(self._results.receiver.tied_to(worker))

    def compute_again(self, results: Collection[TaskRecord]) -> None:
        """Drop these results with their copies, and end the attempts that use them."""
        if not results:
            return
        for task in results:
            self._results.tracker.discard_copy(task)
            for user in self._state.tasks.of(task.ts.dependents):
                if user.assignment and user.stage is not Stage.RETURNED:
                    self._killer.give_up(user.assignment)
        # Dask begins with the last, and must not send a task off with an input that is yet to go.
        order = TopologicalSorter({task.ts: task.ts.dependencies for task in results})
        chosen = {task.ts: task for task in results if task.ts.state == "memory"}
        inputs_first = [chosen[ts] for ts in order.static_order() if ts in chosen]
        self._results.losses.recompute(inputs_first[::-1])

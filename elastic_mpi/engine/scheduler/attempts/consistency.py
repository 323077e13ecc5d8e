"""Sees that all users of a result have the same value, and one that is still of use.

Three things can break that. A result that is computed again may come out otherwise. A result may
name files that have gone with their job. And a task that runs again may find an input that its
last attempt has changed in place.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection, Mapping
from graphlib import TopologicalSorter
from typing import Any

from dask.typing import Key
from distributed import Scheduler
from distributed.scheduler import TaskState, WorkerState

from elastic_mpi.core.results.cost import timeout_for
from elastic_mpi.engine.scheduler.attempts.killer import AttemptKiller
from elastic_mpi.engine.scheduler.results.checkpoints import Checkpoints
from elastic_mpi.engine.scheduler.results.checksums import Checksums
from elastic_mpi.engine.scheduler.results.receiver import CopyReceiver
from elastic_mpi.engine.scheduler.results.tracker import ResultTracker
from elastic_mpi.engine.scheduler.shuffle.p2p import PoolShuffles, barrier_behind
from elastic_mpi.engine.scheduler.state.assignments import Assignment, Assignments
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.store.journal.pool_log import PoolLog

POLL_INTERVAL = 0.01

Reply = dict[Any, Any]


class Consistency:
    def __init__(
        self,
        scheduler: Scheduler,
        results: ResultTracker,
        intake: CopyReceiver,
        checksums: Checksums,
        checkpoints: Checkpoints,
        assignments: Assignments,
        endings: AttemptKiller,
        shuffles: PoolShuffles,
        log: PoolLog,
    ) -> None:
        self._scheduler, self._results, self._intake = scheduler, results, intake
        self._checksums, self._checkpoints, self._log = checksums, checkpoints, log
        self._assignments, self._endings, self._shuffles = assignments, endings, shuffles
        self._undone = 0  # how often results were taken back

    # A result comes out otherwise

    def check(self, ts: TaskState, checksum: int | None) -> ElasticMPIError | None:
        """Undo what was computed from another value. Return an error if it is too late for that."""
        if not self._checksums.differs(ts, checksum):
            return None
        stale = self._computed_from(ts)
        if self._checksums.was_fetched(ts) or any(each.has_lost_dependencies for each in stale):
            return ElasticMPIError(
                f"The result of {ts.key!r} was lost, and has another value now that it has been "
                "computed again. The first value has already gone into results that cannot be "
                "taken back. Give the task a seed, or hold a future of it and see that "
                "--keep-limit has room for its result. Under --resume, first run 'elastic-mpi "
                "discard'."
            )
        if used := [each for each in stale if each.state == "memory"]:
            self._log.warn(
                f"varies {ts.prefix.name}",
                f"The result of {ts.key!r} was lost, and has another value now that it has been "
                f"computed again. So are {len(used):,} that were computed from it. Results like it "
                "are kept from now on.",
            )
        for each in stale:
            self._checkpoints.delete(each)
            self._checksums.note(each, None)
        self._undone += 1
        # Dask's P2P would keep the old rows of a transfer that runs again.
        begun = [each for each in stale if each.state in ("processing", "memory")]
        for barrier in set(map(barrier_behind, begun)) - {barrier_behind(ts)}:
            if barrier and self._shuffles.is_active(barrier):
                self._shuffles.start_again(barrier, f"varies-{time.time()}")
        self._compute_again(stale)
        return None

    def checkpoint_is_from(self, ts: TaskState, inputs: Mapping[Key, int]) -> None:
        """A checkpoint is one more user of its task's inputs, whose checksums these are."""
        for dts in ts.dependencies:
            if dts.run_spec and dts.key in inputs and dts not in self._checksums:
                self._checksums.note(dts, inputs[dts.key])
                self._checksums.store(dts)

    def cannot_be_undone(self, ts: TaskState) -> None:
        """Treat a task that is about to add to a file or a table as one whose result is out."""
        self._checksums.were_fetched([ts])

    async def fetch(self, keys: Collection[Key], read: Callable[[], Awaitable[Reply]]) -> Reply:
        """Hand results to a client, after which they cannot be undone."""
        while True:
            undone = self._undone
            found = map(self._scheduler.tasks.get, keys)
            await self._await_copies(results := [ts for ts in found if ts and ts.state == "memory"])
            reply = await read()
            if undone == self._undone:
                if reply.get("status") != "error":
                    self._checksums.were_fetched(ts for ts in results if ts.state != "forgotten")
                return reply

    async def _await_copies(self, results: list[TaskState]) -> None:
        deadline = time.monotonic() + timeout_for(sum(ts.get_nbytes() for ts in results))
        for ts in results:
            while self._results.is_being_saved(ts) and time.monotonic() < deadline:
                await asyncio.sleep(POLL_INTERVAL)
        await self._results.flush(results)

    def _computed_from(self, source: TaskState) -> list[TaskState]:
        """What a client has fetched is left out, as it is of an earlier use of the source."""
        found, seen = [source], {source}
        for ts in found:
            found += [dts for dts in ts.dependents - seen if not self._checksums.was_fetched(dts)]
            seen |= ts.dependents
        return found[1:]

    # A result goes with its worker

    def worker_left(self, ws: WorkerState) -> None:
        """Other workers may have copies of the paths that it has returned."""
        if dangling := self._intake.tied_to(ws):
            self._compute_again(dangling)

    def _compute_again(self, results: Collection[TaskState]) -> None:
        for ts in results:
            self._results.discard_copy(ts)
            for user in ts.dependents:
                if assignment := self._assignments.by_key.get(user.key):
                    self._take_back(ts, assignment)
        # Dask begins with the last, and must not send a task off with an input that is yet to go.
        inputs_first = TopologicalSorter({ts: ts.dependencies for ts in results}).static_order()
        chosen = {ts for ts in results if ts.state == "memory"}
        self._results.recompute([ts for ts in inputs_first if ts in chosen][::-1])

    def _take_back(self, ts: TaskState, use: Assignment) -> None:
        if not use.has_returned:
            self._endings.give_up(use)
        if ts.state == "memory":  # That worker may have a replica that it is yet to report.
            order = {"op": "free-keys", "keys": [use.ts.key, ts.key], "stimulus_id": "stale"}
            self._scheduler.worker_send(use.ws.address, order)

    # A task runs again

    def run_again(self, ts: TaskState, stimulus_id: str) -> None:
        """Take an attempt off a worker that stays, and has the inputs as the attempt left them."""
        changed = self._results.discard_used_inputs(ts)
        self._shuffles.requeue(ts, stimulus_id)
        self._compute_again([dts for dts in changed if dts.run_spec])

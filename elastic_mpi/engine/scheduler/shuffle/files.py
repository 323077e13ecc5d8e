"""Manages shuffles whose shards are in the state folder, so that no loss starts them again.

`engine/worker/shuffling.py` does the work. Here each is given room, has its lost shards made again,
or is handed to Dask's own P2P.
"""

from __future__ import annotations

import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from dask.typing import Key
from distributed.protocol.serialize import ToPickle
from distributed.shuffle._core import ShuffleId, barrier_key

from elastic_mpi.engine.scheduler.results import Results
from elastic_mpi.engine.scheduler.results.adoption import FindCopy
from elastic_mpi.engine.scheduler.shuffle.p2p import PoolShuffles
from elastic_mpi.engine.scheduler.state.barriers import transfers_of, with_aliases
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.records import Assignment, TaskRecord
from elastic_mpi.store.results.copies import Copy
from elastic_mpi.store.results.kept import Label

RESTARTS = 2  # A shuffle starts again so often for lost shards, before P2P takes over.
_OVER = frozenset({"released", "erred"})


@dataclass(eq=False)
class _Start:
    """One start of a shuffle through files."""

    token: int  # This tells it from an earlier start.
    files: dict[str, Copy] = field(default_factory=dict)  # There is one for each worker.
    was_inherited: bool = False
    has_overflowed: bool = False
    size: int = 0  # This includes the blocks that have stayed with their workers.


@dataclass(eq=False)
class _FileShuffle:
    start: _Start | None = None
    restarts: int = 0
    is_left_to_p2p: bool = False
    input_holder: str | None = None  # This client in name only wants its irreplaceable inputs.


class FileShuffles:
    def __init__(self, state: PoolState, results: Results, p2p: PoolShuffles) -> None:
        self._state = state
        self._scheduler = state.scheduler
        self._store = state.store
        self._results = results
        self._p2p = p2p
        self._by_barrier: dict[TaskRecord, _FileShuffle] = {}
        state.events.task_forgotten.subscribe(self._end)

    # Workers call these

    def open(self, shuffle_id: ShuffleId) -> dict[str, Any] | None:
        """Return the token and the spec of a shuffle, or None if it is for P2P."""
        barrier = self._barrier_of(shuffle_id)
        if barrier is None or self._shuffle_of(barrier).is_left_to_p2p:
            return None
        shuffle = self._shuffle_of(barrier)
        spec = self._p2p._retrieve_spec(shuffle_id)
        if shuffle.start is None:
            is_wanted = self._state.settings.shuffle == "files" and spec.disk
            if not is_wanted or not self._store.has_disk or self._p2p.is_active(barrier.ts):
                shuffle.is_left_to_p2p = True
                return None
            shuffle.start = _Start(secrets.randbits(60))
            self.hold_inputs(barrier)
        return {"token": shuffle.start.token, "spec": ToPickle(spec)}

    def reserve(
        self, shuffle_id: ShuffleId, token: int, worker: str, size: int
    ) -> tuple[str, int] | tuple[()] | None:
        """Return the file and offset for an input's shards, or None if that start is over.

        The answer is empty if there is no room, and the shards then stay with their worker.
        """
        barrier = self._barrier_of(shuffle_id)
        start = self._start_of(barrier)
        if barrier is None or start is None or start.token != token:
            return None
        start.size += size
        file = start.files.get(worker)
        fits = self._results.keeper.room.make(size)
        space = self._store.reserve(size, file.space if file else None) if fits else None
        if space is None:
            if not start.files:  # A successor needs a record, if only for the token.
                start.files[""] = self._store.add(_label_of(barrier, start), (), 0, pinned=True)
            if not (start.has_overflowed or self._store.broken):  # A broken store warns itself.
                start.has_overflowed = True
                self._warn_of_room(self._results.keeper.room.in_words(), "Raise --keep-limit")
            return ()
        if file:
            self._store.relabel(file, size=space.size)
        else:
            start.files[worker] = self._store.add_file(_label_of(barrier, start), space)
        return str(self._store.path_of(space)), space.size - size

    def on_full_disk(self, shuffle_id: ShuffleId, why: str) -> None:
        """Hear that a worker's write has met a full disk or quota, and that it keeps the block."""
        self._store.met_full_disk()
        # The limit falls now, and advice to raise it would be wrong.
        if start := self._start_of(self._barrier_of(shuffle_id)):
            start.has_overflowed = True
        self._warn_of_room(f"the state folder ({why})", "Free some space")

    def on_blocks_lost(
        self, shuffle_id: ShuffleId, token: int, reader: Key, worker: str, makers: Sequence[Key]
    ) -> None:
        """Run the transfers again whose blocks have gone with their workers, and the barrier."""
        barrier = self._barrier_of(shuffle_id)
        start = self._start_of(barrier)
        output = self._state.tasks.get(reader)
        if barrier is None or start is None or start.token != token or output is None:
            return
        # Many outputs report the same loss. The first report takes them all off their workers.
        if output.assignment is None or output.assignment.worker.address != worker:
            return
        transfers = with_aliases(task.ts for task in self._state.tasks.find(makers))
        stale = [*self._state.tasks.of(transfers), barrier]
        for task in stale:
            self._results.tracker.discard_copy(task)
        self._results.losses.recompute([task for task in stale[::-1] if task.ts.state == "memory"])

    def ended(self, tokens: Sequence[int]) -> list[int]:
        """Return those of these starts whose shards a worker may delete."""
        going_on = {each.start.token for each in self._by_barrier.values() if each.start}
        return [token for token in tokens if token not in going_on]

    def on_trouble(self, shuffle_id: ShuffleId, token: int, why: str, lost: bool) -> None:
        """Hear that shards are `lost` or damaged, or that a worker cannot use the folder at all."""
        barrier = self._barrier_of(shuffle_id)
        if barrier is None or barrier.ts.state in _OVER:
            return
        shuffle = self._shuffle_of(barrier)
        if shuffle.start and shuffle.start.token != token and token >= 0:
            return
        shuffle.restarts += 1
        if shuffle.start and (not lost or shuffle.restarts > RESTARTS):
            self._fall_back(barrier, why, "Give --state-dir a folder that all hosts share")
        elif shuffle.start or token < 0:
            self._state.log.warn("shards", f"A shuffle starts again, because {why}.")
            self._restart(barrier)

    def get_or_create_p2p(self, shuffle_id: ShuffleId, *args: Any, **kwargs: Any) -> Any:
        """Serve Dask's `shuffle_get_or_create`, which a stock worker calls in any case."""
        if barrier := self._barrier_of(shuffle_id):
            self._leave_to_stock_worker(barrier)
        return self._p2p.get_or_create(shuffle_id, *args, **kwargs)

    # Other subjects call these

    def on_task_raised(self, assignment: Assignment) -> None:
        if self._by_barrier and not assignment.worker.supervisor:
            ts = assignment.task.ts
            for barrier in self._state.tasks.of([ts, *ts.dependencies]):
                self._leave_to_stock_worker(barrier)

    def inherit(self, barrier: TaskRecord, files: list[Copy]) -> None:
        """Go on with the newest start of a shuffle that the last coordinator had begun."""
        if not files:
            return
        meta = files[0].label.meta
        start = _Start(meta["token"], was_inherited=True)
        self._shuffle_of(barrier).start = start
        self._state.tasks.set_graph_id([barrier], meta["mark"])
        for number, file in enumerate(files):
            self._store.unmark_spare(file)
            if file.label.meta["token"] == start.token:
                start.files[str(number)] = file
                start.size += file.whole_size
            else:
                self._store.drop(file)

    @property
    def has_any(self) -> bool:
        return bool(self._by_barrier)

    def size_of(self, barrier: TaskRecord) -> int:
        """Return the bytes of a shuffle's shards, or zero for a task that has none."""
        start = self._start_of(barrier)
        return start.size if start else 0

    def was_inherited(self, barrier: TaskRecord) -> bool:
        start = self._start_of(barrier)
        return start is not None and start.was_inherited

    def is_under_way(self, barrier: TaskRecord) -> bool:
        return self._start_of(barrier) is not None and barrier.ts.state not in _OVER

    def hold_inputs(self, barrier: TaskRecord, find_copy: FindCopy | None = None) -> None:
        """Hold a shuffle's scattered inputs, since it may have to start again as P2P."""
        if keys := self._results.irreplaceable.restore_inputs_of(barrier, find_copy):
            holder = f"inputs-of-{barrier.key}"
            self._shuffle_of(barrier).input_holder = holder
            self._scheduler.client_desires_keys(keys, holder)

    def tick(self) -> None:
        for barrier, shuffle in list(self._by_barrier.items()):
            if barrier.ts.state in _OVER and not self._may_be_read_again(barrier):
                self._end(barrier)
            if shuffle.input_holder and not self.is_under_way(barrier):
                self._release_inputs(shuffle.input_holder)
                shuffle.input_holder = None
            if barrier.ts.state == "forgotten":
                del self._by_barrier[barrier]

    def _may_be_read_again(self, barrier: TaskRecord) -> bool:
        """Return whether an output that has no copy would be made again from the shards."""
        is_relied_on = self._results.keeper.ledger.is_needed(barrier)
        return bool(barrier.copy) or (is_relied_on and barrier.ts.state == "released")

    def _warn_of_room(self, where: str, fix: str) -> None:
        self._state.log.warn(
            f"shuffle: {fix}",
            f"Part of a shuffle does not fit in {where}. It stays in the workers' scratch folders, "
            "and its inputs are computed again if one of those workers leaves. "
            f"{fix}, or put --state-dir on a larger disk.",
        )

    def _release_inputs(self, holder: str) -> None:
        # A later shuffle with the same key has the same holder.
        is_shared = sum(each.input_holder == holder for each in self._by_barrier.values()) > 1
        client = self._scheduler.clients.get(holder)
        if client and not is_shared:
            self._scheduler.client_releases_keys([ts.key for ts in client.wants_what], holder)
            del self._scheduler.clients[holder]

    def _barrier_of(self, shuffle_id: ShuffleId) -> TaskRecord | None:
        return self._state.tasks.get(barrier_key(shuffle_id))

    def _shuffle_of(self, barrier: TaskRecord) -> _FileShuffle:
        return self._by_barrier.setdefault(barrier, _FileShuffle())

    def _start_of(self, barrier: TaskRecord | None) -> _Start | None:
        return self._by_barrier[barrier].start if barrier in self._by_barrier else None

    def _leave_to_stock_worker(self, barrier: TaskRecord) -> None:
        if self._start_of(barrier):
            why = "a stock worker takes part in it"
            self._fall_back(barrier, why, "Start all workers with elastic-mpi")

    def _fall_back(self, barrier: TaskRecord, why: str, fix: str) -> None:
        self._state.log.warn(
            f"shuffle: {fix}",
            f"A shuffle falls back to Dask's P2P, which starts again whenever a section leaves: "
            f"{why}. {fix}, or choose P2P from the start with --shuffle p2p.",
        )
        self._shuffle_of(barrier).is_left_to_p2p = True
        self._restart(barrier)

    def _restart(self, barrier: TaskRecord) -> None:
        self._end(barrier)
        stimulus_id = f"shards-{time.time()}"
        transfers = transfers_of(barrier.ts)
        for task in (barrier, *self._state.tasks.of(transfers)):
            self._results.tracker.discard_copy(task)  # No receipt for old shards may come back.
        begun = [ts for ts in transfers if ts.state in ("processing", "memory")]
        self._scheduler.transitions({ts.key: "released" for ts in begun}, stimulus_id)
        self._p2p.start_again(barrier.ts, stimulus_id)

    def _end(self, barrier: TaskRecord) -> None:
        if start := self._start_of(barrier):
            self._by_barrier[barrier].start = None
            for file in start.files.values():
                self._store.drop(file)


def _label_of(barrier: TaskRecord, start: _Start) -> Label:
    meta = {"token": start.token, "mark": barrier.graph_id}  # A successor finds it by these.
    return Label("shards", repr(barrier.key), None, meta)

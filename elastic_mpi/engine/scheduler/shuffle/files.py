"""Shuffles whose shards are in the state folder, so that no worker's loss starts them again.

`engine/worker/shuffling.py` does the work. Here each is given room, or handed to Dask's own P2P.
"""

from __future__ import annotations

import secrets
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from distributed import Scheduler
from distributed.protocol.serialize import ToPickle
from distributed.scheduler import TaskState
from distributed.shuffle._core import ShuffleId, barrier_key

from elastic_mpi.config.units import format_size
from elastic_mpi.engine.scheduler.results.irreplaceable import Irreplaceable
from elastic_mpi.engine.scheduler.results.keeper import Keeper
from elastic_mpi.engine.scheduler.results.tracker import ResultTracker
from elastic_mpi.engine.scheduler.shuffle.p2p import PoolShuffles, is_barrier, transfers_of
from elastic_mpi.engine.scheduler.state.graph_ids import GraphIds
from elastic_mpi.engine.scheduler.state.holders import Holders
from elastic_mpi.store.journal.pool_log import PoolLog
from elastic_mpi.store.results.copies import Copy, CopyStore
from elastic_mpi.store.results.kept import Label

RESTARTS = 2  # for lost shards, before P2P takes over
FORECAST_FROM = 0.05  # of the inputs
FORECAST_MARGIN = 1.5
_OVER = frozenset({"released", "erred"})


@dataclass(eq=False)
class _ActiveShuffle:
    token: int  # tells it from an earlier start
    files: dict[str, Copy] = field(default_factory=dict)  # one for each worker
    was_inherited: bool = False
    blocks: int = 0
    size: int = 0


class FileShuffles:
    def __init__(
        self,
        scheduler: Scheduler,
        p2p: PoolShuffles,
        holders: Holders,
        store: CopyStore,
        keeper: Keeper,
        results: ResultTracker,
        irreplaceable: Irreplaceable,
        graph_ids: GraphIds,
        log: PoolLog,
        *,
        enabled: bool,
    ) -> None:
        self._scheduler, self._p2p, self._holders, self._log = scheduler, p2p, holders, log
        self._store, self._keeper, self._results = store, keeper, results
        self._irreplaceable, self._enabled = irreplaceable, enabled
        self._active: dict[TaskState, _ActiveShuffle] = {}  # by barrier, as are the next two
        self._left_to_p2p: set[TaskState] = set()
        self._restarts: Counter[TaskState] = Counter()
        self._graph_ids = graph_ids

    def open(self, shuffle_id: ShuffleId) -> dict[str, Any] | None:
        """None if it is for P2P."""
        barrier = self._scheduler.tasks.get(barrier_key(shuffle_id))
        if barrier is None or barrier in self._left_to_p2p:
            return None
        spec = self._p2p._retrieve_spec(shuffle_id)
        if barrier not in self._active:
            possible = self._enabled and spec.disk and not self._store.broken
            if not possible or shuffle_id in self._p2p.active_shuffles:
                self._left_to_p2p.add(barrier)
                return None
            self._active[barrier] = _ActiveShuffle(secrets.randbits(60))
            self._irreplaceable.hold_for(barrier)
        return {"token": self._active[barrier].token, "spec": ToPickle(spec)}

    def reserve(
        self, shuffle_id: ShuffleId, token: int, worker: str, size: int
    ) -> tuple[str, int] | None:
        """The file and offset for an input's shards. None if that start of the shuffle is over."""
        if (barrier := self._current(shuffle_id, token)) is None:
            return None
        shuffle, inputs, room = self._active[barrier], len(barrier.dependencies), self._keeper.room
        shuffle.blocks, shuffle.size = shuffle.blocks + 1, shuffle.size + size
        forecast = shuffle.size * max(inputs, shuffle.blocks) // shuffle.blocks
        # Against the limit, not the room: copies of its inputs go as their shards come.
        too_large = forecast > FORECAST_MARGIN * self._store.limit
        fits = size <= room and not (too_large and shuffle.blocks > 1 + FORECAST_FROM * inputs)
        file = shuffle.files.get(worker)
        if not (fits and (space := self._store.reserve(size, file.space if file else None))):
            self._fall_back(
                barrier,
                f"its shards (about {format_size(forecast)}) do not fit in "
                f"--keep-limit ({format_size(self._store.limit)})",
                "Raise --keep-limit, with --state-dir on a larger disk",
            )
            return None
        if file:
            self._store.relabel(file, size=space.size)
        else:  # so that a successor knows the file
            meta = {"token": token, "mark": self._graph_ids.of(barrier)}
            label = Label("shards", repr(barrier.key), None, meta)
            shuffle.files[worker] = self._store.add_file(label, space)
        return str(self._store.path_of(space)), space.size - size

    def inherit(self, barrier: TaskState, files: list[Copy]) -> None:
        """The last coordinator had begun this shuffle."""
        if files:
            token = files[0].label.meta["token"]
            own = {
                str(n): file for n, file in enumerate(files) if file.label.meta["token"] == token
            }
            self._active[barrier] = _ActiveShuffle(token, own, was_inherited=True)
            self._graph_ids.give([barrier], files[0].label.meta["mark"])
        for file in files:
            self._store.take_back(file)
            if file.label.meta["token"] != token:
                self._store.drop(file)

    def was_inherited(self, barrier: TaskState) -> bool:
        return barrier in self._active and self._active[barrier].was_inherited

    def trouble(self, shuffle_id: ShuffleId, token: int, why: str, lost: bool) -> None:
        """A worker finds shards `lost` or damaged, or cannot use the folder at all."""
        barrier = self._scheduler.tasks.get(barrier_key(shuffle_id))
        if barrier is None or barrier.state in _OVER:
            return
        if barrier in self._active and self._active[barrier].token != token and token >= 0:
            return
        self._restarts[barrier] += 1
        if barrier in self._active and (not lost or self._restarts[barrier] > RESTARTS):
            self._fall_back(barrier, why, "Give --state-dir a folder that all hosts share")
        elif barrier in self._active or token < 0:
            self._log.warn("shards", f"A shuffle starts again, because {why}.")
            self._restart(barrier)

    def p2p_begins(self, shuffle_id: ShuffleId, *args: Any, **kwargs: Any) -> Any:
        """Dask's `shuffle_get_or_create`, which a worker that is not ours calls in any case."""
        if barrier := self._scheduler.tasks.get(barrier_key(shuffle_id)):
            self._leave_to_stock_worker(barrier)
        return self._p2p.get_or_create(shuffle_id, *args, **kwargs)

    def raised(self, ts: TaskState) -> None:
        if self._active and ts.processing_on and not self._holders.has_rank(ts.processing_on):
            for barrier in (ts, *ts.dependencies):
                self._leave_to_stock_worker(barrier)

    def forget(self, ts: TaskState) -> None:
        """At once, as a later task with its key would pass for it."""
        if is_barrier(ts):
            self._end(ts)
            self._left_to_p2p.discard(ts)
            del self._restarts[ts]

    def tick(self) -> None:
        for barrier in list(self._active):
            if barrier.state in _OVER and not self._results.has_copy(barrier):
                self._end(barrier)

    @property
    def unfinished(self) -> set[TaskState]:
        """Their barriers."""
        return {barrier for barrier in self._active if barrier.state not in _OVER}

    def _current(self, shuffle_id: ShuffleId, token: int) -> TaskState | None:
        barrier = self._scheduler.tasks.get(barrier_key(shuffle_id))
        return barrier if barrier in self._active and self._active[barrier].token == token else None

    def _leave_to_stock_worker(self, barrier: TaskState) -> None:
        if barrier in self._active:
            why = "a stock worker takes part in it"
            self._fall_back(barrier, why, "Start all workers with elastic-mpi")

    def _fall_back(self, barrier: TaskState, why: str, fix: str) -> None:
        self._log.warn(
            f"shuffle: {fix}",
            f"A shuffle falls back to Dask's P2P, which starts again whenever a section leaves: "
            f"{why}. {fix}, or choose P2P from the start with --shuffle p2p.",
        )
        self._left_to_p2p.add(barrier)
        self._restart(barrier)

    def _restart(self, barrier: TaskState) -> None:
        self._end(barrier)
        stimulus_id, transfers = f"shards-{time.time()}", transfers_of(barrier)
        for ts in (barrier, *transfers):  # no copy of a receipt may come back
            self._results.discard_copy(ts)
        begun = [ts for ts in transfers if ts.state in ("processing", "memory")]
        self._scheduler.transitions({ts.key: "released" for ts in begun}, stimulus_id)
        self._p2p.start_again(barrier, stimulus_id)

    def _end(self, barrier: TaskState) -> None:
        if shuffle := self._active.pop(barrier, None):
            for file in shuffle.files.values():
                self._store.drop(file)

"""What every part of the scheduler is given: the tables, the hooks and the coordinator."""

from __future__ import annotations

import functools
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from dask.typing import Key
from distributed import Scheduler

from elastic_mpi.config.settings import Settings
from elastic_mpi.core.failover.handover import Members
from elastic_mpi.engine.carried import Carried
from elastic_mpi.engine.scheduler.state.abandoned import AbandonedTable
from elastic_mpi.engine.scheduler.state.annotations import TimeLimits
from elastic_mpi.engine.scheduler.state.assignments import AssignmentTable
from elastic_mpi.engine.scheduler.state.events import Events
from elastic_mpi.engine.scheduler.state.loop_budget import LoopBudget
from elastic_mpi.engine.scheduler.state.records import WorkerRecord
from elastic_mpi.engine.scheduler.state.sections import Clock, Sections
from elastic_mpi.engine.scheduler.state.tasks import TaskTable
from elastic_mpi.engine.scheduler.state.workers import WorkerTable
from elastic_mpi.runtime.periodic import Jobs
from elastic_mpi.store.handover import Handover
from elastic_mpi.store.journal.events import Journal
from elastic_mpi.store.journal.pool_log import PoolLog
from elastic_mpi.store.results.copies import CopyStore


class Predecessor(NamedTuple):
    """What is known of the last coordinator's end."""

    generation: int  # This coordinator has so many before it.
    seen_at: float
    was_warned: bool


@dataclass(frozen=True)
class Surroundings:
    """What the coordinator gives its scheduler."""

    settings: Settings
    sections: Sections
    store: CopyStore
    journal: Journal
    log: PoolLog
    clock: Clock
    handover: Handover
    earlier_members: Members  # The last coordinator had these.
    predecessor: Predecessor | None


class PoolState:
    """The scheduler is typed as Dask's own class, so that no part can reach another through it."""

    def __init__(self, scheduler: Scheduler, given: Surroundings) -> None:
        self.scheduler = scheduler
        self.settings = given.settings
        self.sections = given.sections
        self.store = given.store
        self.journal = given.journal
        self.log = given.log
        self.clock = given.clock
        self.handover = given.handover
        self.earlier_members = given.earlier_members
        self.predecessor = given.predecessor

        self.events = Events()
        self.tasks = TaskTable(scheduler, self.events)
        self.workers = WorkerTable(scheduler, self.events)
        self.assignments = AssignmentTable(self.tasks, self.clock)
        self.limits = TimeLimits(self.settings.task_timeout, self.log)
        self.abandoned = AbandonedTable(scheduler, self.limits, self.clock)
        self.budget = LoopBudget(functools.partial(self.place_waiting_tasks, "next-turn"))
        # This is true while Dask releases the keys of a client that did not give them up.
        self.client_died = Carried(False)

        # The coordinator runs these lists about 50, 20 and 2 times a second.
        self.quick_jobs = Jobs()
        self.jobs = Jobs()
        self.slow_jobs = Jobs()

    @property
    def ready_tasks(self) -> int:
        """Count the tasks that have their inputs, and have not begun."""
        unplaced = len(self.scheduler.queued) + len(self.scheduler.unrunnable)
        return len(self.assignments.unbegun) + unplaced

    def place_waiting_tasks(self, stimulus_id: str) -> None:
        self.scheduler.stimulus_queue_slots_maybe_opened(stimulus_id=stimulus_id)

    def free_keys(self, worker: WorkerRecord, keys: list[Key], stimulus_id: str) -> None:
        """Have a worker drop whatever it has under these keys."""
        order = {"op": "free-keys", "keys": keys, "stimulus_id": stimulus_id}
        self.scheduler.worker_send(worker.address, order)

    def run_in_background(self, function: Callable[..., Awaitable[Any]], *args: Any) -> None:
        """Start a coroutine that ends with the scheduler."""
        self.scheduler._ongoing_background_tasks.call_soon(function, *args)  # type: ignore[arg-type]

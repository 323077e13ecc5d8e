"""Replaces a worker that stays paused while work waits. Dask would leave it so for ever."""

from __future__ import annotations

from collections.abc import Iterator

from distributed.core import Status
from distributed.scheduler import WorkerState

from elastic_mpi.config.units import format_duration, format_size
from elastic_mpi.core.failures import healing
from elastic_mpi.core.pool.sections import Rank
from elastic_mpi.core.progress.stalls import Stall
from elastic_mpi.core.text import counted
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.records import Withhold, WorkerRecord
from elastic_mpi.engine.scheduler.workers.replacements import Replacements


class Pauses:
    def __init__(self, state: PoolState, replacements: Replacements) -> None:
        self._state = state
        self._replacements = replacements
        self._why_not_replaced: dict[WorkerRecord, str] = {}
        self._replaced_unused: set[Rank] = set()  # Their last worker paused before its first task.

    def tick(self) -> None:
        now = self._state.clock()
        work_waits = self._state.ready_tasks > 0
        self._why_not_replaced = {}
        self._replaced_unused = {rank for rank in self._replaced_unused if not rank.gone}
        for worker in list(self._state.workers):
            if work_waits and self._is_stuck(worker):
                self._deal_with(worker, now)
            elif worker.stuck_since is not None:
                worker.stuck_since = None
                self._replacements.spare(worker, Withhold.PAUSED)

    def stalls(self) -> Iterator[Stall]:
        if self._why_not_replaced:
            worker, why = next(iter(self._why_not_replaced.items()))
            others = len(self._why_not_replaced) - 1
            yield Stall(
                "paused",
                f"Work waits, but {worker.title} is paused{_memory_of(worker.ws)}"
                f"{f', like {others:,} more' if others else ''}. It is not replaced, because "
                f"{why}.",
                delay=0,
            )

    def _is_stuck(self, worker: WorkerRecord) -> bool:
        if worker.own_status is not Status.paused or not worker.supervisor or worker.is_reserved:
            return False
        running = self._state.assignments.running_on(worker)
        return healing.is_idle(
            tasks=len(running),
            seceded=sum(assignment.has_seceded for assignment in running),
            others_work=bool(self._state.scheduler.running),
        )

    def _deal_with(self, worker: WorkerRecord, now: float) -> None:
        if worker.stuck_since is None:
            worker.stuck_since = now
        seconds = now - worker.stuck_since
        is_due = seconds >= healing.PAUSE_TIMEOUT and not self._replacements.is_ordered(worker)
        if is_due and (why_not := self._replace(worker, seconds)):
            self._why_not_replaced[worker] = why_not

    def _replace(self, worker: WorkerRecord, seconds: float) -> str | None:
        """Take one step towards replacing a worker. If it will not be replaced, say why."""
        rank = worker.rank
        assert rank is not None
        has_worked = worker.last_begun is not None
        if rank.hello.shares_gil:
            return "with --no-nanny that would free no memory. Raise --memory-limit"
        if not has_worked and rank in self._replaced_unused:
            return "new workers pause before their first task. Raise --memory-limit"
        self._state.workers.withhold(worker, Withhold.PAUSED)
        if not self._replacements.save(worker):
            return None
        unsaved = self._replacements.unsaved_on(worker)
        remedy = healing.remedy_for_pause(
            unsaved=len(unsaved),
            irreplaceable=sum(bool(task.ts.actor or not task.ts.run_spec) for task in unsaved),
            others_work=bool(self._state.scheduler.running),
        )
        if remedy is healing.Remedy.NONE:
            return (
                f"it holds {counted(len(unsaved), 'result')} that cannot be saved. Raise "
                "--keep-limit or --memory-limit"
            )
        if has_worked:
            self._replaced_unused.discard(rank)
        else:
            self._replaced_unused.add(rank)
        because = f"after a pause of {format_duration(seconds)}{_memory_of(worker.ws)}"
        self._replacements.replace(worker, because)
        return None


def _memory_of(ws: WorkerState) -> str:
    used = ws.metrics.get("memory")
    if not (used and ws.memory_limit):
        return ""
    return f" at {format_size(used)} of its {format_size(ws.memory_limit)}"

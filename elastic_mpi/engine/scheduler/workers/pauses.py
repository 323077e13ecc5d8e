"""Replaces a worker that stays paused while work waits. Dask would leave it so for ever."""

from __future__ import annotations

from collections.abc import Iterator

from distributed import Scheduler
from distributed.core import Status
from distributed.scheduler import WorkerState

from elastic_mpi.config.units import format_duration, format_size
from elastic_mpi.core.failures import healing
from elastic_mpi.core.pool.sections import Rank
from elastic_mpi.core.progress.stalls import Stall
from elastic_mpi.core.text import counted
from elastic_mpi.engine.scheduler.attempts.replacements import Replacements
from elastic_mpi.engine.scheduler.state.assignments import Assignments
from elastic_mpi.engine.scheduler.state.sections import Clock
from elastic_mpi.engine.scheduler.state.workers import Roster

PURPOSE = "pause"


class Pauses:
    def __init__(
        self,
        scheduler: Scheduler,
        roster: Roster,
        assignments: Assignments,
        replacements: Replacements,
        clock: Clock,
    ) -> None:
        self._scheduler, self._roster, self._assignments = scheduler, roster, assignments
        self._replacements, self._clock = replacements, clock
        self._since: dict[WorkerState, float] = {}
        self._left_alone: dict[WorkerState, str] = {}  # and why
        self._replaced_unused: set[Rank] = set()

    def tick(self, *, work_waits: bool) -> None:
        now, supervised = self._clock(), self._roster.supervised
        is_withheld = self._roster.is_withheld
        paused = [ws for ws, entry in supervised.items() if entry.own_status is Status.paused]
        stuck = [ws for ws in paused if work_waits and self._is_idle(ws) and not is_withheld(ws)]
        for ws in self._since.keys() - stuck:
            self._replacements.let_go(ws, PURPOSE)
        self._since, self._left_alone = {ws: self._since.get(ws, now) for ws in stuck}, {}
        self._replaced_unused = {rank for rank in self._replaced_unused if not rank.gone}
        for ws, since in self._since.items():
            is_due = now - since >= healing.PAUSE_TIMEOUT and not self._replacements.is_ordered(ws)
            if is_due and (why_not := self._replace(ws)):
                self._left_alone[ws] = why_not

    def stalls(self) -> Iterator[Stall]:
        if self._left_alone:
            ws, why = next(iter(self._left_alone.items()))
            others = len(self._left_alone) - 1
            yield Stall(
                "paused",
                f"Work waits, but {self._roster.name_of(ws)} is paused{_memory_of(ws)}"
                f"{f', like {others:,} more' if others else ''}. It is not replaced, because "
                f"{why}.",
                patience=0,
            )

    def _is_idle(self, ws: WorkerState) -> bool:
        running = self._assignments.running_on(ws)
        return healing.is_idle(
            tasks=len(running),
            seceded=sum(assignment.ts in ws.long_running for assignment in running),
            others_work=bool(self._scheduler.running),
        )

    def _replace(self, ws: WorkerState) -> str | None:
        """One step of that. Returns why not, if it will not."""
        entry = self._roster.supervised[ws]
        if entry.rank.hello.shares_gil:
            return "with --no-nanny that would free no memory. Raise --memory-limit"
        if not entry.has_worked and entry.rank in self._replaced_unused:
            return "new workers pause before their first task. Raise --memory-limit"
        self._replacements.hold(ws, PURPOSE)
        if not self._replacements.save(ws):
            return None
        unsaved = self._replacements.unsaved_on(ws)
        remedy = healing.to_end_a_pause(
            unsaved=len(unsaved),
            irreplaceable=sum(bool(ts.actor or not ts.run_spec) for ts in unsaved),
            others_work=bool(self._scheduler.running),
        )
        if remedy is healing.Remedy.NONE:
            return (
                f"it holds {counted(len(unsaved), 'result')} that cannot be saved. Raise "
                "--keep-limit or --memory-limit"
            )
        if entry.has_worked:
            self._replaced_unused.discard(entry.rank)
        else:
            self._replaced_unused.add(entry.rank)
        pause = format_duration(self._clock() - self._since[ws])
        self._replacements.replace(ws, f"after a pause of {pause}{_memory_of(ws)}")
        return None


def _memory_of(ws: WorkerState) -> str:
    used = ws.metrics.get("memory")
    if not (used and ws.memory_limit):
        return ""
    return f" at {format_size(used)} of its {format_size(ws.memory_limit)}"

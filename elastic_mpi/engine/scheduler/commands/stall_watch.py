"""Looks for what keeps a run from going on, and says each thing once."""

from __future__ import annotations

import pickle
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import chain, islice, product

from distributed import Scheduler
from distributed.scheduler import TaskState

from elastic_mpi.config.units import format_duration
from elastic_mpi.core.progress.stalls import Stall, Stalls, progress_timeout
from elastic_mpi.core.text import counted, one_line, shorten
from elastic_mpi.engine import wire
from elastic_mpi.engine.scheduler.attempts.forecasts import Forecasts
from elastic_mpi.engine.scheduler.attempts.progress import Progress
from elastic_mpi.engine.scheduler.commands.waits import Waits
from elastic_mpi.engine.scheduler.placement.choice import restrictions_of
from elastic_mpi.engine.scheduler.placement.durations import Durations
from elastic_mpi.engine.scheduler.state.assignments import Assignments
from elastic_mpi.engine.scheduler.state.describe import describe_call
from elastic_mpi.engine.scheduler.state.sections import Clock, Sections
from elastic_mpi.engine.scheduler.state.workers import Roster
from elastic_mpi.store.journal.pool_log import PoolLog

LOOK_EVERY = 1.0
LONGEST_STEP = 5.0  # a longer gap between two looks was the coordinator's own suspension
UNPLACED_EXAMINED = 2000  # of the oldest, and as many of the newest
NEEDS_EXAMINED = 20


class StallWatch:
    def __init__(
        self,
        scheduler: Scheduler,
        sections: Sections,
        roster: Roster,
        assignments: Assignments,
        progress: Progress,
        forecasts: Forecasts,
        durations: Durations,
        waits: Waits,
        reporters: Sequence[Callable[[], Iterable[Stall]]],
        log: PoolLog,
        clock: Clock,
    ) -> None:
        self._scheduler, self._sections, self._roster = scheduler, sections, roster
        self._assignments, self._progress, self._forecasts = assignments, progress, forecasts
        self._durations, self._waits, self._log, self._clock = durations, waits, log, clock
        self._reporters = [self._supply, self._scratch, *reporters, self._needs, self._stragglers]
        self._stalls = Stalls()
        self._told: defaultdict[str, set[str]] = defaultdict(set)  # the topics, by client
        self._looked_at = clock()
        self._outcomes, self._drought = 0, 0.0  # seconds of waiting since the last of those

    @property
    def standing(self) -> list[str]:
        return [stall.text for stall in self._stalls.standing]

    def tick(self) -> None:
        if (step := (now := self._clock()) - self._looked_at) < LOOK_EVERY:
            return
        self._looked_at = now
        found = [stall for reporter in self._reporters for stall in reporter()]
        self._stalls.found([*found, *self._lack_of_progress(step, is_explained=bool(found))], now)
        for stall in self._stalls.standing:
            self._log.stalled(stall.topic, stall.text)
        self._tell_clients()

    def _tell_clients(self) -> None:
        """Also those that come while it lasts. The clients of tasks have nobody to tell."""
        clients = self._scheduler.client_comms
        for client in self._told.keys() - clients.keys():
            del self._told[client]
        for stall, client in product(self._stalls.standing, list(clients)):
            if not client.startswith(wire.WORKER_CLIENT) and stall.topic not in self._told[client]:
                self._told[client].add(stall.topic)
                event = time.time(), {"message": pickle.dumps(f"elastic-mpi: {stall.text}")}
                self._scheduler.client_send(
                    client, {"op": "event", "topic": "warn", "event": event}
                )

    def _supply(self) -> Iterator[Stall]:
        if trouble := self._sections.supply_trouble:
            yield Stall("batch system", trouble, patience=0)

    def _scratch(self) -> Iterator[Stall]:
        sections = self._sections.by_id.values()
        ranks = (rank for section in sections for rank in section.ranks.values())
        if full := {r.hello.host: r.scratch_trouble for r in ranks if r.scratch_trouble}:
            host, trouble = next(iter(full.items()))
            others = f" and {counted(len(full) - 1, 'other host')}" if len(full) > 1 else ""
            text = (
                f"Scratch is full or cannot be written on {host}{others}: {one_line(trouble)}. "
                "Free some space there, or point --local-directory at a larger disk."
            )
            yield Stall("scratch", text, patience=0)

    def _needs(self) -> Iterator[Stall]:
        unplaced = self._scheduler.unrunnable
        if not self._scheduler.workers:  # then the lack of any is the news
            return
        kinds: defaultdict[Hashable, list[TaskState]] = defaultdict(list)
        ends = (islice(tasks, UNPLACED_EXAMINED) for tasks in (unplaced, reversed(unplaced)))
        for ts in dict.fromkeys(chain(*ends)):
            if restrictions := restrictions_of(ts):
                kinds[restrictions].append(ts)
        for tasks in islice(kinds.values(), NEEDS_EXAMINED):
            if need := self._waits.unmet_need(tasks[0]):
                yield _need(tasks[0], len(tasks) - 1, need)

    def _stragglers(self) -> Iterator[Stall]:
        reported = set()
        for assignment in self._assignments.begun:
            ts, age = assignment.ts, self._assignments.age_of(assignment)
            siblings, declared = self._forecasts.siblings_of(ts), self._durations.declared_by(ts)
            is_excused = ts in assignment.ws.long_running or age < (declared or 0)
            if ts.prefix not in reported and not is_excused and siblings.is_outlasted_by(age):
                reported.add(ts.prefix)
                yield Stall(
                    f"straggler {ts.prefix.name}",
                    f"Task {ts.key}, {shorten(describe_call(ts.run_spec), 80)}, has run for "
                    f"{format_duration(age)} on {self._roster.name_of(assignment.ws)}, where its "
                    f"{siblings.count:,} finished siblings took {format_duration(siblings.mean)} "
                    "on average. 'elastic-mpi explain KEY' shows where it is, and 'elastic-mpi "
                    "cancel KEY' ends it.",
                    patience=0,
                )

    def _lack_of_progress(self, step: float, *, is_explained: bool) -> Iterator[Stall]:
        waiting, running = self._progress.waiting(), self._assignments.begun
        if not waiting or self._outcomes != self._progress.outcomes:
            self._outcomes, self._drought = self._progress.outcomes, 0.0
            return
        self._drought += min(step, LONGEST_STEP)
        declared = (self._durations.declared_by(assignment.ts) or 0 for assignment in running)
        longest = max([self._forecasts.longest_task, *declared])
        patience = progress_timeout(any_running=bool(running), longest_task=longest)
        if is_explained or self._drought < patience:
            return
        if oldest := next(iter(running), None):
            age = format_duration(self._assignments.age_of(oldest))
            topic = "slow"
            why = f"The oldest of {len(running):,} running is {oldest.ts.key}, at {age}"
        else:
            assigned = (assignment.ts for assignment in self._assignments.by_key.values())
            unplaced = chain(self._scheduler.unrunnable, self._scheduler.queued)
            ts = next(chain(assigned, unplaced), None)
            topic = "idle"
            why = f"None is running: {ts.key} waits for {self._waits.reason(ts)}" if ts else ""
        yield Stall(
            f"{topic} after {self._outcomes}",
            f"No task has finished for {format_duration(self._drought)}, while {waiting:,} "
            f"wait{'s' * (waiting == 1)}. {why or 'None is running'}. See 'elastic-mpi tasks'.",
            patience=0,
        )


def _need(ts: TaskState, others: int, need: str) -> Stall:
    alike = f" The same holds for at least {others:,} more." if others else ""
    if need.startswith("the resources"):
        topic = f"resources {sorted(ts.resource_restrictions or ())}"
        advice = "Start a section with those --resources, or ask for less"
    else:
        topic = "workers"
        advice = "A replaced worker has a new address, so give allow_other_workers=True"
    return Stall(topic, f"Task {ts.key} waits for {need}.{alike} {advice}.")

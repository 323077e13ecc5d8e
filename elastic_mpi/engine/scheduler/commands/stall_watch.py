"""Looks for what keeps a run from going on, and says each thing once for as long as it lasts."""

from __future__ import annotations

import pickle
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import chain, islice

from distributed.scheduler import TaskState

from elastic_mpi.config.units import format_duration
from elastic_mpi.core.clock import AwakeClock
from elastic_mpi.core.progress.stalls import Stall, Stalls, progress_timeout
from elastic_mpi.core.text import counted, one_line, shorten
from elastic_mpi.engine import wire
from elastic_mpi.engine.scheduler.attempts import Attempts
from elastic_mpi.engine.scheduler.commands.waits import Waits
from elastic_mpi.engine.scheduler.placement.choice import restrictions_of
from elastic_mpi.engine.scheduler.state.describe import describe_call
from elastic_mpi.engine.scheduler.state.pool import PoolState

CHECK_EVERY = 1.0
UNPLACED_EXAMINED = 2000  # This many of the oldest tasks are examined, and as many of the newest.
NEEDS_EXAMINED = 20


class StallWatch:
    def __init__(
        self,
        state: PoolState,
        attempts: Attempts,
        waits: Waits,
        reporters: Sequence[Callable[[], Iterable[Stall]]],
    ) -> None:
        self._state = state
        self._scheduler = state.scheduler
        self._progress = attempts.progress
        self._forecasts = attempts.forecasts
        self._waits = waits
        self._reporters = [self._supply, self._scratch, *reporters, self._needs, self._stragglers]
        self._stalls = Stalls()
        self._told: dict[str, set[str]] = {}  # These clients know of the stall with this topic.
        self._checked_at = state.clock()
        self._awake = AwakeClock(suspended_after=5.0, clamps=True)
        self._outcomes = 0
        self._progress_at = self._awake.read(state.clock())

    @property
    def standing(self) -> list[str]:
        return [stall.text for stall in self._stalls.standing]

    def tick(self) -> None:
        now = self._state.clock()
        if now - self._checked_at < CHECK_EVERY:
            return
        self._checked_at = now
        found = [stall for reporter in self._reporters for stall in reporter()]
        found += self._lack_of_progress(self._awake.read(now), is_explained=bool(found))
        self._stalls.found(found, now)
        for topic in self._told.keys() - {stall.topic for stall in self._stalls.standing}:
            del self._told[topic]
            self._state.log.cleared(topic)
        for stall in self._stalls.standing:
            self._state.log.stalled(stall.topic, stall.text)
            self._tell_clients(stall)

    def _tell_clients(self, stall: Stall) -> None:
        """Tell each script once, also one that comes later. Tasks' clients have nobody to tell."""
        scripts = {c for c in self._scheduler.client_comms if not c.startswith(wire.WORKER_CLIENT)}
        for client in scripts - self._told.get(stall.topic, set()):
            warning = {
                "message": pickle.dumps(f"elastic-mpi: {stall.text}"),
                "too_wide": stall.is_too_wide,
            }
            event = time.time(), warning
            self._scheduler.client_send(client, {"op": "event", "topic": "warn", "event": event})
        self._told[stall.topic] = scripts

    def _supply(self) -> Iterator[Stall]:
        if trouble := self._state.sections.supply_trouble:
            yield Stall("batch system", trouble, delay=0)

    def _scratch(self) -> Iterator[Stall]:
        sections = self._state.sections.by_id.values()
        ranks = (rank for section in sections for rank in section.ranks.values())
        if full := {r.hello.host: r.scratch_trouble for r in ranks if r.scratch_trouble}:
            host, trouble = next(iter(full.items()))
            others = f" and {counted(len(full) - 1, 'other host')}" if len(full) > 1 else ""
            text = (
                f"Scratch is full or cannot be written on {host}{others}: {one_line(trouble)}. "
                "Free some space there, or point --local-directory at a larger disk."
            )
            yield Stall("scratch", text, delay=0)

    def _needs(self) -> Iterator[Stall]:
        if not self._scheduler.workers:  # Then the lack of any worker is the news.
            return
        unplaced = self._scheduler.unrunnable
        ends = (islice(tasks, UNPLACED_EXAMINED) for tasks in (unplaced, reversed(unplaced)))
        kinds: defaultdict[Hashable, list[TaskState]] = defaultdict(list)
        for ts in dict.fromkeys(chain(*ends)):
            if restrictions := restrictions_of(ts):
                kinds[restrictions].append(ts)
        for first, *others in islice(kinds.values(), NEEDS_EXAMINED):
            if need := self._waits.unmet_need(first):
                alike = f" The same holds for at least {len(others):,} more." if others else ""
                text = f"Task {first.key} waits for {need.what}.{alike} {need.advice}."
                yield Stall(need.topic, text)

    def _stragglers(self) -> Iterator[Stall]:
        reported = set()
        for assignment in self._state.assignments.begun:
            ts = assignment.task.ts
            age = self._state.assignments.age_of(assignment)
            siblings = self._forecasts.siblings_of(assignment.task)
            declared = self._state.limits.declared_duration(assignment.task)
            is_excused = assignment.has_seceded or age < (declared or 0)
            if ts.prefix not in reported and not is_excused and siblings.is_straggler(age):
                reported.add(ts.prefix)
                yield Stall(
                    f"straggler {ts.prefix.name}",
                    f"Task {ts.key}, {shorten(describe_call(ts.run_spec), 80)}, has run for "
                    f"{format_duration(age)} on {assignment.worker.title}, where its "
                    f"{siblings.count:,} finished siblings took {format_duration(siblings.mean)} "
                    "on average. 'elastic-mpi explain KEY' shows where it is, and 'elastic-mpi "
                    "cancel KEY' ends it.",
                    delay=0,
                )

    def _lack_of_progress(self, awake: float, *, is_explained: bool) -> Iterator[Stall]:
        waiting = self._progress.waiting()
        if not waiting or self._outcomes != self._progress.outcomes:
            self._outcomes = self._progress.outcomes
            self._progress_at = awake
            return
        running = self._state.assignments.begun
        declared = (self._state.limits.declared_duration(each.task) or 0 for each in running)
        longest = max([self._forecasts.longest_task, *declared])
        seconds = awake - self._progress_at
        if is_explained or seconds < progress_timeout(
            any_running=bool(running), longest_task=longest
        ):
            return
        yield Stall(
            "slow" if running else "idle",
            f"No task has finished for {format_duration(seconds)}, while {waiting:,} "
            f"wait{'s' * (waiting == 1)}. {self._what_goes_on()}. See 'elastic-mpi tasks'.",
            delay=0,
        )

    def _what_goes_on(self) -> str:
        assignments = self._state.assignments
        if oldest := next(iter(assignments.begun), None):
            age = format_duration(assignments.age_of(oldest))
            return (
                f"The oldest of {len(assignments.begun):,} running is {oldest.task.key}, at {age}"
            )
        sent = (assignment.task.ts for assignment in assignments.unbegun)
        ts = next(chain(sent, self._scheduler.unrunnable, self._scheduler.queued), None)
        if ts is None:
            return "None is running"
        return f"None is running: {ts.key} waits for {self._waits.reason(self._state.tasks[ts])}"

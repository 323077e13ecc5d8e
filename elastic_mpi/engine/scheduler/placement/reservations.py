"""Carries out the plans of `core.reservations`, and holds a team's ranks until its attempt ends."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from distributed import Scheduler
from distributed.scheduler import TaskState, WorkerState

from elastic_mpi.core.placement import reservations
from elastic_mpi.core.placement.reservations import Ranks, RequestKind, Wish
from elastic_mpi.core.pool.sections import Rank
from elastic_mpi.engine import wire
from elastic_mpi.engine.scheduler.attempts.failures import Failures
from elastic_mpi.engine.scheduler.attempts.killer import AttemptKiller
from elastic_mpi.engine.scheduler.failover.recovered import RecoveredWork
from elastic_mpi.engine.scheduler.placement.choice import WorkerChoice
from elastic_mpi.engine.scheduler.placement.rank_candidates import SHAPES_EXAMINED, RankCandidates
from elastic_mpi.engine.scheduler.placement.retractions import Retractions
from elastic_mpi.engine.scheduler.placement.wide_tasks import RankGroup, WideTasks, width_of
from elastic_mpi.engine.scheduler.state.abandoned import AbandonedAttempts
from elastic_mpi.engine.scheduler.state.assignments import Assignments
from elastic_mpi.engine.scheduler.state.sections import Clock
from elastic_mpi.engine.scheduler.state.workers import Roster

STIMULUS = "reservations"
RANKS_PLANNED_A_SECOND = 20_000


class Reservations:
    def __init__(
        self,
        scheduler: Scheduler,
        roster: Roster,
        wide: WideTasks,
        teaming: RankCandidates,
        placement: WorkerChoice,
        assignments: Assignments,
        abandoned: AbandonedAttempts,
        survivors: RecoveredWork,
        recalls: Retractions,
        failures: Failures,
        endings: AttemptKiller,
        clock: Clock,
    ) -> None:
        self._scheduler, self._roster, self._wide, self._teaming = scheduler, roster, wide, teaming
        self._placement, self._assignments, self._abandoned = placement, assignments, abandoned
        self._survivors, self._recalls, self._failures = survivors, recalls, failures
        self._clock = clock
        self._endings = endings
        self._absent: dict[
            RankGroup, set[int]
        ] = {}  # ranks that have yet to reach this coordinator
        self._team_of: dict[Rank, RankGroup] = {}
        self._first: tuple[TaskState | None, float] = None, 0.0  # in line, and since when
        self._due = 0.0

    def worker_came(self, ws: WorkerState, holdings: wire.Holdings) -> None:
        """From the last coordinator, perhaps with a wide task that runs on."""
        for key, run_id, numbers in holdings["teams"]:
            team = self._wide.teams[ws] = RankGroup(key, ws, [], run_id=run_id)
            self._absent[team] = set(numbers)
            self._wide.threads[key] = len(numbers) * ws.nthreads
            self._find_the_absent()

    def worker_left(self, ws: WorkerState) -> None:
        """Call this while the roster has it. Its own tasks are `Failures`' affair."""
        entry = self._roster.supervised.get(ws)
        if entry and (team := self._team_of.get(entry.rank)) and team.leader is not ws:
            self._requeue(team, entry.rank)

    def _requeue(self, team: RankGroup, lost: Rank) -> None:
        if assignment := self._assignments.current(team.key, team.run_id):
            self._endings.give_up(assignment)
            self._failures.lost_a_rank(assignment, self._roster.place_of(team.leader), lost)

    def tick(self, now: float) -> None:
        if not (self._wide.waiting or self._roster.withheld):
            self._first = None, now
            return
        for leader, team in list(self._wide.teams.items()):
            if not self._goes_on(team):
                del self._wide.teams[leader]
                self._absent.pop(team, None)
                for rank in team.ranks:
                    self._team_of.pop(rank, None)
        self._find_the_absent()
        if now >= self._due or len(self._scheduler.workers) < RANKS_PLANNED_A_SECOND / 100:
            self._plan(now)

    def _plan(self, now: float) -> None:
        heads = dict(itertools.islice(self._kinds(), SHAPES_EXAMINED))
        kinds = list(heads.values())
        if (first := next(iter(heads), None)) is not self._first[0]:
            self._first = first, now
        self._due = now + len(kinds) * len(self._scheduler.workers) / RANKS_PLANNED_A_SECOND
        reserved = {rank: team.priority for rank, team in self._team_of.items()}
        ranks = Ranks(self._idle() if kinds else set(), self._roster.withheld, reserved)
        plan = reservations.plan(kinds, ranks, self._first_narrow(), now - self._first[1])
        teams = {ts: self._form_team(ts, team) for ts, team in plan.starts}
        self._withhold(plan.withheld | self._team_of.keys())
        for ts, team in teams.items():
            self._wide.starting = {ts: team}
            self._scheduler.transitions({ts.key: "processing"}, STIMULUS)
        self._wide.starting = {}

    def _first_narrow(self) -> tuple[float, ...] | None:
        """Also of those that wait on a worker, or to recall them would overturn the plan."""
        unbegun = (each.ts for each in self._assignments.by_key.values() if each.started_at is None)
        waiting = itertools.chain(self._placement.unplaced.firsts(), unbegun)
        return min(
            (ts.priority for ts in waiting if ts.priority and not width_of(ts)), default=None
        )

    def _kinds(self) -> Iterator[tuple[TaskState, RequestKind[Rank, TaskState]]]:
        """Those that fit somewhere, each with its first task."""
        for shape, first, _ in self._wide.waiting.heads():
            if sections := self._teaming.candidates(first, shape):
                wishes = (Wish(ts, ts.priority) for ts in self._wide.waiting.in_order(shape))
                yield first, RequestKind(shape.width, shape.same_node, sections, wishes)

    def _idle(self) -> set[Rank]:
        """A task that has seceded uses no core."""
        running, threads_on = self._scheduler.running, self._abandoned.threads_on
        return {
            entry.rank
            for ws, entry in self._roster.supervised.items()
            if ws in running
            and len(ws.processing) == len(ws.long_running)
            and not (threads_on(ws) or self._survivors.runs_on(ws))
        }

    def _form_team(self, ts: TaskState, ranks: list[Rank]) -> RankGroup:
        workers = [ws for rank in ranks if (ws := self._roster.worker_of(rank))]
        slots = (self._roster.supervised[ws].identity.slot for ws in workers)
        team = RankGroup(ts.key, workers[0], ranks, ts.priority or (), tuple(filter(None, slots)))
        self._wide.teams[team.leader] = team
        self._team_of |= dict.fromkeys(ranks, team)
        self._wide.threads[ts.key] = sum(ws.nthreads for ws in workers)
        return team

    def _goes_on(self, team: RankGroup) -> bool:
        is_sent = self._assignments.current(team.key, team.run_id) is not None
        is_orphan = self._survivors.has(team.key, team.leader)
        return not team.is_done and (is_sent or is_orphan or team.run_id in self._abandoned.by_id)

    def _find_the_absent(self) -> None:
        for team, numbers in list(self._absent.items()):
            if entry := self._roster.supervised.get(team.leader):
                come = [r for r in entry.rank.section.ranks.values() if r.hello.rank in numbers]
                team.ranks += come
                self._team_of |= dict.fromkeys(come, team)
                self._withhold(self._roster.withheld.union(come))
                numbers -= {rank.hello.rank for rank in come}
            if not numbers:
                del self._absent[team]

    def _withhold(self, ranks: set[Rank]) -> None:
        scheduler, before = self._scheduler, self._roster.withheld
        self._roster.withhold(ranks)
        for rank in ranks ^ before:
            if (ws := self._roster.worker_of(rank)) in scheduler.running and ws:
                scheduler.check_idle_saturated(ws)
                if rank in ranks:
                    self._recalls.ask_for_all(ws, "its worker is reserved for a wide task")
        if before - ranks:
            scheduler.stimulus_queue_slots_maybe_opened(stimulus_id=STIMULUS)

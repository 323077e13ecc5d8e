"""Decides what each departure of a worker costs the tasks that were on it.

A departure is judged once its rank has reported, or the section's fate is known. Each task that ran
there is then charged with the attempt, and is steered away from where it failed. A task fails once
it has used up its budget of crashes or of unexplained losses.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from elastic_mpi.core.failures.bad_hosts import BadHosts
from elastic_mpi.core.failures.verdicts import crash_settles_at, judge_departure
from elastic_mpi.core.pool.attempts import FailedAttempt, Place, Verdict
from elastic_mpi.core.pool.messages import WorkerEnded
from elastic_mpi.core.pool.sections import PoolSection, Rank

WARN_FROM_LOSS = 3
# A departed worker whose rank has not reported it by then has only lost its connection.
REPORT_TIMEOUT = 5.0
# A task at --max-losses waits this long for its last loss to be explained.
WAIT_FOR_SIGNAL = 1.0
WAIT_FOR_BATCH_SYSTEM = 45.0
# A task whose input kills the worker that receives it never starts, so no rank can name it.
# It fails after being present at this many times more such crashes than it may cause.
UNNAMED_CRASH_FACTOR = 3
ATTEMPTS_REMEMBERED = 50
_OWN_FAILURES = (Verdict.RAISED, Verdict.CRASHED, Verdict.BYSTANDER)


@dataclass(frozen=True)
class Unfinished:
    """A task that was on a worker when the worker left."""

    key: Hashable
    run_id: int
    seconds: float | None  # This is None if the task is not known to have started.
    awaits_inputs: bool = False


@dataclass(frozen=True)
class Steering:
    """The limits on where a task with failed attempts may run."""

    held: bool = False
    alone: bool = False
    avoid_hosts: frozenset[str] = frozenset()
    avoid_sections: frozenset[str] = frozenset()
    avoid_ranks: frozenset[tuple[str, int]] = frozenset()  # Each is a section and a rank's number.
    insist: bool = False  # It waits for a worker elsewhere, even if an avoided one is free.


FREE = Steering()


@dataclass(frozen=True)
class Steer:
    key: Hashable
    steering: Steering


@dataclass(frozen=True)
class RecordAttempt:
    key: Hashable
    attempt: FailedAttempt


@dataclass(frozen=True)
class RecordSuccess:
    """An instruction to record an earlier success, now that all attempts before it are recorded."""

    key: Hashable


@dataclass(frozen=True)
class Fail:
    key: Hashable
    verdict: Verdict  # This is CRASHED or LOST.
    attempts: tuple[FailedAttempt, ...]


@dataclass(frozen=True)
class WarnOfLosses:
    key: Hashable
    losses: int


@dataclass(frozen=True)
class Probe:
    rank: Rank


@dataclass(frozen=True)
class EndWorker:
    rank: Rank
    serial: int


@dataclass(frozen=True)
class BanHost:
    host: str


@dataclass(frozen=True)
class LiftBan:
    host: str


Instruction = (
    Steer
    | RecordAttempt
    | RecordSuccess
    | Fail
    | WarnOfLosses
    | Probe
    | EndWorker
    | BanHost
    | LiftBan
)


@dataclass(eq=False)
class _WorkerExit:
    """A worker's departure that has no verdict yet."""

    rank: Rank
    left_at: float
    assigned: Sequence[Unfinished]
    report: WorkerEnded | None
    succeeded_at: Place | None = None  # Its suspected task succeeded here, before the verdict.

    def running(self) -> dict[Hashable, float]:
        """Return the tasks that were running, each with the seconds that it had run.

        The rank's report counts if there is one, and otherwise what the worker had time to say.
        """
        if self.report is None:
            return {task.key: task.seconds for task in self.assigned if task.seconds is not None}
        seconds = {run.run_id: run.seconds for run in self.report.running}
        return {task.key: seconds[task.run_id] for task in self.assigned if task.run_id in seconds}

    @property
    def ran_several(self) -> bool:
        return self.report is not None and len(self.report.running) > 1


@dataclass(eq=False)
class _FailureHistory:
    """The failed attempts of one task, and the departures that may yet add to them."""

    attempts: list[FailedAttempt] = field(default_factory=list)
    crashes: list[Place] = field(default_factory=list)
    raises: list[Place] = field(default_factory=list)
    losses: dict[str, PoolSection | None] = field(default_factory=dict)
    charged: int = 0  # This counts all attempts, also those that are no longer remembered.
    unnamed_crashes: int = 0
    suspected: bool = False
    on_last_retry: bool = False
    # The task was on these workers, and their ranks have not yet said what was running.
    unreported: set[_WorkerExit] = field(default_factory=set)
    # The task was running on these workers, and there is no verdict yet.
    unjudged: set[_WorkerExit] = field(default_factory=set)
    steering: Steering = FREE

    @property
    def unexplained_losses(self) -> int:
        return sum(section is None or not section.warned for section in self.losses.values())


@dataclass
class Blame:
    """Keeps each task's budget of failures. Its events return the instructions to carry out."""

    allowed_failures: int
    max_losses: int
    hosts: BadHosts
    _pasts: dict[Hashable, _FailureHistory] = field(default_factory=dict)
    _departures: dict[tuple[str, int], _WorkerExit] = field(default_factory=dict)
    _early_reports: dict[str, WorkerEnded] = field(default_factory=dict)
    _at_max_losses: dict[Hashable, float] = field(default_factory=dict)
    _unjudged_after_success: dict[Hashable, set[_WorkerExit]] = field(default_factory=dict)

    def worker_left(
        self, rank: Rank, serial: int, assigned: Sequence[Unfinished], now: float
    ) -> list[Instruction]:
        """Hold the tasks of a worker that the scheduler has lost, until its rank reports."""
        report = self._early_reports.pop(rank.peer, None)
        if report and report.serial != serial:
            report = None
        if not assigned:
            return []
        departure = _WorkerExit(rank, now, assigned, None)
        self._departures[rank.peer, serial] = departure
        for task in assigned:
            self._pasts.setdefault(task.key, _FailureHistory()).unreported.add(departure)
        if report:
            return self.worker_ended(rank, report, now)
        return self._review(rank.peer, serial, now) or self._steer(task.key for task in assigned)

    def worker_ended(self, rank: Rank, report: WorkerEnded, now: float) -> list[Instruction]:
        """Take a rank's report of how its worker ended, which may come before `worker_left`."""
        departure = self._departures.get((rank.peer, report.serial))
        if departure is None:
            if rank.worker == report.serial:
                self._early_reports[rank.peer] = report
            return []
        departure.report = report
        running = departure.running()
        for key, past in self._waiting_for(departure):
            past.unreported.discard(departure)
            if key in running:
                past.unjudged.add(departure)
        instructions = self._review(rank.peer, report.serial, now)
        return instructions or self._steer(task.key for task in departure.assigned)

    def stock_worker_left(
        self, place: Place, assigned: Sequence[Unfinished], expected: bool, now: float
    ) -> list[Instruction]:
        """Charge the tasks of a worker without a rank. Nobody can say that it crashed."""
        verdict = Verdict.CANCELLED if expected else Verdict.LOST
        cause = "a worker without a rank left"
        instructions: list[Instruction] = []
        for task in assigned:
            if task.seconds is not None:
                attempt = FailedAttempt(place, task.seconds, verdict, cause)
                instructions += self._charge(task.key, attempt, None, now)
        return instructions + self._steer(task.key for task in assigned)

    def interrupted(
        self, key: Hashable, attempt: FailedAttempt, now: float, section: PoolSection | None = None
    ) -> list[Instruction]:
        """Charge a task whose outcome was not believed, or that has lost a rank in `section`."""
        return self._charge(key, attempt, section, now) + self._steer([key])

    def raised(
        self, key: Hashable, attempt: FailedAttempt, retries_left: int, now: float
    ) -> list[Instruction]:
        self.hosts.failed(attempt.place.host, now)
        instructions = self._charge(key, attempt, None, now)
        self._pasts[key].on_last_retry = retries_left == 1
        return instructions + self._steer([key])

    def succeeded(self, key: Hashable, place: Place, now: float) -> list[Instruction]:
        self.hosts.succeeded(place.host, now)
        past = self._pasts.get(key)
        if past is None:
            return []
        if past.unjudged:
            self._unjudged_after_success.setdefault(key, set()).update(past.unjudged)
        failed_at = [*past.crashes, *past.raises]
        unjudged = {d.rank.hello.host: d for d in past.unjudged}
        for host in unjudged.keys() - {failure.host for failure in failed_at}:
            unjudged[host].succeeded_at = place
        return self.forget(key) + self._blame_hosts(place, failed_at, now)

    def awaits_verdict(self, key: Hashable) -> bool:
        """Return whether a task that has succeeded has an earlier attempt yet to be recorded."""
        return key in self._unjudged_after_success

    def lift_ban(self, host: str) -> list[Instruction]:
        """Let a host run tasks again. The crashes that happened there stay forgiven."""
        self.hosts.lift(host)
        for past in self._pasts.values():
            past.crashes = [place for place in past.crashes if place.host != host]
        return [LiftBan(host), *self._steer(list(self._pasts))]

    def forget(self, key: Hashable) -> list[Instruction]:
        """Drop the record of a task that has ended. If it runs again, it has a fresh budget."""
        past = self._pasts.pop(key, None)
        self._at_max_losses.pop(key, None)
        return [Steer(key, FREE)] if past and past.steering != FREE else []

    def pasts(self) -> Iterator[tuple[Hashable, list[FailedAttempt]]]:
        """Yield each task with the attempts that count against it, for a successor."""
        for key, past in self._pasts.items():
            lost = [attempt for attempt in past.attempts if attempt.verdict is Verdict.LOST]
            own = [attempt for attempt in past.attempts if attempt.verdict in _OWN_FAILURES]
            attempts = lost[len(lost) - min(len(lost), past.unexplained_losses) :] + own
            if attempts:
                yield key, attempts

    def inherit(
        self, key: Hashable, attempts: Iterable[FailedAttempt], now: float
    ) -> list[Instruction]:
        """Charge a task with attempts that the last coordinator has already recorded."""
        steps = [step for attempt in attempts for step in self._charge(key, attempt, None, now)]
        return [step for step in steps if isinstance(step, Fail)] + self._steer([key])

    def steering_of(self, key: Hashable) -> Steering:
        past = self._pasts.get(key)
        return past.steering if past else FREE

    def attempts_of(self, key: Hashable) -> int:
        """Return the number of a task's failed attempts, with those that await a verdict."""
        past = self._pasts.get(key)
        return past.charged + len(past.unjudged) if past else 0

    def tick(self, now: float) -> list[Instruction]:
        instructions: list[Instruction] = []
        for (peer, serial), departure in list(self._departures.items()):
            instructions += self._review(peer, serial, now)
            rank = departure.rank
            report = departure.report
            due = report is None or now >= crash_settles_at(rank, report, departure.left_at)
            if due and (peer, serial) in self._departures:
                is_late = report is None and now - departure.left_at > REPORT_TIMEOUT
                is_ordered = rank.replace_worker == serial
                if is_late and not is_ordered:
                    instructions.append(EndWorker(rank, serial))
                else:
                    instructions.append(Probe(rank))
        for key, deadline in list(self._at_max_losses.items()):
            if self._pasts[key].unexplained_losses < self.max_losses:
                del self._at_max_losses[key]
                instructions += self._steer([key])
            elif now >= deadline:
                instructions.append(self._fail(key, Verdict.LOST))
        for host in self.hosts.expired(now):
            instructions += self.lift_ban(host)
        return instructions

    def _blame_hosts(self, success: Place, failures: list[Place], now: float) -> list[Instruction]:
        """Count a task's failures against their hosts, because it has succeeded elsewhere."""
        banned = self.hosts.cleared(sorted({p.host for p in failures} - {success.host}), now)
        return [*map(BanHost, banned), *self._steer(list(self._pasts))] if banned else []

    def _waiting_for(self, departure: _WorkerExit) -> list[tuple[Hashable, _FailureHistory]]:
        """Return the tasks that still wait for this departure's report or verdict."""
        pasts = ((task.key, self._pasts.get(task.key)) for task in departure.assigned)
        return [
            (key, past)
            for key, past in pasts
            if past and (departure in past.unreported or departure in past.unjudged)
        ]

    def _review(self, peer: str, serial: int, now: float) -> list[Instruction]:
        """Judge a departure and charge its tasks, if there is enough evidence by now."""
        departure = self._departures[peer, serial]
        rank = departure.rank
        report = departure.report
        judgement = judge_departure(rank, report, departure.left_at)
        if judgement is None:
            return []
        del self._departures[peer, serial]
        verdict, cause = judgement
        is_crash = verdict is Verdict.CRASHED
        evidence = (report.stack, report.stderr, report.how) if report and is_crash else ()
        running = departure.running()
        involved = self._waiting_for(departure)
        instructions: list[Instruction] = []
        if verdict is Verdict.CRASHED and report and not report.running:
            instructions += self._charge_unnamed(
                departure, FailedAttempt(rank.place, 0, verdict, cause, *evidence)
            )
        if verdict is Verdict.CRASHED and departure.ran_several:
            verdict = Verdict.BYSTANDER
        if verdict is Verdict.CRASHED and running:
            self.hosts.failed(rank.hello.host, now)
        if verdict is Verdict.CRASHED and departure.succeeded_at:
            instructions += self._blame_hosts(departure.succeeded_at, [rank.place], now)
        attempts = {
            key: FailedAttempt(rank.place, seconds, verdict, cause, *evidence)
            for key, seconds in running.items()
        }
        for key, past in involved:
            past.unreported.discard(departure)
            past.unjudged.discard(departure)
            if key in attempts:
                instructions += self._charge(key, attempts[key], rank.section, now)
        instructions += self._record_after_success(departure, attempts)
        return instructions + self._steer(task.key for task in departure.assigned)

    def _record_after_success(
        self, departure: _WorkerExit, attempts: dict[Hashable, FailedAttempt]
    ) -> Iterator[Instruction]:
        """Record attempts of tasks that have since succeeded. They use no budget, but took time."""
        for key, attempt in attempts.items():
            unjudged = self._unjudged_after_success.get(key, set())
            if departure in unjudged:
                unjudged.remove(departure)
                yield RecordAttempt(key, attempt)
                if not unjudged:
                    del self._unjudged_after_success[key]
                    yield RecordSuccess(key)

    def _charge_unnamed(self, departure: _WorkerExit, attempt: FailedAttempt) -> list[Instruction]:
        """Charge the tasks that awaited inputs on a worker that crashed while it ran nothing."""
        instructions: list[Instruction] = []
        for task in departure.assigned:
            if task.awaits_inputs:
                past = self._pasts.setdefault(task.key, _FailureHistory())
                past.unnamed_crashes += 1
                past.attempts.append(attempt)
                if past.unnamed_crashes >= UNNAMED_CRASH_FACTOR * (self.allowed_failures + 1):
                    instructions.append(RecordAttempt(task.key, attempt))
                    instructions.append(self._fail(task.key, Verdict.CRASHED))
        return instructions

    def _charge(
        self, key: Hashable, attempt: FailedAttempt, section: PoolSection | None, now: float
    ) -> list[Instruction]:
        past = self._pasts.setdefault(key, _FailureHistory())
        past.attempts = [*past.attempts[1 - ATTEMPTS_REMEMBERED :], attempt]
        past.charged += 1
        instructions: list[Instruction] = [RecordAttempt(key, attempt)]
        match attempt.verdict:
            case Verdict.RAISED:
                past.raises.append(attempt.place)
            case Verdict.BYSTANDER:
                past.suspected = True
            case Verdict.CRASHED:
                past.suspected = True
                past.crashes.append(attempt.place)
                if self._counted_crashes(past) > self.allowed_failures:
                    instructions.append(self._fail(key, Verdict.CRASHED))
            case Verdict.LOST:
                instructions += self._count_loss(key, past, section, now)
        return instructions

    def _count_loss(
        self, key: Hashable, past: _FailureHistory, section: PoolSection | None, now: float
    ) -> list[Instruction]:
        # A kill that walks through a section can hit one task several times: that is one loss.
        incident = section.id if section else f"#{len(past.losses)}"
        if incident in past.losses:
            return []
        past.losses[incident] = section
        losses = past.unexplained_losses
        if self.max_losses and losses >= self.max_losses:
            can_ask = section is not None and section.spec.batch_system == "slurm"
            self._at_max_losses[key] = now + (WAIT_FOR_BATCH_SYSTEM if can_ask else WAIT_FOR_SIGNAL)
        return [WarnOfLosses(key, losses)] if losses >= WARN_FROM_LOSS else []

    def _counted_crashes(self, past: _FailureHistory) -> int:
        """Return the number of a task's crashes on hosts that are not banned."""
        return sum(place.host not in self.hosts.banned for place in past.crashes)

    def _fail(self, key: Hashable, verdict: Verdict) -> Fail:
        self._at_max_losses.pop(key, None)
        return Fail(key, verdict, tuple(self._pasts.pop(key).attempts))

    def _steer(self, keys: Iterable[Hashable]) -> list[Instruction]:
        """Work out the steering of these tasks anew, and return the changes."""
        instructions: list[Instruction] = []
        for key in keys:
            past = self._pasts.get(key)
            if past is None:
                continue
            steering = self._steering(key, past)
            if steering != past.steering:
                past.steering = steering
                instructions.append(Steer(key, steering))
            if steering == FREE and not past.attempts:
                del self._pasts[key]
        return instructions

    def _steering(self, key: Hashable, past: _FailureHistory) -> Steering:
        unjudged = [d.rank.place for d in past.unjudged if not d.ran_several]
        crashes = self._counted_crashes(past) + len(unjudged)
        failed_at = [*past.crashes, *past.raises, *unjudged]
        failed_on = frozenset(place.host for place in failed_at)
        in_doubt = (departure.rank.place for departure in past.unjudged)
        last_chance = crashes == self.allowed_failures or past.on_last_retry
        return Steering(
            held=bool(past.unreported)
            or crashes > self.allowed_failures
            or key in self._at_max_losses,
            alone=past.suspected or bool(past.unjudged),
            avoid_hosts=failed_on,
            avoid_sections=frozenset(place.section for place in (*failed_at, *in_doubt)),
            avoid_ranks=frozenset((p.section, p.rank) for p in failed_at if p.rank is not None),
            insist=last_chance and len(failed_on) == 1,
        )

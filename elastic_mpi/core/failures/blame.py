"""What each departure of a worker costs the tasks that were on it."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from elastic_mpi.core.failures.bad_hosts import BadHosts
from elastic_mpi.core.failures.verdicts import crash_settles_at, judge_departure
from elastic_mpi.core.pool.attempts import FailedAttempt, Place, Verdict
from elastic_mpi.core.pool.messages import WorkerEnded
from elastic_mpi.core.pool.sections import PoolSection, Rank

WARN_FROM_LOSS = 3
# If a rank has not reported its departed worker by then, that has only lost its connection.
REPORT_TIMEOUT = 5.0
# How long a task at --max-losses waits for its last loss to be explained.
WAIT_FOR_SIGNAL = 1.0
WAIT_FOR_BATCH_SYSTEM = 45.0
# A task whose input kills the worker that receives it never starts, so no rank can name it.
# It fails after being present at this many times more such crashes than it may cause.
UNNAMED_CRASH_FACTOR = 3
ATTEMPTS_REMEMBERED = 50
_ITS_OWN = (Verdict.RAISED, Verdict.CRASHED, Verdict.BYSTANDER)


@dataclass(frozen=True)
class Unfinished:
    """A task that was on a worker as that left."""

    key: Hashable
    run_id: int
    seconds: float | None  # None if it is not known to have started
    awaits_inputs: bool = False


@dataclass(frozen=True)
class Steering:
    """How a task with a past is placed."""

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
    """The task has succeeded already, and only now are all its earlier attempts recorded."""

    key: Hashable


@dataclass(frozen=True)
class Fail:
    key: Hashable
    verdict: Verdict  # CRASHED or LOST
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
class _Departure:
    rank: Rank
    left_at: float
    assigned: Sequence[Unfinished]
    report: WorkerEnded | None
    succeeded_at: Place | None = None  # where its suspect then did well, before the verdict

    def running(self) -> dict[Hashable, float]:
        """The rank's word if there is one, else what the worker had time to say."""
        if self.report is None:
            return {a.key: a.seconds for a in self.assigned if a.seconds is not None}
        seconds = {task.run_id: task.seconds for task in self.report.running}
        return {a.key: seconds[a.run_id] for a in self.assigned if a.run_id in seconds}

    @property
    def had_company(self) -> bool:
        return self.report is not None and len(self.report.running) > 1


@dataclass(eq=False)
class _Past:
    attempts: list[FailedAttempt] = field(default_factory=list)
    crashes: list[Place] = field(default_factory=list)
    raises: list[Place] = field(default_factory=list)
    losses: dict[str, PoolSection | None] = field(default_factory=dict)
    charged: int = 0  # attempts, also those that are no longer remembered
    unnamed_crashes: int = 0
    suspected: bool = False
    on_last_retry: bool = False
    awaiting: set[_Departure] = field(default_factory=set)  # no word yet of what was running
    provisional: set[_Departure] = field(default_factory=set)  # it was running; no verdict yet
    steering: Steering = FREE

    @property
    def unexplained_losses(self) -> int:
        return sum(section is None or not section.warned for section in self.losses.values())


@dataclass
class Blame:
    """Each method is an event, and returns what to do about it."""

    allowed_failures: int
    max_losses: int
    hosts: BadHosts
    _pasts: dict[Hashable, _Past] = field(default_factory=dict)
    _departures: dict[tuple[str, int], _Departure] = field(default_factory=dict)
    _early_reports: dict[str, WorkerEnded] = field(default_factory=dict)
    _at_max_losses: dict[Hashable, float] = field(default_factory=dict)
    _overtaken: dict[Hashable, set[_Departure]] = field(default_factory=dict)  # by a success

    def worker_left(
        self, rank: Rank, serial: int, assigned: Sequence[Unfinished], now: float
    ) -> list[Instruction]:
        report = self._early_reports.pop(rank.peer, None)
        if report and report.serial != serial:
            report = None
        if not assigned:
            return []
        departure = self._departures[rank.peer, serial] = _Departure(rank, now, assigned, None)
        for task in assigned:
            self._pasts.setdefault(task.key, _Past()).awaiting.add(departure)
        if report:
            return self.worker_ended(rank, report, now)
        return self._review(rank.peer, serial, now) or self._steer(a.key for a in assigned)

    def worker_ended(self, rank: Rank, report: WorkerEnded, now: float) -> list[Instruction]:
        departure = self._departures.get((rank.peer, report.serial))
        if departure is None:
            if rank.worker == report.serial:
                self._early_reports[rank.peer] = report
            return []
        departure.report = report
        running = departure.running()
        for key, past in self._involved(departure):
            past.awaiting.discard(departure)
            if key in running:
                past.provisional.add(departure)
        verdict = self._review(rank.peer, report.serial, now)
        return verdict or self._steer(a.key for a in departure.assigned)

    def stock_worker_left(
        self, place: Place, assigned: Sequence[Unfinished], expected: bool, now: float
    ) -> list[Instruction]:
        """A worker without a rank has left. Nobody can say that it crashed."""
        verdict = Verdict.CANCELLED if expected else Verdict.LOST
        todo: list[Instruction] = []
        for a in assigned:
            if a.seconds is not None:
                attempt = FailedAttempt(place, a.seconds, verdict, "a worker without a rank left")
                todo += self._charge(a.key, attempt, None, now)
        return todo + self._steer(a.key for a in assigned)

    def interrupted(
        self, key: Hashable, attempt: FailedAttempt, now: float, section: PoolSection | None = None
    ) -> list[Instruction]:
        """A task's outcome was not believed, or `section` has lost one of the task's ranks."""
        return self._charge(key, attempt, section, now) + self._steer([key])

    def raised(
        self, key: Hashable, attempt: FailedAttempt, retries_left: int, now: float
    ) -> list[Instruction]:
        self.hosts.failed(attempt.place.host, now)
        todo = self._charge(key, attempt, None, now)
        self._pasts[key].on_last_retry = retries_left == 1
        return todo + self._steer([key])

    def succeeded(self, key: Hashable, place: Place, now: float) -> list[Instruction]:
        self.hosts.succeeded(place.host, now)
        if (past := self._pasts.get(key)) is None:
            return []
        if past.provisional:
            self._overtaken.setdefault(key, set()).update(past.provisional)
        failed_at = [*past.crashes, *past.raises]
        unjudged = {d.rank.hello.host: d for d in past.provisional}
        for host in unjudged.keys() - {failure.host for failure in failed_at}:
            unjudged[host].succeeded_at = place
        return self.forget(key) + self._weigh_hosts(place, failed_at, now)

    def awaits_verdict(self, key: Hashable) -> bool:
        """Whether a task that has succeeded has an earlier attempt that is yet to be recorded."""
        return key in self._overtaken

    def lift_ban(self, host: str) -> list[Instruction]:
        """What has crashed there stays forgiven."""
        self.hosts.lift(host)
        for past in self._pasts.values():
            past.crashes = [place for place in past.crashes if place.host != host]
        return [LiftBan(host), *self._steer(list(self._pasts))]

    def forget(self, key: Hashable) -> list[Instruction]:
        """The task has ended. If it is ever run again, it has a fresh budget."""
        past = self._pasts.pop(key, None)
        self._at_max_losses.pop(key, None)
        return [Steer(key, FREE)] if past and past.steering != FREE else []

    def pasts(self) -> Iterator[tuple[Hashable, list[FailedAttempt]]]:
        """For a successor: the attempts that count against each task."""
        for key, past in self._pasts.items():
            lost = [attempt for attempt in past.attempts if attempt.verdict is Verdict.LOST]
            own = [attempt for attempt in past.attempts if attempt.verdict in _ITS_OWN]
            if attempts := lost[len(lost) - min(len(lost), past.unexplained_losses) :] + own:
                yield key, attempts

    def inherit(
        self, key: Hashable, attempts: Iterable[FailedAttempt], now: float
    ) -> list[Instruction]:
        """The last coordinator has recorded these already."""
        todo = [step for attempt in attempts for step in self._charge(key, attempt, None, now)]
        return [step for step in todo if isinstance(step, Fail)] + self._steer([key])

    def steering_of(self, key: Hashable) -> Steering:
        past = self._pasts.get(key)
        return past.steering if past else FREE

    def attempts_of(self, key: Hashable) -> int:
        """Those that await a verdict count too."""
        past = self._pasts.get(key)
        return past.charged + len(past.provisional) if past else 0

    def tick(self, now: float) -> list[Instruction]:
        todo: list[Instruction] = []
        for (peer, serial), departure in list(self._departures.items()):
            todo += self._review(peer, serial, now)
            rank, report = departure.rank, departure.report
            due = report is None or now >= crash_settles_at(rank, report, departure.left_at)
            if due and (peer, serial) in self._departures:
                is_late = report is None and now - departure.left_at > REPORT_TIMEOUT
                is_ordered = rank.replace_worker == serial
                todo.append(EndWorker(rank, serial) if is_late and not is_ordered else Probe(rank))
        for key, deadline in list(self._at_max_losses.items()):
            if self._pasts[key].unexplained_losses < self.max_losses:
                del self._at_max_losses[key]
                todo += self._steer([key])
            elif now >= deadline:
                todo.append(self._fail(key, Verdict.LOST))
        for host in self.hosts.expired(now):
            todo += self.lift_ban(host)
        return todo

    def _weigh_hosts(self, success: Place, failures: list[Place], now: float) -> list[Instruction]:
        banned = self.hosts.cleared(sorted({p.host for p in failures} - {success.host}), now)
        return [*map(BanHost, banned), *self._steer(list(self._pasts))] if banned else []

    def _involved(self, departure: _Departure) -> list[tuple[Hashable, _Past]]:
        pasts = ((a.key, self._pasts.get(a.key)) for a in departure.assigned)
        return [
            (key, past)
            for key, past in pasts
            if past and (departure in past.awaiting or departure in past.provisional)
        ]

    def _review(self, peer: str, serial: int, now: float) -> list[Instruction]:
        departure = self._departures[peer, serial]
        rank, report = departure.rank, departure.report
        judgement = judge_departure(rank, report, departure.left_at)
        if judgement is None:
            return []
        del self._departures[peer, serial]
        verdict, cause = judgement
        is_crash = verdict is Verdict.CRASHED
        evidence = (report.stack, report.stderr, report.how) if report and is_crash else ()
        running = departure.running()
        involved = self._involved(departure)
        todo: list[Instruction] = []
        if verdict is Verdict.CRASHED and report and not report.running:
            todo += self._charge_unnamed(
                departure, FailedAttempt(rank.place, 0, verdict, cause, *evidence)
            )
        if verdict is Verdict.CRASHED and departure.had_company:
            verdict = Verdict.BYSTANDER
        if verdict is Verdict.CRASHED and running:
            self.hosts.failed(rank.hello.host, now)
        if verdict is Verdict.CRASHED and departure.succeeded_at:
            todo += self._weigh_hosts(departure.succeeded_at, [rank.place], now)
        attempts = {
            key: FailedAttempt(rank.place, seconds, verdict, cause, *evidence)
            for key, seconds in running.items()
        }
        for key, past in involved:
            past.awaiting.discard(departure)
            past.provisional.discard(departure)
            if key in attempts:
                todo += self._charge(key, attempts[key], rank.section, now)
        todo += self._record_overtaken(departure, attempts)
        return todo + self._steer(a.key for a in departure.assigned)

    def _record_overtaken(
        self, departure: _Departure, attempts: dict[Hashable, FailedAttempt]
    ) -> Iterator[Instruction]:
        """They cost their tasks nothing any more, but they did take time."""
        for key, attempt in attempts.items():
            if departure in (unjudged := self._overtaken.get(key, set())):
                unjudged.remove(departure)
                yield RecordAttempt(key, attempt)
                if not unjudged:
                    del self._overtaken[key]
                    yield RecordSuccess(key)

    def _charge_unnamed(self, departure: _Departure, attempt: FailedAttempt) -> list[Instruction]:
        todo: list[Instruction] = []
        for task in departure.assigned:
            if task.awaits_inputs:
                past = self._pasts.setdefault(task.key, _Past())
                past.unnamed_crashes += 1
                past.attempts.append(attempt)
                if past.unnamed_crashes >= UNNAMED_CRASH_FACTOR * (self.allowed_failures + 1):
                    todo += [RecordAttempt(task.key, attempt)]
                    todo += [self._fail(task.key, Verdict.CRASHED)]
        return todo

    def _charge(
        self, key: Hashable, attempt: FailedAttempt, section: PoolSection | None, now: float
    ) -> list[Instruction]:
        past = self._pasts.setdefault(key, _Past())
        past.attempts = [*past.attempts[1 - ATTEMPTS_REMEMBERED :], attempt]
        past.charged += 1
        todo: list[Instruction] = [RecordAttempt(key, attempt)]
        match attempt.verdict:
            case Verdict.RAISED:
                past.raises.append(attempt.place)
            case Verdict.BYSTANDER:
                past.suspected = True
            case Verdict.CRASHED:
                past.suspected = True
                past.crashes.append(attempt.place)
                if self._strikes(past) > self.allowed_failures:
                    todo.append(self._fail(key, Verdict.CRASHED))
            case Verdict.LOST:
                todo += self._count_loss(key, past, attempt, section, now)
        return todo

    def _count_loss(
        self,
        key: Hashable,
        past: _Past,
        attempt: FailedAttempt,
        section: PoolSection | None,
        now: float,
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

    def _strikes(self, past: _Past) -> int:
        return sum(place.host not in self.hosts.banned for place in past.crashes)

    def _fail(self, key: Hashable, verdict: Verdict) -> Fail:
        self._at_max_losses.pop(key, None)
        return Fail(key, verdict, tuple(self._pasts.pop(key).attempts))

    def _steer(self, keys: Iterable[Hashable]) -> list[Instruction]:
        todo: list[Instruction] = []
        for key in keys:
            if (past := self._pasts.get(key)) is None:
                continue
            steering = self._steering(key, past)
            if steering != past.steering:
                past.steering = steering
                todo.append(Steer(key, steering))
            if steering == FREE and not past.attempts:
                del self._pasts[key]
        return todo

    def _steering(self, key: Hashable, past: _Past) -> Steering:
        unjudged = [d.rank.place for d in past.provisional if not d.had_company]
        strikes = self._strikes(past) + len(unjudged)
        failed_at = [*past.crashes, *past.raises, *unjudged]
        failed_on = frozenset(place.host for place in failed_at)
        in_doubt = (departure.rank.place for departure in past.provisional)
        last_chance = strikes == self.allowed_failures or past.on_last_retry
        return Steering(
            held=bool(past.awaiting)
            or strikes > self.allowed_failures
            or key in self._at_max_losses,
            alone=past.suspected or bool(past.provisional),
            avoid_hosts=failed_on,
            avoid_sections=frozenset(place.section for place in (*failed_at, *in_doubt)),
            avoid_ranks=frozenset((p.section, p.rank) for p in failed_at if p.rank is not None),
            insist=last_chance and len(failed_on) == 1,
        )

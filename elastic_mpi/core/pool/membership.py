"""Tracks who is in the pool, as ranks join, fall silent, are warned and leave."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import msgspec

from elastic_mpi.core.clock import AwakeClock
from elastic_mpi.core.pool.messages import (
    OUTPUT_EVERY,
    Barrier,
    Beat,
    Goodbye,
    Hello,
    Message,
    Orders,
    Receipt,
    Stale,
    Welcome,
    WorkerEnded,
)
from elastic_mpi.core.pool.reasons import BY_EXIT, BY_SIGNAL, EndReason, Preemption
from elastic_mpi.core.pool.sections import PoolSection, Rank, SectionState
from elastic_mpi.core.pool.worker_lease import UNPUBLISHED

# A batch system kills a section's processes one by one, up to 300 ms apart.
SETTLE = 0.5
# A kill takes each worker once, so a rank whose worker exits again this soon has another cause.
REPEATED_EXIT = 5.0
# After so long a silence, the kernel may have closed the connections of a rank that still lives.
CONNECTIONS_TIME_OUT = 60.0
# A rank whose tasks can hold its GIL may be silent for this long, as by Dask's own worker-ttl.
GIL_TIMEOUT = 300.0
# An ended section stays known for this long, as the batch system's explanation can come late.
REMEMBER = 600.0
MOST_REMEMBERED = 1000
# A name comes back without a number only when the history has long forgotten its sections.
MOST_NAMES = 3000
MAX_WALLTIME_MARGIN = 60.0
OUTPUTS_A_SECOND = 200  # In a large pool, the ranks together send their output at this rate.


@dataclass(frozen=True)
class Send:
    peer: str
    message: Message


@dataclass(frozen=True)
class Evict:
    """Remove the worker of a rank that is gone."""

    rank: Rank


@dataclass(frozen=True)
class SectionChanged:
    """Record and announce the new state of a section."""

    section: PoolSection


Instruction = Send | Evict | SectionChanged


@dataclass
class Membership:
    """The sections and ranks of a pool.

    Each public method is an event or an order. It returns the instructions that follow, if any.
    """

    lost_after: float
    versions: dict[str, str] = field(default_factory=dict)
    worker_ttl: float | None = None
    scheduler_file: str | None = None
    sections: dict[str, PoolSection] = field(default_factory=dict)
    ranks: dict[str, Rank] = field(default_factory=dict)
    # The key is the id of the section's spec.
    latest: dict[str, PoolSection] = field(default_factory=dict)
    stopping: str | None = None
    heard_at: float = -math.inf  # This is when any rank was last heard.
    removed_at: float = -math.inf  # This is when any rank was last removed.
    _live: dict[str, PoolSection] = field(default_factory=dict)  # The key is as for `latest`.
    _names: Counter[str] = field(default_factory=Counter)
    _earlier_ids: frozenset[str] = frozenset()  # Sections had these ids under earlier coordinators.
    # This maps the id of a spec to the id that its section had under the last coordinator.
    _returning: dict[str, str] = field(default_factory=dict)
    _banned_hosts: dict[str, str] = field(default_factory=dict)
    _work_waits: bool = False
    _listening: AwakeClock = field(default_factory=AwakeClock)
    _listens_until: float = math.inf
    _counted_at: float = float("-inf")

    def inherit_ids(self, earlier_ids: Iterable[str], returning: Mapping[str, str]) -> None:
        """Take over the ids of the last coordinator, so that a returning section keeps its id."""
        self._returning = dict(returning)
        self._earlier_ids = frozenset({*earlier_ids, *returning.values()})

    @property
    def listened(self) -> float:
        """Return the seconds for which the coordinator has listened, less its own stalls."""
        return self._listening.seconds

    def published(self, listened: float) -> None:
        """Note that ranks can now read this listening time, so the true one must stay near it."""
        self._listens_until = listened + UNPUBLISHED

    def stop_listening(self) -> None:
        """Count nobody's silence until the next call of `published`."""
        self._listens_until = self.listened

    def heard(self, peer: str, message: Message, now: float) -> list[Instruction]:
        """Take in a message from a rank."""
        rank = self.ranks.get(peer)
        self.heard_at = now
        if isinstance(message, Hello):
            return self._hello(peer, message, now)
        if rank is None:
            return [] if isinstance(message, Goodbye) else [Send(peer, Stale())]
        rank.heard_at = now
        rank.heard_on = self._listen(now)
        match message:
            case Beat():
                return self._beat(rank, message, now)
            case WorkerEnded(how=how):
                self._worker_ended(rank, how, now)
                return [self._orders(rank, now)]
            case Goodbye():
                return self._goodbye(rank, message, now)
        return []

    def unreachable(self, peer: str, now: float) -> list[Instruction]:
        """Note that a rank's connection has closed. While its worker's is open, it may return."""
        rank = self.ranks.get(peer)
        if rank is None or rank.worker is not None:
            return []
        if now - rank.heard_at > CONNECTIONS_TIME_OUT:
            return []
        # A rank that was told to leave has closed on purpose, and its goodbye is on the way.
        if rank.leave and now - rank.heard_at < self.lost_after:
            rank.said_goodbye = True
            return self._remove(rank, rank.leave, now)
        return self._vanish(rank, "its connections closed", now)

    def worker_joined(self, rank: Rank, serial: int) -> list[Instruction]:
        rank.worker = serial
        rank.awaits_worker = False
        if rank.section.state is SectionState.STARTING:
            rank.section.move(SectionState.ACTIVE)
            return [SectionChanged(rank.section)]
        return []

    def worker_left(self, rank: Rank, serial: int, now: float) -> list[Instruction]:
        if rank.worker == serial:
            rank.worker = None
        return self.probe(rank, now)

    def probe(self, rank: Rank, now: float) -> list[Instruction]:
        """Ask a rank for a sign of life. `rank.answered_at` moves when that comes."""
        if rank.gone:
            return []
        if rank.answered_at >= rank.probed_at:
            rank.probe += 1
            rank.probed_at = now
        return [self._orders(rank, now)]

    def drain(self, section: PoolSection, reason: str, now: float) -> list[Instruction]:
        """Let a section finish its running tasks and save its results, and give it no new task."""
        if section.state not in (SectionState.STARTING, SectionState.ACTIVE):
            return []
        section.warned = True
        section.move(SectionState.DRAINING, reason)
        return [
            SectionChanged(section),
            *(self._orders(rank, now) for rank in section.ranks.values()),
        ]

    def dismiss(self, rank: Rank, reason: str, now: float) -> list[Instruction]:
        """Tell a rank to leave now."""
        if rank.gone or rank.leave:
            return []
        rank.leave = reason
        return [self._orders(rank, now)]

    def replace_worker(
        self, rank: Rank, serial: int | None, now: float, because: str | None = None
    ) -> list[Instruction]:
        """Have a rank replace its worker. With `because`, the worker gets no time to close."""
        rank.replace_worker = serial
        rank.replace_because = because
        return [self._orders(rank, now)]

    def end_runs(self, rank: Rank, run_ids: tuple[int, ...], now: float) -> list[Instruction]:
        """Have a rank end the subprocesses of these attempts."""
        rank.end_runs = run_ids
        return [self._orders(rank, now)]

    def bar(self, rank: Rank, barrier: Barrier, now: float) -> list[Instruction]:
        """Have a rank keep its worker from beginning a task until it has passed a barrier."""
        rank.barrier = barrier
        return [self._orders(rank, now)]

    def work_waits(self, waits: bool) -> None:
        """Note whether tasks wait for a worker. Each rank hears of it with its next orders."""
        self._work_waits = waits

    def stop(self, reason: str, now: float) -> list[Instruction]:
        """Dismiss all ranks, including those that join from now on."""
        self.stopping = reason
        for section in self._live.values():
            section.warned = True
        return [todo for rank in self.ranks.values() for todo in self.dismiss(rank, reason, now)]

    def ban_host(self, host: str, reason: str, now: float) -> list[Instruction]:
        """Drain the sections on a host, including those that join until the ban is lifted."""
        self._banned_hosts[host] = reason
        on_host = [section for section in self._live.values() if host in section.hosts]
        return [todo for section in on_host for todo in self.drain(section, reason, now)]

    def lift_ban(self, host: str) -> None:
        del self._banned_hosts[host]

    def job_ends_in(self, section: PoolSection, seconds: float, now: float) -> list[Instruction]:
        """Take in the batch system's time limit. It cannot extend one that the user has given."""
        ends_at = now + seconds
        given = any(rank.hello.walltime_given for rank in section.ranks.values())
        if given and section.ends_at is not None:
            ends_at = min(ends_at, section.ends_at)
        if not section.live or (section.ends_at is not None and abs(ends_at - section.ends_at) < 3):
            return []
        section.ends_at = ends_at
        return [
            SectionChanged(section),
            *(self._orders(rank, now) for rank in section.ranks.values()),
        ]

    def job_logs_to(self, section: PoolSection, log: str) -> None:
        section.spec = msgspec.structs.replace(section.spec, log=log)

    def section_busy(self, section: PoolSection, now: float) -> None:
        section.busy_at = now

    def subprocess_signalled(self, rank: Rank, now: float) -> None:
        """Note that a task's subprocess died of a signal, which may begin a cancellation."""
        rank.section.disturbed_at = now

    def job_explained(
        self, section: PoolSection, cause: str, cancellation: bool, now: float
    ) -> list[Instruction]:
        """Take in why the batch system stopped a section's job, which may excuse its loss."""
        if section.live:
            return self.drain(section, cause, now) if cancellation else []
        before = section.state, section.reason
        if section.state is SectionState.LOST and cancellation:
            section.warned = True
            section.move(SectionState.CANCELLED, cause)
        elif section.state is SectionState.LOST or (
            cancellation and section.state is not SectionState.FAILED
        ):
            section.reason = cause
        return [] if (section.state, section.reason) == before else [SectionChanged(section)]

    def tick(self, now: float) -> list[Instruction]:
        """Act on the passing of time. Call this several times a second."""
        self._listen(now)
        todo: list[Instruction] = []
        for section in list(self._live.values()):
            todo += self._review(section, now)
        if now - self._counted_at >= min(1.0, self.lost_after / 10):
            self._counted_at = now
            todo += self._remove_silent_ranks(now)
            self._forget_old_sections(now)
        return todo

    def _listen(self, now: float) -> float:
        return self._listening.read(now, at_most=self._listens_until)

    def _timeout_for(self, rank: Rank) -> float:
        gil_timeout = GIL_TIMEOUT if rank.hello.shares_gil else 0.0
        return max(self.lost_after, gil_timeout, rank.section.least_timeout)

    def _hello(self, peer: str, hello: Hello, now: float) -> list[Instruction]:
        todo: list[Instruction] = []
        rank = self.ranks.get(peer)
        if rank is None:
            section = self._live.get(hello.spec.id)
            if section is None:
                section = self._new_section(hello, now)
                todo.append(SectionChanged(section))
            rank = Rank(peer, section, hello, now)
            self.ranks[peer] = rank
            section.ranks[peer] = rank
            rank.leave = self.stopping
            rank.awaits_worker = hello.brings is not None
            section.warned |= self.stopping is not None
            section.hosts.add(hello.host)
            rank.timeout = self._timeout_for(rank)
            if hello.was_suspended:
                todo += self._excuse_last_stay(section, now)
            if hello.host in self._banned_hosts:
                todo += self.drain(section, self._banned_hosts[hello.host], now)
        rank.heard_at = now
        rank.heard_on = self._listen(now)
        welcome = Welcome(
            rank.section.id,
            rank.section.name_is_taken,
            self.lost_after / 4,
            self.versions,
            self.worker_ttl,
            self.scheduler_file,
        )
        return [Send(peer, welcome), *todo, self._orders(rank, now)]

    def _excuse_last_stay(self, section: PoolSection, now: float) -> list[Instruction]:
        """Count it as a suspension, and not as a loss, that these ranks were given up before."""
        last = section.last_stay
        section.last_stay = None
        if last is None or last.state is not SectionState.LOST:
            return []
        return self.job_explained(last, Preemption.JOB_SUSPENDED, True, now)

    def _new_section(self, hello: Hello, now: float) -> PoolSection:
        name = hello.spec.name
        id_ = self._returning.pop(hello.spec.id, None) or self._new_id(name)
        taken = any(s.spec.name == name and not s.name_is_taken for s in self._live.values())
        section = PoolSection(id_, hello.spec, now, taken, idle_exit=hello.idle_exit, busy_at=now)
        if hello.ends_in is not None:
            section.ends_at = now + hello.ends_in
        section.allocated_at = now - hello.allocated_for
        section.cores_per_thread = hello.cores_per_thread
        section.usual_suspension = hello.spec.usual_suspension
        if last := self.latest.get(hello.spec.id):
            section.last_stay = last
            last.last_stay = None
        self.sections[id_] = section
        self._live[hello.spec.id] = section
        self.latest[hello.spec.id] = section
        return section

    def _new_id(self, name: str) -> str:
        if len(self._names) > MOST_NAMES:
            del self._names[next(iter(self._names))]
        while True:
            # The name that was used last goes to the end.
            self._names[name] = self._names.pop(name, 0) + 1
            id_ = name if self._names[name] == 1 else f"{name}#{self._names[name]}"
            if id_ not in self.sections and id_ not in self._earlier_ids:
                return id_

    def _beat(self, rank: Rank, beat: Beat, now: float) -> list[Instruction]:
        section = rank.section
        section.usual_suspension = max(section.usual_suspension, beat.usual_suspension)
        rank.timeout = self._timeout_for(rank)
        rank.receipt = Receipt(beat.sent_at, rank.heard_on, rank.timeout)
        rank.scratch_trouble = beat.scratch_trouble
        rank.barred = beat.barred
        if beat.probe == rank.probe:
            rank.answered_at = rank.probed_at
        if beat.worker_signalled and section.worker_signalled_at is None:
            section.worker_signalled_at = now
            section.disturbed_at = now
        todo: list[Instruction] = []
        if beat.warning and not rank.warned:
            rank.warned = True
            section.disturbed_at = now
            todo = self.drain(section, beat.preemption or beat.warning, now)
        return todo or [self._orders(rank, now)]

    def _worker_ended(self, rank: Rank, how: EndReason, now: float) -> None:
        """Note a worker's death. If it may be one step of a kill, it delays other verdicts."""
        rank.awaits_worker = False
        if how in BY_SIGNAL or (how in BY_EXIT and now - rank.exited_at > REPEATED_EXIT):
            rank.section.disturbed_at = now
        if how in BY_EXIT:
            rank.exited_at = now

    def _goodbye(self, rank: Rank, goodbye: Goodbye, now: float) -> list[Instruction]:
        rank.said_goodbye = True
        if goodbye.failed:
            rank.section.failure = goodbye.reason
        return self._remove(rank, goodbye.preemption or goodbye.reason, now)

    def _vanish(self, rank: Rank, reason: str, now: float) -> list[Instruction]:
        """Remove a rank that went without a goodbye, and put the rest of its section on hold."""
        section = rank.section
        section.vanished_at = now
        section.disturbed_at = now
        todo = self._remove(rank, reason, now)
        if section.live and not section.on_hold:
            section.on_hold = True
            todo.insert(0, SectionChanged(section))
        return todo

    def _remove(self, rank: Rank, reason: str, now: float) -> list[Instruction]:
        section = rank.section
        rank.gone = True
        self.removed_at = now
        del self.ranks[rank.peer], section.ranks[rank.peer]
        if section.ranks:
            return [Evict(rank)]
        if section.failure:
            section.move(SectionState.FAILED, section.failure)
        elif rank.said_goodbye and not (section.on_hold and section.warned):
            section.move(SectionState.LEFT, section.reason or reason)
        elif section.warned:
            section.move(SectionState.CANCELLED, section.reason or reason)
        else:
            section.move(SectionState.LOST, reason)
        section.ended_at = now
        section.on_hold = False
        del self._live[section.spec.id]
        return [Evict(rank), SectionChanged(section)]

    def _review(self, section: PoolSection, now: float) -> list[Instruction]:
        todo: list[Instruction] = []
        if section.on_hold:
            todo += self._review_hold(section, now)
        if section.ends_at is not None:
            margin = walltime_margin(section.ends_at - section.joined_at)
            if now >= section.ends_at - margin:
                todo += self.drain(section, "its walltime is nearly over", now)
        if section.state is SectionState.STARTING:
            section.busy_at = now
        elif section.idle_exit is not None and now - section.busy_at >= section.idle_exit:
            todo += self.drain(section, f"idle for {section.idle_exit:g} s (--idle-exit)", now)
        return todo

    def _review_hold(self, section: PoolSection, now: float) -> list[Instruction]:
        """Let the siblings of a vanished rank work again once they outlive the settling time."""
        settled_at = section.disturbed_at + SETTLE
        if now < settled_at:
            return []
        absent = [rank for rank in section.ranks.values() if rank.answered_at < settled_at]
        if absent:
            return [todo for rank in absent for todo in self.probe(rank, now)]
        section.on_hold = False
        return [SectionChanged(section)]

    def _remove_silent_ranks(self, now: float) -> list[Instruction]:
        todo: list[Instruction] = []
        for rank in list(self.ranks.values()):
            if self.listened - rank.heard_on > rank.timeout:
                todo += self._vanish(rank, f"silent for {rank.timeout:.4g} s (--lost-after)", now)
        return list(dict.fromkeys(todo))  # A section may go on hold and end in one step.

    def _forget_old_sections(self, now: float) -> None:
        ended = [(s.ended_at, s) for s in self.sections.values() if s.ended_at is not None]
        ended.sort(key=lambda pair: pair[0], reverse=True)
        for place, (ended_at, section) in enumerate(ended):
            if place >= MOST_REMEMBERED or now - ended_at > REMEMBER:
                del self.sections[section.id]
                if self.latest[section.spec.id] is section:
                    del self.latest[section.spec.id]

    def _orders(self, rank: Rank, now: float) -> Send:
        section = rank.section
        orders = Orders(
            probe=rank.probe,
            drain=section.reason if section.state is SectionState.DRAINING else None,
            leave=rank.leave,
            replace_worker=rank.replace_worker,
            ends_in=None if section.ends_at is None else section.ends_at - now,
            replace_because=rank.replace_because,
            end_runs=rank.end_runs,
            work_waits=self._work_waits,
            output_every=max(OUTPUT_EVERY, len(self.ranks) / OUTPUTS_A_SECOND),
            receipt=rank.receipt,
            barrier=rank.barrier,
        )
        return Send(rank.peer, orders)


def walltime_margin(walltime: float) -> float:
    """Return how long before its walltime ends a section drains, or a coordinator hands over."""
    return min(MAX_WALLTIME_MARGIN, walltime / 5)

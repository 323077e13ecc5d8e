"""The central rule: did the rank outlive its worker?

Both functions look at the evidence so far and return None while it is too early to say.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from elastic_mpi.core.pool.attempts import Verdict
from elastic_mpi.core.pool.membership import SETTLE
from elastic_mpi.core.pool.messages import WorkerEnded
from elastic_mpi.core.pool.reasons import IN_GOOD_ORDER, Ending
from elastic_mpi.core.pool.sections import Rank

# A section must stay undisturbed for so many seconds before a death in it counts as a crash. No
# cancellation looks like a fault, a freeze or the memory limit. Any cancellation can look like a
# signal, and may spend a few of its steps on processes that the pool does not see.
CRASH_SETTLE = {
    Ending.FAULTED: 0,
    Ending.MEMORY: 0,
    Ending.FROZEN: 0,
    Ending.STOPPED: 0,
    Ending.TTL_EXCEEDED: 0,
    Ending.EXITED: SETTLE,
    Ending.RAISED: SETTLE,
    Ending.KILLED: 3 * SETTLE,
    Ending.SIGNALLED: 3 * SETTLE,
}
# Bounds for a section in which something dies all the time.
MAX_CRASH_SETTLE = 60.0
MAX_OUTCOME_SETTLE = 20.0


def crash_settles_at(rank: Rank, report: WorkerEnded, left_at: float) -> float:
    settled_at = max(left_at, rank.section.disturbed_at) + CRASH_SETTLE.get(report.how, SETTLE)
    return min(settled_at, left_at + MAX_CRASH_SETTLE)


def judge_departure(
    rank: Rank, report: WorkerEnded | None, left_at: float
) -> tuple[Verdict, str] | None:
    """Why a worker left, and the cause in words."""
    section = rank.section
    if report is None and not rank.gone:  # Its tasks may still run, so they must not move yet.
        return None
    if report and CRASH_SETTLE.get(report.how) == 0:
        return Verdict.CRASHED, report.cause
    if section.warned:
        return Verdict.CANCELLED, section.reason or "the pool is stopping"
    if report and report.how in IN_GOOD_ORDER:
        return Verdict.CANCELLED, report.cause
    if rank.said_goodbye:
        return Verdict.CANCELLED, section.reason or "its rank left"
    if rank.gone or report is None:
        return Verdict.LOST, section.reason or "its rank vanished too"
    if section.vanished_at is not None and section.vanished_at >= left_at - SETTLE:
        return Verdict.LOST, "other ranks of its section vanished with it"
    if rank.answered_at >= crash_settles_at(rank, report, left_at):
        return Verdict.CRASHED, report.cause
    return None


@dataclass(frozen=True)
class HeldOutcome:
    """A task has returned or raised, but had subprocesses, which a cancellation may have hit."""

    rank: Rank
    started_at: float
    ended_at: float
    signalled: bool  # one of them is known to have died of a cancellation's kind of signal
    shielded: bool = False  # no warning can have reached them, only a kill
    team: Sequence[Rank] = ()  # if its MPI program has failed, as it would for the loss of any

    def unheard(self) -> list[Rank]:
        return [rank for rank in self.team if rank.answered_at < self.ended_at + SETTLE]


def judge_outcome(held: HeldOutcome, now: float) -> bool | None:
    """Whether to believe the outcome."""
    section = held.rank.section
    signalled_at = section.worker_signalled_at
    worker_signalled = signalled_at is not None and signalled_at >= held.started_at
    worker_signalled = worker_signalled and not held.shielded
    vanished = section.vanished_at is not None and section.vanished_at >= held.started_at
    if (section.warned and (worker_signalled or held.signalled)) or (vanished and held.signalled):
        return False
    if (held.team and section.warned) or any(rank.gone for rank in held.team):
        return False
    if held.unheard():  # they answer, or are given up
        return None
    calm_since = max(held.ended_at, section.disturbed_at)
    if now >= min(calm_since + SETTLE, held.ended_at + MAX_OUTCOME_SETTLE):
        return True
    return None

"""Tells a task's crash from the end of its job, by whether the rank outlived its worker.

Both `judge_` functions weigh the evidence so far, and return None while it is too early to say.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from elastic_mpi.core.pool.attempts import Verdict
from elastic_mpi.core.pool.membership import SETTLE
from elastic_mpi.core.pool.messages import WorkerEnded
from elastic_mpi.core.pool.reasons import IN_GOOD_ORDER, EndReason
from elastic_mpi.core.pool.sections import Rank

# A section must stay undisturbed for this many seconds before a death in it counts as a crash. No
# cancellation looks like a fault, a freeze or the memory limit. Any cancellation can look like a
# signal, and may spend a few of its steps on processes that the pool does not see.
CRASH_SETTLE = {
    EndReason.FAULTED: 0,
    EndReason.MEMORY: 0,
    EndReason.FROZEN: 0,
    EndReason.STOPPED: 0,
    EndReason.TTL_EXCEEDED: 0,
    EndReason.EXITED: SETTLE,
    EndReason.RAISED: SETTLE,
    EndReason.KILLED: 3 * SETTLE,
    EndReason.SIGNALLED: 3 * SETTLE,
}
# These bound the waits in a section in which something dies all the time.
MAX_CRASH_SETTLE = 60.0
MAX_OUTCOME_SETTLE = 20.0


def crash_settles_at(rank: Rank, report: WorkerEnded, left_at: float) -> float:
    """Return the time until which the rank must live for its worker's death to be a crash."""
    settled_at = max(left_at, rank.section.disturbed_at) + CRASH_SETTLE.get(report.how, SETTLE)
    return min(settled_at, left_at + MAX_CRASH_SETTLE)


def judge_departure(
    rank: Rank, report: WorkerEnded | None, left_at: float
) -> tuple[Verdict, str] | None:
    """Return the verdict on a worker that has left, with the cause in words."""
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
    """The outcome of a task whose subprocesses a cancellation may have hit."""

    rank: Rank
    started_at: float
    ended_at: float
    signalled: bool  # One of them is known to have died of a signal that a cancellation sends.
    shielded: bool = False  # No warning can have reached them, only a kill.
    # These are the ranks of its MPI program if that failed, as it would for the loss of any.
    rank_group: Sequence[Rank] = ()

    def silent_ranks(self) -> list[Rank]:
        """Return the ranks of the group that have not yet shown that they outlived the task."""
        return [rank for rank in self.rank_group if rank.answered_at < self.ended_at + SETTLE]


def judge_outcome(held: HeldOutcome, now: float) -> bool | None:
    """Return whether to believe the outcome."""
    section = held.rank.section
    signalled_at = section.worker_signalled_at
    worker_signalled = signalled_at is not None and signalled_at >= held.started_at
    worker_signalled = worker_signalled and not held.shielded
    vanished = section.vanished_at is not None and section.vanished_at >= held.started_at
    if (section.warned and (worker_signalled or held.signalled)) or (vanished and held.signalled):
        return False
    if (held.rank_group and section.warned) or any(rank.gone for rank in held.rank_group):
        return False
    if held.silent_ranks():  # They will answer, or be given up.
        return None
    calm_since = max(held.ended_at, section.disturbed_at)
    if now >= min(calm_since + SETTLE, held.ended_at + MAX_OUTCOME_SETTLE):
        return True
    return None

"""Works out what runs have cost, in the core-seconds that a site bills."""

from __future__ import annotations

from collections.abc import Iterable

import msgspec
from msgspec import Struct

from elastic_mpi.core.history.fold import History


class BilledAllocation(Struct, array_like=True):
    """One start of a batch job, with the cores that it is billed for."""

    cores: int
    began_at: float
    ended_at: float

    @property
    def core_seconds(self) -> float:
        return self.cores * max(0.0, self.ended_at - self.began_at)


class Bill(Struct):
    """The core-seconds of one or more runs. The field names are part of a stored format."""

    runs: int = 0
    used: float = 0.0  # This went into attempts that gave a result, or that reached a checkpoint.
    lost: float = 0.0  # This was lost to churn, in interrupted and in repeated attempts.
    failed: float = 0.0
    # One job can have several sections, in several runs, and is billed once.
    allocations: dict[str, BilledAllocation] = {}
    settled: float = 0.0  # This is the cost of the allocations that are no longer known one by one.

    @property
    def allocated(self) -> float:
        return self.settled + sum(each.core_seconds for each in self.allocations.values())

    def include(self, name: str, allocation: BilledAllocation) -> None:
        """Add an allocation, or widen the one of the same name."""
        known = self.allocations.get(name, allocation)
        self.allocations[name] = BilledAllocation(
            max(known.cores, allocation.cores),
            min(known.began_at, allocation.began_at),
            max(known.ended_at, allocation.ended_at),
        )

    def settle_all_but(self, names: Iterable[str]) -> None:
        """Fold all other allocations into `settled`, so that the bill stays small."""
        for name in self.allocations.keys() - names:
            self.settled += self.allocations.pop(name).core_seconds


def bill_of(history: History, now: float) -> Bill:
    """Return the bill of the latest coordinator's run. Each earlier one has its own journal."""
    pool = history.pool
    totals = history.totals
    sections = history.sections.values()
    without_cores = 0.0 if pool.takeovers else totals.forgotten_capacity
    bill = Bill(runs=1, settled=totals.forgotten_allocated or without_cores)
    if pool.allocation and pool.allocated_at:
        bill.include(pool.allocation, BilledAllocation(pool.cores, pool.allocated_at, now))
    for section in sections:
        if pool.takeovers and (section.ended_at or section.changed_at) < pool.run_began_at:
            continue
        # The journal of an earlier release knows only of workers.
        name = section.allocation or f"{pool.pool}/{section.id}"
        cores = section.cores
        began_at = section.allocated_at or section.joined_at
        ended_at = section.ended_at or now
        bill.include(name, BilledAllocation(cores or section.peak_threads, began_at, ended_at))
    # The time of forgotten sections is in the pool's totals only, and gets the others' weight.
    weighted = [(section.compute, section.cores_per_thread) for section in sections]
    usual = sum(weight for _, weight in weighted) / len(weighted) if weighted else 1.0

    def spent(kind: str) -> float:
        beyond = sum(getattr(compute, kind) * (weight - usual) for compute, weight in weighted)
        return float(getattr(history.compute, kind) * usual + beyond)

    bill.used = spent("useful")
    bill.failed = spent("failed")
    bill.lost = spent("lost") + spent("repeated")
    for kind in ("used", "lost", "failed"):
        setattr(bill, kind, max(0.0, getattr(bill, kind) - totals.billed_earlier.get(kind, 0)))
    return bill


def campaign_bill(history: History, now: float) -> Bill:
    """Return the bill of all the campaign's runs together."""
    own = bill_of(history, now)
    total = add_up([msgspec.convert(history.totals.billed_earlier, Bill), own])
    total.settle_all_but(own.allocations)  # Those may go on under the next coordinator.
    return total


def add_up(bills: Iterable[Bill]) -> Bill:
    total = Bill()
    for bill in bills:
        for name in ("runs", "used", "lost", "failed", "settled"):
            setattr(total, name, getattr(total, name) + getattr(bill, name))
        for name, allocation in bill.allocations.items():
            total.include(name, allocation)
    return total

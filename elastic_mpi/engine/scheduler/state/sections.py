"""What the scheduler asks and tells the coordinator about sections and their ranks."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Protocol

from elastic_mpi.core.pool.messages import Barrier, InspectReply
from elastic_mpi.core.pool.sections import PoolSection, Rank

Clock = Callable[[], float]  # It gives seconds, on the clock of the sections' own times.


class Sections(Protocol):
    @property
    def by_id(self) -> Mapping[str, PoolSection]: ...
    @property
    def listened(self) -> float:
        """Read the clock by which a silent rank is given up, and its worker's lease ends."""

    @property
    def expects_more(self) -> bool:
        """Return whether further sections are on their way."""

    @property
    def supply_trouble(self) -> str | None:
        """Say why the batch system cannot be asked, or takes no jobs."""

    def ends_with_coordinator(self, section: PoolSection) -> bool:
        """Return whether one cancellation would take both this section and the coordinator."""

    def section_of(self, spec: str) -> PoolSection | None: ...
    def rank_of(self, peer: str) -> Rank | None: ...
    def worker_joined(self, rank: Rank, serial: int) -> None: ...
    def worker_left(self, rank: Rank, serial: int) -> None: ...
    def subprocess_signalled(self, rank: Rank) -> None: ...
    def probe(self, rank: Rank) -> None: ...
    async def inspect(self, rank: Rank, run_id: int | None = None) -> InspectReply | None:
        """Ask a rank what its worker is doing. Return None if it does not answer."""

    def end_runs(self, rank: Rank, run_ids: tuple[int, ...]) -> None: ...
    def bar(self, rank: Rank, barrier: Barrier) -> None:
        """Have a rank hold its worker at a barrier. `rank.barred` says when it does."""

    def replace_worker(self, rank: Rank, because: str | None = None) -> None: ...
    def end_worker(self, rank: Rank, serial: int) -> None:
        """Have a rank end a worker that has left the scheduler and may still run tasks."""

    def dismiss(self, rank: Rank, reason: str) -> None: ...
    def drain(self, section: PoolSection, reason: str) -> None: ...
    def ban(self, host: str) -> None: ...
    def lift_ban(self, host: str) -> None: ...

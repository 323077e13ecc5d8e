"""What the scheduler asks and tells the coordinator about sections and their ranks."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Protocol

from elastic_mpi.core.pool.messages import Barrier, InspectReply
from elastic_mpi.core.pool.sections import PoolSection, Rank

Clock = Callable[[], float]  # seconds, on the clock of the sections' times


class Sections(Protocol):
    @property
    def by_id(self) -> Mapping[str, PoolSection]: ...

    @property
    def listened(self) -> float:
        """The clock by which a silent rank is given up, and its worker's lease ends."""

    @property
    def expects_more(self) -> bool:
        """Whether further sections are on their way."""

    @property
    def supply_trouble(self) -> str | None:
        """Why the batch system cannot be asked, or takes no jobs."""

    def section_of(self, spec: str) -> PoolSection | None: ...

    def rank_of(self, peer: str) -> Rank | None: ...

    def worker_joined(self, rank: Rank, serial: int) -> None: ...

    def worker_left(self, rank: Rank, serial: int) -> None: ...

    def subprocess_signalled(self, rank: Rank) -> None: ...

    def probe(self, rank: Rank) -> None: ...

    async def look(self, rank: Rank, run_id: int | None = None) -> InspectReply | None:
        """None if the rank does not answer."""

    def end_runs(self, rank: Rank, run_ids: tuple[int, ...]) -> None: ...

    def bar(self, rank: Rank, barrier: Barrier) -> None:
        """`rank.barred` says when its worker is held there."""

    def replace_worker(self, rank: Rank, because: str | None = None) -> None: ...

    def end_worker(self, rank: Rank, serial: int) -> None:
        """Have a rank end a worker that has left the scheduler and may still run tasks."""

    def dismiss(self, rank: Rank, reason: str) -> None: ...

    def drain(self, section: PoolSection, reason: str) -> None: ...

    def ban(self, host: str) -> None: ...

    def lift_ban(self, host: str) -> None: ...

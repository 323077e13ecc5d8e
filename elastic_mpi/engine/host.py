"""What the scheduler needs of the coordinator around it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from elastic_mpi.core.membership import Instruction, Membership
from elastic_mpi.core.sections import Section
from elastic_mpi.settings import Settings
from elastic_mpi.store.journal import Journal


class Host(Protocol):
    settings: Settings
    membership: Membership
    journal: Journal

    @property
    def expects_more(self) -> bool:
        """Whether further sections are on their way."""

    def carry_out(self, instructions: Sequence[Instruction]) -> None: ...

    def recount(self, section: Section) -> None:
        """It has gained or lost a worker."""

    def exclude(self, host: str) -> None: ...

    def note(self, text: str) -> None: ...

    def warn(self, topic: str, text: str) -> None:
        """In the log, the journal and the clients, once for each topic."""

    async def wind_up(self, reason: str) -> None:
        """The scheduler is about to close."""

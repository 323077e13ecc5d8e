"""The pool as the fleet and the commands see it."""

from __future__ import annotations

import dataclasses
import time
from pathlib import Path

from elastic_mpi.coordinator.switchboard import Switchboard
from elastic_mpi.core.sections import Section
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.transport.scheduler_file import Contact


class PoolView:
    def __init__(self, board: Switchboard, contact: Contact, run: Path | None) -> None:
        self.contact, self.run = contact, run
        self._board, self._membership = board, board.membership

    def sections(self) -> list[Section]:
        return list(self._membership.sections.values())

    def find(self, name: str) -> list[Section]:
        """The live sections with this id, name or job id."""
        live = [section for section in self.sections() if section.live]
        found = [s for s in live if name in (s.id, s.launch.name, s.launch.job)]
        if not found:
            known = ", ".join(section.id for section in live[:20]) or "none"
            raise ElasticMPIError(f"No live section is called {name!r}. The live ones: {known}.")
        return found

    def drain(self, section: Section, reason: str) -> None:
        self._board.carry_out(self._membership.drain(section, reason, time.monotonic()))

    def job_ends_in(self, section: Section, seconds: float) -> None:
        self._board.carry_out(self._membership.job_ends_in(section, seconds, time.monotonic()))

    def job_logs_to(self, section: Section, log: str) -> None:
        section.launch = dataclasses.replace(section.launch, log=log)
        self._board.recount(section)

    def job_explained(self, section: Section, cause: str, cancellation: bool) -> None:
        now = time.monotonic()
        self._board.carry_out(self._membership.job_explained(section, cause, cancellation, now))

    def backlog(self) -> tuple[int, int]:
        return self._board.scheduler.progress.backlog()

    def holds_unkept_results(self) -> bool:
        """Whether the last section would take results with it that a drain cannot save."""
        scheduler = self._board.scheduler
        return scheduler.copier.leaves_unkept if scheduler.keeper.enabled else bool(scheduler.tasks)

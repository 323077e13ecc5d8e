"""Records the changes of sections in the journal and in the log."""

from __future__ import annotations

import logging

from elastic_mpi.core.pool.sections import PoolSection, SectionState
from elastic_mpi.core.text import counted, one_line
from elastic_mpi.store.journal.events import Journal

logger = logging.getLogger(__name__)

_STATE_IN_WORDS = {
    SectionState.DRAINING: "is draining",
    SectionState.LEFT: "has left",
    SectionState.CANCELLED: "was cancelled",
    SectionState.LOST: "was lost",
    SectionState.FAILED: "has failed",
}


class SectionLog:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._logged: dict[PoolSection, tuple[SectionState, str | None]] = {}

    def record(self, section: PoolSection, threads: list[int], now: float) -> None:
        """Write a section to the journal. `threads` has the count for each of its workers."""
        spec = section.spec
        to_journal = self._journal.now() - now
        self._journal.record(
            "section",
            section=section.id,
            name=spec.name,
            state=section.state,
            reason=section.reason,
            preempted=section.is_preempted,
            job=spec.job,
            ticket=spec.ticket,
            log=spec.log,
            size=spec.size,
            workers=len(threads),
            threads=sum(threads),
            hosts=sorted(section.hosts),
            ends_at=None if section.ends_at is None else section.ends_at + to_journal,
            allocation=spec.allocation or spec.id,
            cores=spec.cores,
            allocated_at=section.allocated_at + to_journal,
            cores_per_thread=section.cores_per_thread,
        )

    def log(self, section: PoolSection) -> None:
        """Log a section's state, if that has changed."""
        news = section.state, section.reason
        if self._logged.pop(section, None) != news:
            job = f" (job {section.spec.job})" if section.spec.job else ""
            name = one_line(f"{section.id}{job}")
            if section.state is SectionState.STARTING:
                logger.info("Section %s joins with %s.", name, counted(section.spec.size, "rank"))
            elif section.state is not SectionState.ACTIVE:
                level = logging.WARNING if section.state is SectionState.FAILED else logging.INFO
                what = _STATE_IN_WORDS[section.state]
                logger.log(level, "Section %s %s: %s.", name, what, one_line(section.reason or ""))
        if section.live:
            self._logged[section] = news

"""Has what the last coordinator noted, until its clients and sections have come or are given up."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator

from elastic_mpi.core.failover.handover import Past, Process, Underway
from elastic_mpi.core.pool.attempts import FailedAttempt
from elastic_mpi.core.pool.sections import SectionState
from elastic_mpi.engine import wire
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.records import TaskRecord, WorkerRecord
from elastic_mpi.site.processes import linux


def any_may_live(processes: Iterable[Process]) -> bool:
    return any(linux.lives(process) is not False for process in processes)


class PredecessorNotes:
    def __init__(self, state: PoolState) -> None:
        self._state = state
        self.awaited = state.earlier_members
        self.returned_clients: set[str] = set()
        self._returned_processes: set[str] = set()
        # These two are by the `repr` of a key.
        self.pasts: dict[str, Past] = state.handover.take("pasts", dict[str, Past], {})
        self.underway: dict[str, Underway] = state.handover.take(
            "underway", dict[str, Underway], {}
        )
        sections = state.journal.history.sections.values()
        self._absent_sections = {section.id for section in sections if not section.ended_at}
        state.events.worker_rejoined.subscribe(self._on_worker_rejoined)

    def on_client_returned(self, client: str, process: str | None) -> None:
        self.returned_clients.add(client)
        self.awaited.clients.pop(client, None)
        if process:
            self._returned_processes.add(process)

    def has_returned(self, graph_id: str | None) -> bool:
        """Return whether the process that has submitted a graph has come back."""
        return wire.process_of(graph_id) in self._returned_processes

    def take_pasts(
        self, tasks: Iterable[TaskRecord]
    ) -> Iterator[tuple[TaskRecord, list[FailedAttempt]]]:
        for task in tasks if self.pasts else ():
            past = self.pasts.get(repr(task.key))
            if past and task.fits(past.graph_id):
                yield task, self.pasts.pop(repr(task.key)).attempts

    def take_underway(self, tasks: Iterable[TaskRecord]) -> Iterator[tuple[TaskRecord, Underway]]:
        for task in tasks if self.underway else ():
            underway = self.underway.get(repr(task.key))
            if underway and task.fits(underway.graph_id):
                yield task, self.underway.pop(repr(task.key))

    def end_absent_sections(self, but_for: Collection[str]) -> None:
        """Record the end of the sections that have not come, except those with these specs."""
        predecessor = self._state.predecessor
        if self._absent_sections and predecessor:
            spared = {known.id for spec, known in self.awaited.sections.items() if spec in but_for}
            for name in self._absent_sections - spared:
                self._absent_sections.remove(name)
                if name not in self._state.sections.by_id:
                    self._record_end(name, predecessor.seen_at)

    def give_up(self) -> list[Underway]:
        """Await nobody any more, and return the attempts that were not heard of again."""
        unheard = list(self.underway.values())
        self.underway.clear()
        self.pasts.clear()
        self.awaited.clients.clear()
        self.awaited.sections.clear()
        return unheard

    def _on_worker_rejoined(self, _: WorkerRecord, holdings: wire.Holdings) -> None:
        for key, *_details in holdings["attempts"]:
            self.underway.pop(repr(key), None)

    def _record_end(self, name: str, at: float) -> None:
        record = self._state.journal.history.sections[name]
        was_warned = record.state == SectionState.DRAINING
        end = SectionState.CANCELLED if was_warned else SectionState.LOST
        reason = record.reason if was_warned else "it went with the coordinator"
        self._state.journal.record(
            "section", t=at, section=name, name=record.name, state=end, reason=reason
        )

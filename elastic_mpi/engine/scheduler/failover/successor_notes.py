"""Notes for a successor who is in the pool, what runs, and what counts against each task."""

from __future__ import annotations

import math

from elastic_mpi.core.failover.handover import KnownSection, Members, Past, Underway
from elastic_mpi.core.pool.sections import PoolSection
from elastic_mpi.core.supervision.excerpts import label_of
from elastic_mpi.engine.scheduler.attempts.failures import Failures
from elastic_mpi.engine.scheduler.clients.links import Links
from elastic_mpi.engine.scheduler.failover.predecessor_notes import PredecessorNotes, any_may_live
from elastic_mpi.engine.scheduler.state.pool import PoolState

WORTH_NOTING = 0.1  # An attempt is noted once it has run so long, and notes are so far apart.
ATTEMPTS_A_SECOND = 500


class SuccessorNotes:
    """What the last coordinator has noted is passed on, for as long as it is still awaited."""

    def __init__(
        self, state: PoolState, earlier: PredecessorNotes, links: Links, failures: Failures
    ) -> None:
        self._state = state
        self._handover = state.handover
        self._earlier = earlier
        self._links = links
        self._failures = failures
        self._last_seen: dict[str, object] = {}
        self._underway_due = 0.0

    def tick(self) -> None:
        state = self._state
        if self._has_changed("pasts", self._failures.strike_count):
            self._handover.note("pasts", self._describe_pasts)
        counts = self._links.script_changes, len(state.sections.by_id), len(state.scheduler.workers)
        if self._has_changed("arrivals", counts):
            self.note_members()
        if state.clock() >= self._underway_due:
            self._note_underway(begun_before=state.clock() - WORTH_NOTING)
        self._handover.tick()

    def note_all(self) -> None:
        """Leave the last notes, as the coordinator ends."""
        self.note_members()
        self._note_underway(begun_before=math.inf)

    def note_members(self) -> None:
        awaited = self._earlier.awaited
        live = [section for section in self._state.sections.by_id.values() if section.live]
        members = Members(
            awaited.sections | {section.spec.id: self._describe(section) for section in live},
            awaited.clients | {each.client: each.process for each in self._links.scripts},
        )
        if self._has_changed("members", members):
            self._handover.note("members", lambda: members)

    def expects_clients(self) -> bool:
        """Return whether a successor may get a client of this coordinator's or the last one's."""
        here = (session.process for session in self._links.scripts)
        return any_may_live([*self._earlier.awaited.clients.values(), *here])

    def _has_changed(self, subject: str, value: object) -> bool:
        has_changed = self._last_seen.get(subject) != value
        self._last_seen[subject] = value
        return has_changed

    def _note_underway(self, begun_before: float) -> None:
        begun = self._state.assignments.begun
        self._underway_due = self._state.clock() + max(WORTH_NOTING, len(begun) / ATTEMPTS_A_SECOND)
        run_ids = [each.run_id for each in begun if (each.started_at or 0) < begun_before]
        summary = run_ids, len(self._earlier.underway), self._failures.checkpoint_count
        if self._has_changed("underway", summary):
            self._handover.note("underway", self._describe_underway)

    def _describe(self, section: PoolSection) -> KnownSection:
        # Its ranks and their workers may still be on their way here.
        known = self._earlier.awaited.sections.get(section.spec.id, KnownSection(section.id, 0))
        workers = dict(known.workers)
        for rank in section.ranks.values():
            if worker := self._state.workers.supervised_by(rank):
                workers[rank.hello.rank] = worker.address
        timeout = max([known.longest_lease, *(rank.timeout for rank in section.ranks.values())])
        return KnownSection(section.id, section.spec.size, workers, timeout)

    def _describe_pasts(self) -> dict[str, Past]:
        pasts = dict(self._earlier.pasts)
        for key, attempts in self._failures.pasts():
            task = self._state.tasks.get(key)
            if task and task.graph_id:
                pasts[repr(key)] = Past(task.graph_id, attempts)
        return pasts

    def _describe_underway(self) -> dict[str, Underway]:
        underway = dict(self._earlier.underway)
        for assignment in self._state.assignments.begun:
            task = assignment.task
            place = assignment.worker.place
            began = self._state.journal.now() - self._state.assignments.age_of(assignment)
            saved = (task.saved_seconds or {}).get(place, 0.0)
            underway[repr(task.key)] = Underway(
                task.graph_id, label_of(task.key), place, began, saved
            )
        return underway

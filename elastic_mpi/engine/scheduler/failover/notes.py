"""Notes who is in the pool, what runs and what has crashed. Reads the same of the predecessor."""

from __future__ import annotations

import math
import time
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from dask.typing import Key
from distributed import Scheduler
from distributed.scheduler import TaskState

from elastic_mpi.core.failover.handover import KnownSection, Members, Past, Process, Underway
from elastic_mpi.core.pool.attempts import FailedAttempt
from elastic_mpi.core.pool.sections import PoolSection, SectionState
from elastic_mpi.core.supervision.excerpts import label_of
from elastic_mpi.engine.scheduler.attempts.failures import Failures
from elastic_mpi.engine.scheduler.clients.links import Links
from elastic_mpi.engine.scheduler.state.assignments import Assignments
from elastic_mpi.engine.scheduler.state.graph_ids import GraphIds
from elastic_mpi.engine.scheduler.state.sections import Clock, Sections
from elastic_mpi.engine.scheduler.state.workers import Roster
from elastic_mpi.site.processes import linux
from elastic_mpi.store.handover import Handover
from elastic_mpi.store.journal.events import Journal

WORTH_NOTING = 0.1  # the seconds that an attempt has run, and the least between two notes
ATTEMPTS_A_SECOND = 500


class Predecessor(NamedTuple):
    generation: int  # this coordinator's
    seen_at: float
    was_warned: bool


def any_may_live(processes: Iterable[Process]) -> bool:
    return any(linux.lives(process) is not False for process in processes)


class HandoverNotes:
    def __init__(
        self,
        scheduler: Scheduler,
        handover: Handover,
        awaited: Members,
        predecessor: Predecessor | None,
        sections: Sections,
        roster: Roster,
        links: Links,
        graph_ids: GraphIds,
        assignments: Assignments,
        failures: Failures,
        journal: Journal,
        clock: Clock,
    ) -> None:
        self._scheduler, self._handover, self._sections = scheduler, handover, sections
        self._roster, self._links, self._graph_ids = roster, links, graph_ids
        self._assignments, self._failures = assignments, failures
        self._journal, self._clock, self._predecessor = journal, clock, predecessor
        self.awaited = awaited
        self.returned: set[str] = set()  # clients
        # These two are by the `repr` of a key.
        self._pasts: dict[str, Past] = handover.take("pasts", dict[str, Past], {})
        self._underway: dict[str, Underway] = handover.take("underway", dict[str, Underway], {})
        self._absent = {s.id for s in journal.history.sections.values() if not s.ended_at}
        self._noted: dict[str, object] = {}
        self._underway_due = 0.0

    # For a successor

    def tick(self) -> None:
        if self._changed("pasts", self._failures.strikes):
            self._handover.note("pasts", self._describe_pasts)
        arrivals = self._links.changes, len(self._sections.by_id), len(self._scheduler.workers)
        if self._changed("arrivals", arrivals):
            self._note_members()
        if self._clock() >= self._underway_due:
            self._note_underway(begun_before=self._clock() - WORTH_NOTING)
        self._handover.tick()

    def tick_slowly(self, *, is_the_last: bool = False) -> None:
        self._note_members()
        if is_the_last:
            self._note_underway(begun_before=math.inf)

    def expects_clients(self) -> bool:
        """Whether a successor may get one."""
        here = (session.process for session in self._links.scripts)
        return any_may_live([*self.awaited.clients.values(), *here])

    def _changed(self, subject: str, state: object) -> bool:
        has_changed, self._noted[subject] = self._noted.get(subject) != state, state
        return has_changed

    def _note_underway(self, begun_before: float) -> None:
        begun = self._assignments.begun
        self._underway_due = self._clock() + max(WORTH_NOTING, len(begun) / ATTEMPTS_A_SECOND)
        old = [a.id for a in begun if (a.started_at or 0) < begun_before]
        if self._changed("underway", (old, len(self._underway), self._failures.checkpoints)):
            self._handover.note("underway", self._describe_underway)

    def _note_members(self) -> None:
        live = [section for section in self._sections.by_id.values() if section.live]
        members = Members(
            self.awaited.sections | {section.spec.id: self._describe(section) for section in live},
            self.awaited.clients | {each.client: each.process for each in self._links.scripts},
        )
        if self._changed("members", members):
            self._handover.note("members", lambda: members)

    def _describe(self, section: PoolSection) -> KnownSection:
        """Its ranks and their workers may still be on their way here."""
        known = self.awaited.sections.get(section.spec.id, KnownSection(section.id, 0))
        ranks = section.ranks.values()
        workers = {
            rank.hello.rank: ws.address for rank in ranks if (ws := self._roster.worker_of(rank))
        }
        patience = max([known.patience, *(rank.patience for rank in ranks)])
        return KnownSection(section.id, section.spec.size, known.workers | workers, patience)

    def _describe_pasts(self) -> dict[str, Past]:
        tasks, pasts = self._scheduler.tasks, dict(self._pasts)
        for key, attempts in self._failures.pasts():
            if key in tasks and (graph_id := self._graph_ids.of(tasks[key])):
                pasts[repr(key)] = Past(graph_id, attempts)
        return pasts

    def _describe_underway(self) -> dict[str, Underway]:
        return self._underway | {
            repr(a.ts.key): Underway(
                self._graph_ids.of(a.ts),
                label_of(a.ts.key),
                place := self._roster.place_of(a.ws),
                time.time() - self._assignments.age_of(a),
                self._failures.saved_by(a.ts.key, place),
            )
            for a in self._assignments.begun
        }

    # From the predecessor

    def client_returned(self, client: str) -> None:
        self.returned.add(client)
        self.awaited.clients.pop(client, None)

    def has_earlier_clients(self) -> bool:
        return any(session.client in self.returned for session in self._links.scripts)

    def were_seen(self, keys: Iterable[Key]) -> None:
        for key in keys:
            self._underway.pop(repr(key), None)

    def pasts_of(
        self, tasks: Iterable[TaskState]
    ) -> Iterator[tuple[TaskState, list[FailedAttempt]]]:
        for ts in tasks if self._pasts else ():
            if (past := self._pasts.get(repr(ts.key))) and self._graph_ids.fits(ts, past.graph_id):
                yield ts, self._pasts.pop(repr(ts.key)).attempts

    def underway_of(self, tasks: Iterable[TaskState]) -> Iterator[tuple[TaskState, Underway]]:
        for ts in tasks if self._underway else ():
            if (found := self._underway.get(repr(ts.key))) and self._graph_ids.fits(
                ts, found.graph_id
            ):
                yield ts, self._underway.pop(repr(ts.key))

    def sections_are_overdue(self, but_for: Collection[str]) -> None:
        """Those that have not come have ended, as far as the history goes."""
        if self._absent and self._predecessor:
            spared = {known.id for spec, known in self.awaited.sections.items() if spec in but_for}
            for name in self._absent - spared:
                self._absent.remove(name)
                if name not in self._sections.by_id:
                    self._record_end(name, self._predecessor.seen_at)

    def give_up(self) -> list[Underway]:
        """Returns the attempts that nobody has heard of again."""
        left, self._underway, self._pasts = list(self._underway.values()), {}, {}
        self.awaited.clients.clear()
        self.awaited.sections.clear()
        return left

    def _record_end(self, name: str, at: float) -> None:
        record = self._journal.history.sections[name]
        was_warned = record.state == SectionState.DRAINING
        state = SectionState.CANCELLED if was_warned else SectionState.LOST
        reason = record.reason if was_warned else "it went with the coordinator"
        ending = {"section": name, "name": record.name, "state": state, "reason": reason}
        self._journal.record("section", t=at, **ending)

"""Finds out who of the last coordinator's pool has come, is dead, or is still worth waiting for.

`core/failover/rejoin_window.py` decides for how long.
"""

from __future__ import annotations

import asyncio
from collections.abc import Collection

from elastic_mpi.core.failover.handover import KnownSection
from elastic_mpi.core.failover.rejoin_window import RejoinWindow
from elastic_mpi.core.pool.sections import PoolSection
from elastic_mpi.engine import wire
from elastic_mpi.engine.scheduler.clients.callers import Callers
from elastic_mpi.engine.scheduler.failover.predecessor_notes import PredecessorNotes
from elastic_mpi.engine.scheduler.failover.replays import Replays
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.records import WorkerRecord
from elastic_mpi.site.processes import linux
from elastic_mpi.transport.scheduler_file import host_and_port

CONNECT_TIMEOUT = 1.0
PROBE_INTERVAL = 0.25
UNKNOWN_SECTIONS = ""


class RollCall:
    def __init__(
        self, state: PoolState, callers: Callers, earlier: PredecessorNotes, replays: Replays
    ) -> None:
        self._state = state
        self._sections = state.sections
        self._callers = callers
        self._earlier = earlier
        self._replays = replays
        settings = state.settings
        self._window = RejoinWindow(state.clock(), settings.lost_after, settings.death_timeout)
        self._window.is_over = state.predecessor is None
        state.events.worker_rejoined.subscribe(self._on_worker_rejoined)

    @property
    def is_over(self) -> bool:
        return self._window.is_over

    def begin(self) -> None:
        members = self._earlier.awaited
        window = self._window
        window.began_at = self._state.clock()
        window.knows_all = members.are_known
        window.sections.update(members.sections)
        window.clients.update(members.clients)
        for spec, known in members.sections.items():
            window.leases[spec] = known.longest_lease
            self._state.run_in_background(self._account_for, spec, known)
        if not members.are_known:
            window.leases[UNKNOWN_SECTIONS] = window.lost_after

    def review(self) -> None:
        window = self._window
        sections = self._sections.by_id.values()
        if window.sections:
            window.sections -= {section.spec.id for section in sections if self._is_in(section)}
        window.clients -= {client for client in window.clients if self._is_back_or_dead(client)}
        ranks = () if window.is_over else (r for s in sections for r in s.ranks.values())
        workers_due = sum(rank.awaits_worker for rank in ranks)
        window.review(self._state.clock(), self._sections.listened, workers_due)

    def awaited_sections(self) -> Collection[str]:
        is_waiting = self._window.awaits_sections(self._state.clock())
        return self._window.sections if is_waiting else ()

    def awaits_clients(self, *, work_waits: bool) -> bool:
        return self._window.awaits_clients(self._state.clock(), work_waits=work_waits)

    def on_client_returned(self, client: str) -> None:
        self._window.clients.discard(client)

    def give_up_clients(self) -> int:
        """Await no client any more, and return how many of scripts have not come."""
        absent = sum(not client.startswith(wire.WORKER_CLIENT) for client in self._window.clients)
        self._window.clients.clear()
        return absent

    def _on_worker_rejoined(self, _: WorkerRecord, holdings: wire.Holdings) -> None:
        self._window.note_arrival(self._state.clock())
        client = holdings["client"]
        if client and client not in self._earlier.returned_clients:
            self._window.clients.add(client)

    async def _account_for(self, spec: str, known: KnownSection) -> None:
        """Wait until each worker of a section is dead, or its rank has said what it runs."""
        for number, address in known.workers.items():
            while not (self._has_come(spec, number) or await _is_dead(address)):
                if spec not in self._window.leases:
                    return
                await asyncio.sleep(PROBE_INTERVAL)
        self._window.leases.pop(spec, None)
        if self._sections.section_of(spec) is None:  # It has died with the coordinator.
            self._window.sections.discard(spec)

    def _has_come(self, spec: str, number: int) -> bool:
        section = self._sections.section_of(spec)
        if section is None:
            return False
        return not section.live or any(each.hello.rank == number for each in section.ranks.values())

    def _is_in(self, section: PoolSection) -> bool:
        known = self._earlier.awaited.sections.get(section.spec.id)
        ranks = section.ranks.values()
        has_all = known is None or len(ranks) >= known.ranks
        return not section.live or (has_all and not any(rank.awaits_worker for rank in ranks))

    def _is_back_or_dead(self, client: str) -> bool:
        replay = self._replays.by_client.get(client)
        if replay and replay.is_complete:
            return True
        process = self._earlier.awaited.clients.get(client)
        return linux.lives(process) is False if process else not self._callers.homes_of(client)


async def _is_dead(worker: str) -> bool:
    """Return whether a worker's port refuses. One suspended accepts, and one cut off is silent."""
    try:
        async with asyncio.timeout(CONNECT_TIMEOUT):
            _, writer = await asyncio.open_connection(*host_and_port(worker))
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    writer.close()
    return False

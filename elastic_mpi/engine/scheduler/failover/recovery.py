"""Sees a change of coordinator through, from the roll call until nobody is awaited any more."""

from __future__ import annotations

from elastic_mpi.core.text import counted
from elastic_mpi.engine import wire
from elastic_mpi.engine.scheduler.clients import Clients
from elastic_mpi.engine.scheduler.failover.interruptions import Interruptions
from elastic_mpi.engine.scheduler.failover.predecessor_notes import PredecessorNotes
from elastic_mpi.engine.scheduler.failover.reconciler import Reconciler
from elastic_mpi.engine.scheduler.failover.replays import Replays
from elastic_mpi.engine.scheduler.failover.roll_call import RollCall
from elastic_mpi.engine.scheduler.resume import Resume
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.records import Hold, TaskRecord


class Recovery:
    def __init__(
        self,
        state: PoolState,
        resume: Resume,
        clients: Clients,
        earlier: PredecessorNotes,
        replays: Replays,
        reconciler: Reconciler,
        interruptions: Interruptions,
    ) -> None:
        self._state = state
        self._retention = resume.retention
        self._clients = clients
        self._earlier = earlier
        self._replays = replays
        self._reconciler = reconciler
        self._interruptions = interruptions
        self._roll_call = RollCall(state, clients.callers, earlier, replays)
        self._is_done = state.predecessor is None
        if not self._is_done:
            state.events.task_will_run.subscribe(self._hold_during_roll_call)

    def _hold_during_roll_call(self, task: TaskRecord) -> None:
        # A new script may submit what a worker that has yet to come still runs for the last one.
        if not self._roll_call.is_over:
            self._state.tasks.hold(task, Hold.ROLL_CALL)

    def begin(self) -> None:
        """Start to wait, just before the scheduler file is written."""
        self._roll_call.begin()
        if not self._is_done:
            self._clients.coordination.hold_locks()

    def on_graph(self) -> None:
        """Clear the way for a new graph, before any of its tasks is placed."""
        if self._interruptions.has_recovered_work and not self._replays.by_client:
            self._interruptions.release_displaced()

    def tick(self) -> None:
        has_latecomers = self._replays.by_client or self._interruptions.has_recovered_work
        if self._is_done and not has_latecomers:
            return
        self._roll_call.review()
        if self._roll_call.is_over:
            self._clients.coordination.grant_locks()
            self._start_replayed()
            self._give_up_on_the_overdue()
            for task in self._state.tasks.held(Hold.ROLL_CALL):
                self._state.tasks.unhold(task, Hold.ROLL_CALL)
        self._reconciler.trace_lineage()

    def _start_replayed(self) -> None:
        links = self._clients.links.by_client
        replays = self._replays.by_client
        ready = [c for c, replay in replays.items() if replay.is_complete or c not in links]
        started = self._replays.unhold(ready)
        if not started:
            return
        more_to_come = any(replay.unfinished for replay in replays.values())
        if more_to_come:
            self._state.budget.pause()  # A worker whose own task is in a later part looks idle.
        else:
            self._state.budget.resume()
        for client in started:
            process = links[client].remote_info[wire.SCRIPT] if client in links else None
            self._roll_call.on_client_returned(client)
            self._earlier.on_client_returned(client, process)
            if process:
                self._retention.on_client_returned(process)
        tasks = [task for replay in started.values() for task in replay.tasks]
        self._interruptions.inherit_pasts(tasks)
        self._interruptions.release_displaced()
        self._reconciler.start(started)
        if not more_to_come:
            self._interruptions.note_resumed()
        self._interruptions.charge(tasks)

    def _give_up_on_the_overdue(self) -> None:
        state = self._state
        awaited_sections = self._roll_call.awaited_sections()
        self._earlier.end_absent_sections(but_for=awaited_sections)
        work_waits = bool(state.scheduler.queued or state.assignments.unbegun)
        if self._replays.by_client or self._roll_call.awaits_clients(work_waits=work_waits):
            return
        self._interruptions.release_unclaimed()
        self._interruptions.note_resumed()
        if self._is_done or self._roll_call.awaits_clients(work_waits=False):
            return
        if not (awaited_sections or self._interruptions.has_recovered_work):
            self._finish()

    def _finish(self) -> None:
        self._is_done = True
        self._interruptions.record_unheard(self._earlier.give_up())
        if absent := self._roll_call.give_up_clients():
            self._state.log.note(f"Gave up on {counted(absent, 'client')} of the last coordinator.")
        self._retention.give_up_awaited()
        self._state.tasks.clear_former_graph_ids()

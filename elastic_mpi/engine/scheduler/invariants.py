"""States what must hold of the records between any two events. The tests check it after each."""

from __future__ import annotations

from itertools import chain

from elastic_mpi.engine.scheduler.parts import Parts
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.records import (
    Hold,
    Stage,
    TaskRecord,
    Withhold,
    WorkerRecord,
)


def validate(parts: Parts) -> None:
    """Raise `AssertionError` at the first invariant that is broken."""
    state = parts.state
    scheduler = state.scheduler
    assert len(state.tasks) == len(scheduler.tasks), "Each of Dask's tasks has one record."
    for task in state.tasks:
        assert scheduler.tasks.get(task.key) is task.ts, f"{task.key} has outlived Dask's task."
        _validate_stage(parts, task)
        _validate_copies(parts, task)
    for ws in scheduler.workers.values():
        assert not state.workers[ws].has_left, f"{ws.name} has no record."
    for worker in state.workers:
        assert scheduler.workers.get(worker.address) is worker.ws, f"{worker.title} has left."
        _validate_worker(state, worker)
    _validate_indexes(parts)


def _validate_stage(parts: Parts, task: TaskRecord) -> None:
    ts = task.ts
    key = task.key
    assignment = task.assignment
    assert (assignment is not None) == (ts.state == "processing"), f"{key} is {ts.state}."
    if assignment:
        assert assignment.worker.ws is ts.processing_on, f"{key} is assigned to the wrong worker."
        assert assignment.run_id == ts.run_id, f"{key} is assigned under an old run id."
        if assignment.stage is not Stage.RETURNED:
            has_begun = assignment.started_at is not None
            assert has_begun == (assignment.stage is Stage.RUNNING), f"{key} has the wrong stage."
        if assignment.stage is Stage.RETRACTING:
            is_asked = assignment in parts.placement.retractions.unanswered
            assert is_asked, f"{key} is retracted, and no answer is awaited."
    if ts.state == "no-worker":
        is_in_line = parts.placement.lines.contains(task)
        assert task.holds or is_in_line, f"{key} has no worker, and nothing will try it again."
    assert task.destination is None and task.match is None, f"{key} is in the middle of a move."

    holds = task.holds
    assert (Hold.VERDICT in holds) == task.steering.held, f"{key} is held against its steering."
    assert (Hold.FAILING in holds) == bool(task.fatal_verdict), f"{key} fails without a verdict."
    assert (Hold.ITS_WORKER in holds) == bool(task.awaited_rank), f"{key} awaits no rank."
    assert not (Hold.INPUTS in holds and assignment), f"{key} is sent with inputs in doubt."
    if task.orphan:
        assert task.orphan.worker.orphans.get(key) is task.orphan, f"{key} has a lost attempt."


def _validate_copies(parts: Parts, task: TaskRecord) -> None:
    key = task.key
    keeper = parts.results.keeper
    if task.copy:
        assert keeper.owner_of(task.copy) is task, f"The copy of {key} is another task's."
        assert keeper.ledger.is_needed(task), f"{key} has a copy that nothing needs."
    assert keeper.ledger.is_kept(task) == bool(task.copy), f"The ledger is wrong about {key}."
    for copy in filter(None, (task.copy, task.checkpoint, task.checksum_copy)):
        assert not parts.resume.index.is_offered(copy), f"A copy of {key} is also on offer."
    holders = task.ts.who_has or ()
    if any(ws.name == "keeper" and not ws.pid for ws in holders):
        assert task.copy, f"The keeper stands in for {key} without a copy."
        assert len(holders) == 1, f"The keeper stands in for {key}, which a worker has."


def _validate_worker(state: PoolState, worker: WorkerRecord) -> None:
    ws = worker.ws
    name = worker.title
    if worker.withheld:
        assert ws not in state.scheduler.idle_task_count, f"{name} is withheld, and gets tasks."
    if worker.withheld - {Withhold.RESERVED}:
        assert ws not in state.scheduler.running, f"{name} is withheld, and counts as running."
    else:
        assert ws.status is worker.own_status, f"{name} is {ws.status.name} for no reason."
    if worker.rank:
        assert worker in state.workers.of_rank(worker.rank), f"{name} is unknown to its rank."
    for attempt in worker.abandoned:
        assert state.abandoned.get(attempt.run_id) is attempt, f"{name} has an unknown attempt."
    assert worker.incoming_bytes >= 0, f"{name} has received more than was sent."


def _validate_indexes(parts: Parts) -> None:
    """Check that each index lists exactly the records that it is for."""
    state = parts.state
    tasks = list(state.tasks)
    workers = list(state.workers)
    for hold in Hold:
        assert set(state.tasks.held(hold)) == {t for t in tasks if hold in t.holds}, hold
    for reason, members in state.workers.withheld.items():
        assert members == {w.ws for w in workers if reason in w.withheld}, reason
    for index in (state.workers.in_section, state.workers.on_host):
        assert set().union(*index.values()) == {w.ws for w in workers}, "Workers are misfiled."

    assignments = {task.assignment for task in tasks if task.assignment}
    begun = {each for each in assignments if each.started_at is not None}
    assert state.assignments.begun.keys() == begun, "The running tasks are misfiled."
    assert state.assignments.unbegun.keys() == assignments - begun, "Sent tasks are misfiled."
    for worker, kinds in state.assignments.movable.items():
        for each in chain.from_iterable(kinds.values()):
            is_movable = each.is_current and each.stage is Stage.SENT and each.worker is worker
            assert is_movable, f"{each.task.key} could be moved from {worker.title}."
    on_workers = sum(len(worker.abandoned) for worker in workers)
    assert len(state.abandoned) == on_workers, "An abandoned attempt is on no worker."
    with_copies = sum(task.copy is not None for task in tasks)
    assert parts.results.keeper.count == with_copies, "A copy has outlived its task."

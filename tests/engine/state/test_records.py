"""The records give the reason for each wait, and the checks that guard them can fail."""

import pytest
from harness.invariants import leftovers

from elastic_mpi.engine.scheduler.commands import waits
from elastic_mpi.engine.scheduler.invariants import validate
from elastic_mpi.engine.scheduler.state.records import Hold, Shortage, Stage, Withhold

pytestmark = pytest.mark.core


def row_of(pool, future):
    return pool.scheduler.parts.commands.rows.row(pool.task(future))


async def reaches(pool, future, stage):
    await pool.until(lambda: pool.task(future) and pool.task(future).stage is stage, stage.name)


def test_every_reason_has_its_words():
    assert waits.HOLDS.keys() == set(Hold)
    assert waits.WITHHOLDS.keys() == set(Withhold)
    assert waits.SHORTAGES.keys() == set(Shortage) - {Shortage.RANKS}  # Its words have the width.


async def test_a_task_goes_through_its_stages(pool, gate):
    first = pool.client.submit(gate.hold, "first")
    second = pool.client.submit(gate.fail_until, first, 9)
    await reaches(pool, first, Stage.QUEUED)
    await reaches(pool, second, Stage.BLOCKED)
    await pool.section("one")
    await reaches(pool, first, Stage.RUNNING)
    behind = pool.client.submit(gate.note, "behind")
    await reaches(pool, behind, Stage.SENT)
    record = pool.task(behind)
    behind.release()
    await pool.until(lambda: record.stage is Stage.FORGOTTEN, "its release")
    gate.open()
    await reaches(pool, first, Stage.FINISHED)
    await reaches(pool, second, Stage.FAILED)


async def test_a_task_that_is_submitted_again_has_a_new_record(pool):
    future = pool.client.submit(abs, -1)
    await reaches(pool, future, Stage.QUEUED)
    tasks, old = pool.scheduler.parts.state.tasks, pool.task(future)
    tasks.hold(old, Hold.VALIDATION)
    future.release()
    await pool.emptied()
    future = pool.client.submit(abs, -1)
    await reaches(pool, future, Stage.QUEUED)
    assert old.ts == pool.task(future).ts
    assert tasks[old.ts] is not pool.task(future)
    assert not pool.task(future).holds


async def test_a_task_runs_when_its_last_hold_is_lifted_and_says_which_is_left(pool, gate):
    future = pool.client.submit(gate.note, "held", workers=["one-0"])
    await reaches(pool, future, Stage.QUEUED)
    tasks, task = pool.scheduler.parts.state.tasks, pool.task(future)
    tasks.hold(task, Hold.VALIDATION)
    tasks.hold(task, Hold.REPLAY)
    await pool.section("one")
    for hold in (Hold.REPLAY, Hold.VALIDATION):
        await pool.advance(1)
        assert (task.stage, row_of(pool, future).reason) == (Stage.HELD, waits.HOLDS[hold])
        tasks.unhold(task, hold)
    assert await pool.result(future) == "held"


async def test_a_hold_keeps_back_a_task_that_is_already_in_dasks_queue(pool, gate):
    held, free = pool.client.map(gate.note, ["held", "free"])
    await pool.placed(held, "queued")
    tasks = pool.scheduler.parts.state.tasks
    tasks.hold(pool.task(held), Hold.VALIDATION)
    await pool.section("one")
    await pool.result(free)
    assert pool.task(held).stage is Stage.HELD
    tasks.unhold(pool.task(held), Hold.VALIDATION)
    assert await pool.result(held) == "held"


async def test_a_task_says_that_it_waits_for_the_verdict_on_its_worker(pool, gate):
    [rank] = await pool.section("one")
    future = pool.client.submit(gate.hold, 0)
    await pool.started(gate, 1)
    await pool.cut_off(rank.worker)
    assert row_of(pool, future).reason == "the verdict on the worker that it was on"


async def test_a_withheld_worker_gives_its_tasks_back_and_gets_none_until_restored(pool, gate):
    [rank] = await pool.section("one")
    running = pool.client.submit(gate.hold, "running")
    await pool.started(gate, 1)
    behind = pool.client.submit(gate.note, "behind")
    await reaches(pool, behind, Stage.SENT)
    workers = pool.scheduler.parts.state.workers
    worker = workers.get(rank.worker.address)
    workers.withhold(worker, Withhold.PAUSED)
    workers.withhold(worker, Withhold.ENDING_ATTEMPT)
    assert pool.task(behind).stage is Stage.RETRACTING
    assert "one-0 on one, which is paused while it ends" in row_of(pool, behind).reason
    await reaches(pool, behind, Stage.QUEUED)
    gate.open()
    await pool.result(running)
    workers.restore(worker, Withhold.PAUSED)
    await pool.advance(1)
    assert pool.where(behind) == "no-worker"
    workers.restore(worker, Withhold.ENDING_ATTEMPT)
    assert await pool.result(behind) == "behind"


async def test_a_task_that_nothing_would_try_again_breaks_an_invariant(pool):
    future = pool.client.submit(abs, -1, resources={"GPU": 1})
    await reaches(pool, future, Stage.QUEUED)
    lines, task = pool.scheduler.parts.placement.lines, pool.task(future)
    line = task.line
    lines.discard(task)
    with pytest.raises(AssertionError, match="nothing will try it again"):
        validate(pool.scheduler.parts)
    lines.add(task, line)


async def test_a_table_that_keeps_a_forgotten_task_is_found(pool):
    future = pool.client.submit(abs, -1)
    await reaches(pool, future, Stage.QUEUED)
    pool.scheduler.parts.results.mirrors._asked[pool.task(future), "stale"] = {}
    future.release()
    await pool.until(lambda: not pool.scheduler.tasks, "its release")
    assert "Mirrors._asked has a TaskRecord" in leftovers(pool.scheduler.parts)


async def test_a_periodic_job_that_raises_stops_no_other(pool, gate, internal_errors):
    [rank] = await pool.section("one")
    pool.scheduler.parts.state.jobs._jobs.insert(0, lambda: 1 / 0)
    rank.warning = "it got SIGTERM"
    await pool.until(lambda: rank.gone, "the drain")
    assert any("met an internal error" in error for error in internal_errors.expected())


async def test_a_handler_that_raises_keeps_no_worker_from_leaving(pool, gate, internal_errors):
    ranks = await pool.section("one")
    future = pool.client.submit(gate.hold, 0)
    await pool.started(gate, 1)
    handlers = pool.scheduler.parts.state.events.worker_leaving._handlers
    handlers.insert(0, lambda *_: 1 / 0)
    await pool.replace(ranks, "two")
    del handlers[0]
    gate.open()
    assert await pool.result(future) == 0
    assert any("met an internal error" in error for error in internal_errors.expected())

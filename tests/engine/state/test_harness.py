"""The guards that stand behind every test can fail."""

import time

import pytest
from harness.internal_errors import errors_in
from harness.tasks import SLOW


async def test_an_error_that_the_scheduler_logs_and_survives_is_noticed(pool, internal_errors):
    await pool.section("one")
    pool.scheduler.parts.results.reads.for_client = None
    with pytest.raises(TypeError):
        await pool.client.scheduler.gather(keys=[])
    assert "engine/scheduler/server.py" in internal_errors.expected()[0]


def test_and_so_is_one_in_the_log_of_another_process():
    assert errors_in("12:00:00 elastic-mpi: The coordinator met an internal error, and goes on.\n")
    assert not errors_in("12:00:00 elastic-mpi: Section one has left: it got SIGTERM.\n")


async def test_a_write_into_a_section_from_outside_the_core_is_refused(pool):
    await pool.section("one")
    with pytest.raises(AssertionError, match="sets busy_at without an event"):
        pool.pool.by_id["one"].busy_at = 0


@pytest.mark.parametrize("declared", [True, False])
async def test_only_the_time_that_a_task_declares_makes_it_worth_a_copy(pool, gate, declared):
    await pool.section("one")
    first = (gate.slow, 0, 0) if declared else (time.sleep, SLOW)
    graph = {"first": first, "second": (gate.hold, 1, "first")}
    _future = pool.client.get(graph, "second", sync=False)
    await pool.started(gate, 1, task=1)
    await pool.kept(results=int(declared))
    assert pool.scheduler.tasks["first"].prefix.duration_average == pytest.approx(
        SLOW * declared, abs=0.001
    )

"""The guards that stand behind every test can fail."""

import pytest
from harness.internal_errors import errors_in


async def test_an_error_that_the_scheduler_logs_and_survives_is_noticed(pool, internal_errors):
    await pool.section("one")
    pool.scheduler.parts.reads.for_client = None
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

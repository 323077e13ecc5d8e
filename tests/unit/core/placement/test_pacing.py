"""How many tasks a worker gets ahead of time, and when a task is moved."""

from elastic_mpi.core.placement.pacing import (
    free_slots,
    prefetch_depth,
    sections_for,
    tasks_per_move,
    worth_moving,
)

GB = 10**9


def test_prefetch_is_deep_only_for_tasks_measured_as_quick_and_small():
    assert prefetch_depth(1e-5, 28) > 32
    assert prefetch_depth(-1, 28) == prefetch_depth(0.5, 28) == prefetch_depth(1e-5, GB) == 0


def test_resources_limit_free_slots_as_threads_do():
    assert free_slots(8, {"GPU": 1}, {"GPU": 2}) == free_slots(2, {}, {}) == 2
    assert free_slots(8, {"GPU": 1}, {}) == 0


def test_a_wrong_estimate_holds_a_task_only_for_a_few_transfers():
    assert not worth_moving(waited=0.1, still_to_wait=0.001, transfer=1)
    assert worth_moving(waited=3, still_to_wait=0.001, transfer=1)


def test_a_long_task_waits_only_if_a_better_section_is_expected():
    left = {"short": 10, "longer": 100}
    assert sections_for(50, left, False) == {"longer"}
    assert sections_for(500, left, True) == set()
    assert sections_for(500, left, False) == {"longer"}


def test_large_tasks_are_moved_one_at_a_time_however_quick():
    assert tasks_per_move(0.001, 100) > 100
    assert tasks_per_move(0.001, 10 * 2**20) == 1

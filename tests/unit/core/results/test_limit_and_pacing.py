"""How much of a disk the pool takes, and when it copies quick results."""

import pytest

from elastic_mpi.core.results.limit import FIRST_PAUSE, KeepLimit
from elastic_mpi.core.results.pacing import ALLOWANCE, IDLE_BYTES, TINY, CopyAllowance, CopyBacklog

GB = 10**9


def test_the_default_is_half_of_the_room_however_much_of_that_the_pool_has_used():
    limit = KeepLimit(None)
    for used in (0, 10 * GB, 50 * GB):
        limit.measured(free=100 * GB - used, used=used)
        assert limit.bytes == 50 * GB
    limit.measured(free=10 * GB, used=50 * GB)
    assert limit.bytes == 30 * GB
    limit.given = 80 * GB
    assert limit.bytes == 80 * GB


def test_copies_of_earlier_runs_fit_until_the_disk_has_been_measured():
    assert KeepLimit(None, used=500 * GB).bytes > 500 * GB


def full_at(limit, now, used, left):
    limit.met_full_disk(used, now)
    limit.gave_back(left)


def test_a_pool_that_fills_a_hidden_quota_stays_at_half_for_ever_longer():
    limit = KeepLimit(100 * GB)
    full_at(limit, 0, used=8 * GB, left=4 * GB)
    assert [limit.bytes_at(now) for now in (1, FIRST_PAUSE)] == [4 * GB, 100 * GB]
    full_at(limit, 100, used=8 * GB, left=4 * GB)
    assert limit.bytes_at(100 + 1.9 * FIRST_PAUSE) == 4 * GB


def test_a_disk_that_others_have_filled_is_tried_again_soon():
    limit = KeepLimit(100 * GB)
    for now in range(0, 1000, 100):
        full_at(limit, now, used=8 * GB, left=8 * GB)
        assert limit.bytes_at(now + FIRST_PAUSE) == 100 * GB


def backlog_of(count, nbytes, seconds=0.0):
    backlog = CopyBacklog(0.0)
    for key in range(count):
        backlog.add(key, nbytes, seconds, now=0.0)
    return backlog


def taken_while_busy(backlog, seconds, cpu=0.0):
    taken = []
    for tick in range(20 * seconds):
        for key in backlog.take_due(tick / 20, is_busy=True, is_copying=False):
            backlog.measured(20 * 10**6, cpu)
            taken.append(key)
    return taken


@pytest.mark.parametrize("cpu", [0.02, 0.1])
@pytest.mark.parametrize(("seconds", "share"), [(1, 0.1), (0, 0.025)])
def test_a_busy_worker_gives_copies_a_share_of_its_time_oldest_first(cpu, seconds, share):
    taken = taken_while_busy(backlog_of(1000, 20 * 10**6, seconds), 100, cpu)
    assert taken == list(range(len(taken)))
    assert len(taken) * cpu == pytest.approx(100 * share, rel=0.05)


@pytest.mark.parametrize(("seconds", "expected"), [(0.01, []), (0.2, [0])])
def test_only_a_very_quick_result_waits_to_see_whether_it_is_released(seconds, expected):
    assert taken_while_busy(backlog_of(1, 20 * 10**6, seconds), 1) == expected


def test_an_idle_worker_copies_a_slice_at_a_time_but_not_between_two_graphs():
    backlog = backlog_of(10, IDLE_BYTES // 2)
    assert backlog.take_due(0.2, is_busy=False, is_copying=False) == []
    assert backlog.take_due(0.3, is_busy=False, is_copying=False) == [0, 1]
    assert backlog.take_due(0.4, is_busy=False, is_copying=True) == []


def test_the_allowance_runs_out_and_comes_back_and_always_covers_a_tiny_result():
    allowance = CopyAllowance()
    assert allowance.nbytes(0, speed=GB) > 10**7
    allowance.spend(5)
    assert (allowance.seconds(0), allowance.nbytes(0, speed=GB)) == (0, TINY)
    assert allowance.seconds(60) == ALLOWANCE

"""The rate, the time left, and what counts as a stall."""

import pytest

from elastic_mpi.core.progress.forecast import DurationStats, Speed, TaskKind, Throughput, time_left
from elastic_mpi.core.progress.stalls import TIMEOUT, Stall, Stalls

ANY = Speed(1, 1)


def finished(*durations):
    found = DurationStats()
    for seconds in durations:
        found.add(seconds)
    return found


def run(throughput, seconds, *, each_second, busy=True):
    for now in seconds:
        for _ in range(each_second):
            throughput.finished.add(0.5)
        throughput.sample(now, busy=busy)
    return throughput.speed(seconds[-1])


def test_the_rate_follows_a_pool_that_grows_and_forgets_a_break():
    throughput = Throughput()
    assert run(throughput, range(200), each_second=2) == (2, 1)
    assert run(throughput, range(200, 300), each_second=10) == (10, 5)
    assert run(throughput, range(300, 320), each_second=0, busy=False) is None
    assert run(throughput, range(320, 325), each_second=4) == (4, 2)
    assert run(throughput, range(325, 400), each_second=0) is None


def test_hour_long_tasks_have_a_rate_between_their_ends():
    throughput = Throughput()
    for now in range(0, 5 * 3600 + 1800, 60):
        if now and now % 3600 == 0:
            throughput.finished.add(3600)
        throughput.sample(now, busy=True)
    assert 0.8 < throughput.speed(now).tasks * 3600 < 1.3


@pytest.mark.parametrize(
    ("kinds", "speed", "seconds"),
    [
        ([TaskKind(10, [4, 6], finished(10))], ANY, 45),
        ([TaskKind(2, [1, 9], finished(10))], ANY, 9),
        ([TaskKind(2, [0, 0], finished(10)), TaskKind(2, [], finished(100))], ANY, 110),
        ([TaskKind(1000, [0], finished(0.01))], Speed(50, 0.5), 20),
        ([TaskKind(1000, [], finished(0))], Speed(50, 0), 20),
        ([TaskKind(10, [0, 0], finished(10)), TaskKind(1, [], finished())], ANY, 50),
        ([TaskKind(10, [0, 0], finished(10)), TaskKind(5, [], finished())], ANY, None),
        ([TaskKind(10, [0, 100], finished(10, 10, 10))], ANY, None),
        ([TaskKind(10, [], finished(10))], ANY, None),
        ([TaskKind(10, [1], finished(10))], None, None),
        ([], ANY, None),
    ],
)
def test_the_time_left_is_given_only_where_it_is_no_guess(kinds, speed, seconds):
    assert time_left(kinds, speed) == pytest.approx(seconds)


@pytest.mark.parametrize(
    ("siblings", "limit"), [([0.01] * 3, 20), ([5] * 3, 50), ([1] * 99 + [60], 120)]
)
def test_a_straggler_outlasts_the_mean_and_the_known_tail(siblings, limit):
    assert not finished(*siblings).is_straggler(limit - 1)
    assert finished(*siblings).is_straggler(limit)
    assert not finished(*siblings[:2]).is_straggler(100 * limit)


def test_a_stall_stands_once_it_has_lasted_without_a_break():
    stalls, stall = Stalls(), Stall("topic", "text")
    for now, found in enumerate([[stall], []]):
        stalls.found(found, now)
    stalls.found([stall], TIMEOUT)
    assert stalls.standing == []
    stalls.found([newer := Stall("topic", "newer text")], 2 * TIMEOUT)
    assert stalls.standing == [newer]
    stalls.found([], 3 * TIMEOUT)
    assert stalls.standing == []

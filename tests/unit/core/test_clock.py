"""The clock that leaves out suspensions."""

from elastic_mpi.core.clock import AwakeClock

HOUR = 3600


def test_the_awake_clock_leaves_out_a_suspension():
    clock = AwakeClock()
    times = [100, 100.25, 100.5, HOUR, HOUR + 0.25]
    assert [clock.read(now) for now in times] == [0, 0.25, 0.5, 0.5, 0.75]


def test_it_tells_how_long_the_suspension_was_until_the_next_reading():
    clock = AwakeClock()
    gaps = []
    for now in (0, 0.5, HOUR, HOUR + 0.5):
        clock.read(now)
        gaps.append(clock.gap)
    assert gaps == [0, 0, HOUR - 0.5, 0]


def test_a_slow_loop_chooses_what_counts_as_a_suspension():
    clock = AwakeClock(suspended_after=5)
    assert [clock.read(now) for now in (0, 4, 9, 10)] == [0, 4, 4, 5]


def test_a_clock_that_clamps_goes_on_even_if_every_step_is_a_gap():
    clock = AwakeClock(suspended_after=2, clamps=True)
    assert [clock.read(now) for now in (0, 3, 6, HOUR, HOUR + 1)] == [0, 2, 4, 6, 7]


def test_it_stops_at_a_limit_and_does_not_make_up_for_it():
    clock = AwakeClock()
    assert [clock.read(now, at_most=0.75) for now in (0, 0.5, 1, 1.5)] == [0, 0.5, 0.75, 0.75]
    assert clock.read(2) == 1.25


def test_it_never_goes_back():
    clock = AwakeClock()
    clock.read(10)
    clock.read(10.5)
    assert clock.read(10.25) == 0.5
    assert clock.read(10.5, at_most=0) == 0.5

"""The clock that leaves out suspensions."""

from elastic_mpi.core.clock import AwakeClock

HOUR = 3600


def test_the_awake_clock_leaves_out_a_suspension():
    clock = AwakeClock()
    times = [100, 100.25, 100.5, HOUR, HOUR + 0.25]
    assert [clock.read(now) for now in times] == [0, 0.25, 0.5, 0.5, 0.75]

from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from elastic_mpi.core.fleet.demand import Demand

RISE, FALL = 2, 30


def wanted_over(needs, minimum=0, maximum=8):
    """Feed the demand one need each second."""
    demand, wanted = Demand(RISE, FALL), []
    demand.bound(minimum, maximum, 0)
    for now, needed in enumerate(needs):
        demand.follow(needed, now)
        wanted.append(demand.wanted)
    return wanted


def test_it_follows_a_need_that_lasts():
    wanted = wanted_over([1] * 5 + [3] * 5 + [0] * 40 + [5] * 5)
    levels = [level for level, after in pairwise([*wanted, None]) if level != after]
    assert levels == [0, 1, 3, 0, 5]


def test_a_brief_burst_submits_nothing_and_a_brief_lull_drains_nothing():
    assert set(wanted_over(([0] * 10 + [250]) * 5)) == {0}
    assert set(wanted_over(([250] * 10 + [0] * 20) * 5)[5:]) == {8}


@given(st.lists(st.tuples(st.integers(0, 15), st.integers(1, 40)), max_size=12))
def test_it_stays_in_bounds_and_never_falls_soon_after_a_rise(spells):
    wanted = wanted_over([need for need, seconds in spells for _ in range(seconds)], minimum=1)
    assert all(1 <= level <= 8 for level in wanted)
    rose_at = -FALL
    for now, (before, after) in enumerate(pairwise(wanted)):
        assert after >= before or now - rose_at >= FALL
        rose_at = now if after > before else rose_at

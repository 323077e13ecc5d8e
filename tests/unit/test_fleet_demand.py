from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from elastic_mpi.core.fleet.demand import Demand, Load
from elastic_mpi.core.messages import Hello, SectionSpec
from elastic_mpi.core.sections import Rank, Section, State

RISE, FALL = 2, 30


def wanted_over(loads, minimum=0, maximum=8):
    """One load a second."""
    demand, wanted = Demand(RISE, FALL), []
    demand.bound(minimum, maximum, 0)
    for now, load in enumerate(loads):
        demand.follow(load, now)
        wanted.append(demand.wanted)
    return wanted


def section(workers):
    spec = SectionSpec("id", "name", workers)
    made = Section("name", spec, 0, state=State.ACTIVE)
    for rank in range(workers):
        made.ranks[str(rank)] = Rank(str(rank), made, Hello(spec, rank, "host"), 0, worker=0)
    return made


def test_it_wants_a_thread_for_each_task_and_remembers_the_size_of_a_section():
    loads = [Load(10, None)] * 5 + [Load(10, 4)] * 5 + [Load(0, 4)] * 40 + [Load(20, None)] * 5
    assert [level for level, after in pairwise([*wanted_over(loads), None]) if level != after] == [
        *(0, 1, 3, 0, 5)
    ]


def test_a_brief_burst_submits_nothing_and_a_brief_lull_drains_nothing():
    assert set(wanted_over(([Load(0, 4)] * 10 + [Load(1000, 4)]) * 5)) == {0}
    assert set(wanted_over(([Load(1000, 4)] * 10 + [Load(0, 4)] * 20) * 5)[5:]) == {8}


def test_the_last_section_stays_while_it_holds_the_only_copy_of_a_result():
    wanted = wanted_over([Load(0, 4, holds_unkept_results=True)] * 100 + [Load(0, 4)] * 40)
    assert (wanted[99], wanted[-1]) == (1, 0)


def test_sections_that_the_fleet_did_not_submit_take_their_part_of_the_backlog():
    own, other = section(2), section(6)
    load = Load.measure(20, 16, [own], [own, other], False)
    assert (load.section_threads, load.other_threads, load.sections(4)) == (4, 12, 2)


@given(st.lists(st.tuples(st.integers(0, 60), st.integers(1, 40)), max_size=12))
def test_it_stays_in_bounds_and_never_falls_soon_after_a_rise(spells):
    loads = [Load(tasks, 4) for tasks, seconds in spells for _ in range(seconds)]
    wanted = wanted_over(loads, minimum=1)
    assert all(1 <= level <= 8 for level in wanted)
    rose_at = -FALL
    for now, (before, after) in enumerate(pairwise(wanted)):
        assert after >= before or now - rose_at >= FALL
        rose_at = now if after > before else rose_at

"""The reservation policy, in a simulated pool whose narrow tasks never run out."""

import itertools

from hypothesis import given
from hypothesis import strategies as st

from elastic_mpi.core.placement import reservations
from elastic_mpi.core.placement.reservations import RankRequest, Ranks, RequestKind

LONGEST = 5


def sections_of(shapes):
    return [
        [[(s, n, r) for r in range(size)] for n, size in enumerate(nodes)]
        for s, nodes in enumerate(shapes)
    ]


def plan(sections, waiting, idle, withheld=(), reserved=None, first_narrow=None, waited=0):
    """`waiting` maps priorities to widths."""
    kinds = [
        RequestKind(
            width,
            False,
            sections,
            [RankRequest(p, p) for p in sorted(waiting) if waiting[p] == width],
        )
        for width in dict.fromkeys(waiting[p] for p in sorted(waiting))
    ]
    ranks = Ranks(set(idle), set(withheld), reserved or {})
    return reservations.plan(kinds, ranks, first_narrow, waited)


@given(
    st.lists(st.lists(st.integers(1, 4), min_size=1, max_size=3), min_size=1, max_size=3),
    st.lists(st.integers(1, 12), min_size=1, max_size=6),
    st.lists(st.integers(1, LONGEST), min_size=1, max_size=7),
    st.sampled_from([-1, 10**9]),
    st.integers(1, 3),
)
def test_no_rank_is_used_twice_and_no_task_starves(shapes, widths, durations, narrow, latecomers):
    sections, widest = sections_of(shapes), max(map(sum, shapes))
    everyone = [rank for nodes in sections for node in nodes for rank in node]
    waiting = {place: min(width, widest) for place, width in enumerate(widths)}
    duration = itertools.cycle(durations)
    busy_until, reserved, withheld, since = dict.fromkeys(everyone, 0), {}, set(), 0
    for now in range(len(widths) * 4 * LONGEST):
        waiting[100 + now] = min(latecomers, widest)
        reserved = {rank: priority for rank, priority in reserved.items() if busy_until[rank] > now}
        for rank in everyone:  # Dask is quicker than any plan
            if busy_until[rank] <= now and rank not in withheld:
                busy_until[rank] = now + next(duration)
        idle = {rank for rank in everyone if busy_until[rank] <= now}
        made = plan(sections, waiting, idle, withheld, reserved, narrow, now - since)
        for task, team in made.starts:
            assert len(set(team)) == waiting.pop(task) and idle.issuperset(team)
            [section] = {rank[0] for rank in team}
            assert len({rank[1] for rank in team}) == 1 or len(team) > max(shapes[section])
            idle -= set(team)
            reserved |= dict.fromkeys(team, task)
            busy_until |= dict.fromkeys(team, now + next(duration))
            since = now if task < min(waiting, default=task + 1) else since
        withheld = made.withheld | reserved.keys()
    assert min(waiting, default=100) >= 100


def test_ranks_are_not_kept_idle_behind_a_wide_task():
    [[node]] = sections = sections_of([[3]])
    made = plan(sections, {1: 2, 2: 2}, node[2:], node[:2], dict.fromkeys(node[:2], 0))
    assert (made.starts, made.withheld) == ([], set())


def test_a_later_task_takes_only_what_the_first_can_spare():
    [[node]] = sections = sections_of([[8]])
    made = plan(sections, {1: 6, 2: 2, 3: 2}, node[4:], node[:4], dict.fromkeys(node[:4], 0))
    assert made.starts == [(2, node[4:6])]


def test_one_task_withholds_one_node_and_more_as_it_waits():
    sections = sections_of([[2] * 10])
    counts = [len(plan(sections, {0: 2}, (), waited=waited).withheld) for waited in (0, 30, 9999)]
    assert counts == [2, 4, 2 * reservations.MAX_CLAIMS]

"""A worker is dead before its coordinator gives it up, and lives while that does not listen."""

from hypothesis import given
from hypothesis import strategies as st

from elastic_mpi.core.pool.membership import Membership, Send
from elastic_mpi.core.pool.messages import Beat, Hello, Receipt, SectionSpec
from elastic_mpi.core.pool.worker_lease import Suspensions, WorkerLease

STEP = 0.1
# A phase has a number of steps, and says if the network, the coordinator's loop and its disk work.
PHASES = st.lists(st.tuples(st.integers(1, 60), st.booleans(), st.booleans(), st.booleans()))


def play(phases, rest=0.0):
    """Yield the time, the lease and whether the rank has been given up."""
    pool, lease, now, on_disk = Membership(4.0), WorkerLease(), 0.0, 0.0
    pool.heard("rank", Hello(SectionSpec("id", "name", 1), 0, "host"), now)
    for steps, connected, listens, writes in [(1, True, True, True), *phases]:
        for _ in range(steps):
            now += STEP
            if listens:
                pool.published(on_disk + rest)
                for todo in pool.heard("rank", Beat(sent_at=now), now) if connected else ():
                    if isinstance(todo, Send) and "rank" in pool.ranks:
                        lease.confirm(1, todo.message.receipt)
                pool.tick(now)
            on_disk = pool.listened if writes else on_disk
            if now < lease.ends_at:
                lease.observe(1, on_disk, now, is_cut=False, rest=rest)
            yield now, lease, "rank" not in pool.ranks


@given(PHASES, st.sampled_from([0.0, 2.8]))
def test_a_lease_has_ended_when_its_rank_is_given_up(phases, rest):
    for now, lease, is_given_up in play(phases, rest):
        assert not is_given_up or lease.ends_at <= now


def test_a_cut_ends_a_lease_and_a_stalled_coordinator_does_not():
    *_, (now, lease, is_given_up) = play([(50, False, True, True)])
    assert is_given_up and lease.ends_at < now
    assert all(lease.ends_at > now + 3 for now, lease, _ in play([(600, False, False, True)]))


def test_a_successor_counts_from_zero_and_a_closed_connection_leaves_only_a_moment():
    lease = WorkerLease()
    lease.confirm(1, Receipt(sent_at=100, heard_on=5000, timeout=20))
    lease.observe(2, listened=3, read_at=110, is_cut=True)
    assert lease.ends_at == 126.5
    lease.confirm(2, Receipt(sent_at=111, heard_on=4, timeout=20))
    for listened, lives in (5, True), (5.5, True), (6.5, False):
        lease.observe(2, listened, read_at=107 + listened, is_cut=True)
        assert (lease.ends_at > 114) == lives


def test_the_renewal_that_ends_a_rest_is_not_taken_for_time_since_the_cut():
    lease = WorkerLease()
    lease.confirm(1, Receipt(sent_at=100, heard_on=7, timeout=20))
    for listened, rest, lives in (5, 2.8, True), (7, 0, True), (7.8, 0, True), (8.2, 0, False):
        lease.observe(1, listened, read_at=101, is_cut=True, rest=rest)
        assert (lease.ends_at > 101) == lives


def test_only_suspensions_that_come_again_and_are_brief_make_a_habit():
    suspensions, usual = Suspensions(0.0), []
    for seconds in (30, 7200, 7200, 32, 2):
        suspensions.add(seconds)
        usual.append(suspensions.usual)
    assert usual == [0, 0, 0, 30, 30]

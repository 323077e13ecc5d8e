"""Membership under events that come in any order, twice or never."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from elastic_mpi.core.pool import membership
from elastic_mpi.core.pool.membership import SETTLE, Evict, Membership, Send
from elastic_mpi.core.pool.messages import (
    Beat,
    Goodbye,
    Hello,
    SectionSpec,
    Stale,
    Welcome,
    WorkerEnded,
)
from elastic_mpi.core.pool.reasons import EndReason, Preemption
from elastic_mpi.core.pool.sections import Cause, SectionState
from elastic_mpi.transport import codec

LOST_AFTER = 20.0
SPECS = [SectionSpec("a", "x", 2), SectionSpec("b", "x", 2), SectionSpec("c", "x#2", 2)]
# A peer is a spec, a rank and an attempt to join.
peers = st.tuples(st.integers(0, 2), st.integers(0, 1), st.integers(0, 1))


def joined(ranks=2, **hello):
    pool = Membership(LOST_AFTER)
    for rank in range(ranks):
        pool.heard(f"p{rank}", Hello(SPECS[0], rank, "host", **hello), 0.0)
        pool.worker_joined(pool.ranks[f"p{rank}"], 0)
    return pool, pool.sections["x"]


def run(pool, start, end, beating=()):
    for step in range(int(start * 10), int(end * 10)):
        for peer in beating:
            pool.heard(peer, Beat(pool.ranks[peer].probe), step / 10)
        pool.tick(step / 10)


class AnyEvents(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.pool, self.now = Membership(LOST_AFTER), 0.0
        self.evicted, self.ended, self.seen = [], {}, set()

    def do(self, instructions):
        self.evicted += [todo.rank for todo in instructions if isinstance(todo, Evict)]
        self.seen |= set(self.pool.ranks.values())
        return instructions

    @rule(peer=peers)
    def hello(self, peer):
        hello = Hello(SPECS[peer[0]], peer[1], f"host{peer[1]}")
        assert isinstance(self.do(self.pool.heard(str(peer), hello, self.now))[0].message, Welcome)

    @rule(
        peer=peers,
        message=st.builds(Beat, st.integers(0, 2), st.none() | st.just("SIGTERM"), st.booleans())
        | st.builds(WorkerEnded, st.integers(0, 1), st.just(EndReason.KILLED), st.just(""))
        | st.builds(Goodbye, st.just("bye"), st.booleans()),
    )
    def message(self, peer, message):
        known = str(peer) in self.pool.ranks
        todo = self.do(self.pool.heard(str(peer), message, self.now))
        if not known:
            assert todo in ([], [Send(str(peer), Stale())])

    @rule(peer=peers, event=st.sampled_from(["joined", "left", "unreachable", "dismiss"]))
    def rank_event(self, peer, event):
        rank = self.pool.ranks.get(str(peer))
        if event == "unreachable":
            self.do(self.pool.unreachable(str(peer), self.now))
        elif rank and event == "joined":
            self.do(self.pool.worker_joined(rank, 0))
        elif rank and event == "left":
            self.do(self.pool.worker_left(rank, 0, self.now))
        elif rank:
            self.do(self.pool.dismiss(rank, "done", self.now))

    @rule(pick=st.integers(0, 9), event=st.sampled_from(["drain", "preempted", "oom", "ends"]))
    def section_event(self, pick, event):
        if sections := list(self.pool.sections.values()):
            section = sections[pick % len(sections)]
            if event == "drain":
                self.do(self.pool.drain(section, "asked", self.now))
            elif event == "ends":
                self.do(self.pool.job_ends_in(section, 30, self.now))
            else:
                self.do(self.pool.job_explained(section, event, event == "preempted", self.now))

    @rule(seconds=st.sampled_from([0.1, 0.6, 7, 30]))
    def time_passes(self, seconds):
        end = self.now + seconds
        while self.now < end:
            self.now += min(0.9, seconds)
            self.do(self.pool.tick(self.now))

    @invariant()
    def a_section_lives_exactly_while_it_has_ranks(self):
        for section in self.pool.sections.values():
            assert section.live == bool(section.ranks)
            assert all(self.pool.ranks[peer] is rank for peer, rank in section.ranks.items())

    @invariant()
    def each_rank_that_went_was_evicted_once(self):
        gone = self.seen - set(self.pool.ranks.values())
        assert len(self.evicted) == len(gone) and set(self.evicted) == gone

    @invariant()
    def an_end_is_final_but_for_a_late_explanation(self):
        for name, section in self.pool.sections.items():
            before = self.ended.get(name)
            assert before in (None, section.state) or (before, section.state) == (
                "lost",
                "cancelled",
            )
            if not section.live:
                self.ended[name] = section.state

    @invariant()
    def live_sections_name_their_workers_apart(self):
        live = [section for section in self.pool.sections.values() if section.live]
        names = [section.spec.name for section in live if not section.name_is_taken]
        assert len(names) == len(set(names))

    def teardown(self):
        self.time_passes(LOST_AFTER + 5)
        assert not self.pool.ranks


TestAnyEvents = AnyEvents.TestCase
TestAnyEvents.settings = settings(max_examples=150, stateful_step_count=40)


@given(stall=st.floats(1.1, 5000))
def test_a_stall_of_the_coordinator_evicts_nobody(stall):
    pool, section = joined()
    run(pool, 0, 10)
    pool.tick(10 + stall)
    assert section.state is SectionState.ACTIVE and len(section.ranks) == 2


def test_siblings_of_a_vanished_rank_are_benched_until_they_answer():
    pool, section = joined()
    pool.worker_left(pool.ranks["p0"], 0, 1.0)
    pool.unreachable("p0", 1.0)
    run(pool, 1, 1 + SETTLE, beating=["p1"])
    assert section.on_hold
    run(pool, 1 + SETTLE, 3)
    assert section.on_hold
    run(pool, 3, 3.5, beating=["p1"])
    assert not section.on_hold and section.state is SectionState.ACTIVE


def test_a_section_drains_shortly_before_its_walltime_ends():
    pool, section = joined(1, ends_in=100.0)
    run(pool, 0, 79, beating=["p0"])
    assert section.state is SectionState.ACTIVE
    run(pool, 79, 81, beating=["p0"])
    assert section.state is SectionState.DRAINING


def test_a_rank_whose_tasks_share_its_gil_may_be_silent_for_longer():
    pool, section = joined(1, shares_gil=True)
    run(pool, 0, 5 * LOST_AFTER)
    assert section.live
    run(pool, 5 * LOST_AFTER, 400)
    assert section.state is SectionState.LOST


def test_what_is_remembered_of_ended_sections_is_bounded(monkeypatch):
    monkeypatch.setattr(membership, "MOST_REMEMBERED", 3)
    monkeypatch.setattr(membership, "MOST_NAMES", 5)
    pool = Membership(LOST_AFTER)
    for number in range(20):
        for name in "again", f"once{number}":
            pool.heard("p", Hello(SectionSpec(f"{name}.{number}", name, 1), 0, "host"), number)
            pool.heard("p", Goodbye("done"), number + (name != "again") / 2)
        pool.tick(number + 1)
    assert list(pool.sections) == ["once18", "again#20", "once19"]
    assert len(pool.latest) == 3 and len(pool._names) <= 6


@pytest.mark.parametrize(
    ("message", "is_preempted"),
    [
        (Beat(warning=Preemption.SIGTERM, preemption=Preemption.SIGTERM), True),
        (Goodbye(Preemption.SIGTERM, preemption=Preemption.SIGTERM), True),
        (Beat(warning="it got SIGTERM"), False),
        (Goodbye("it got SIGTERM"), False),
    ],
)
def test_a_rank_says_whether_its_warning_is_a_preemption(message, is_preempted):
    pool, section = joined(1)
    pool.heard("p0", codec.decode(codec.encode(message)), 1.0)
    assert (section.reason, section.is_preempted) == ("it got SIGTERM", is_preempted)


@pytest.mark.parametrize("cause", Cause)
def test_the_batch_system_says_whether_a_loss_was_a_preemption(cause):
    pool, section = joined(1)
    run(pool, 0, 2 * LOST_AFTER)
    pool.job_explained(section, cause.reason, cause.is_cancellation, 2 * LOST_AFTER)
    assert section.reason == f"its job {cause}"
    assert section.is_preempted == (cause not in (Cause.OUT_OF_MEMORY, Cause.TIME_LIMIT))

"""The ledger, driven by a model of Dask's scheduler over random graphs, costs and losses."""

import math

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from elastic_mpi.core.results.cost import (
    BIG,
    FIRST_SPEED,
    MIN_SAVING_FACTOR,
    RecomputeCost,
    copy_seconds,
)
from elastic_mpi.core.results.ledger import Ledger, Save, Unkept, Way
from elastic_mpi.core.results.repeats import Repeats

GB = 10**9
SECTIONS = st.sampled_from("ab")


@st.composite
def graphs(draw):
    """Each task is (inputs, seconds, bytes), and uses only tasks before it."""
    tasks = []
    for number in range(draw(st.integers(1, 20))):
        inputs = (
            draw(st.sets(st.integers(max(0, number - 4), number - 1), max_size=3)) if number else ()
        )
        seconds = draw(st.sampled_from([0.001, 0.015, 0.15, 1.5, 60]))
        tasks.append((sorted(inputs), seconds, draw(st.sampled_from([28, 10**7, 10**8, GB]))))
    return tasks


class Run(RuleBasedStateMachine):
    @initialize(tasks=graphs())
    def submit(self, tasks):
        self.ledger, self.tasks = Ledger(), tasks
        self.users = {
            k: [n for n, task in enumerate(tasks) if k in task[0]] for k in range(len(tasks))
        }
        self.wanted = {key for key, users in self.users.items() if not users}
        self.waiting, self.done, self.copies = set(self.users), set(), set()
        self.memory = {}  # the section that holds each result, or None for the keeper

    def ready(self):
        return [k for k in sorted(self.waiting) if all(i in self.memory for i in self.tasks[k][0])]

    def drop(self, keys):
        for key in keys:
            self.copies.remove(key)

    @precondition(lambda self: self.waiting)
    @rule(choice=st.integers(0, 20), section=SECTIONS)
    def finish_a_task(self, choice, section):
        ledger, ready = self.ledger, self.ready()
        key = ready[choice % len(ready)]
        inputs, seconds, nbytes = self.tasks[key]
        assert ledger.is_repeat(key) == (key in self.done)
        ledger.began(key, inputs)
        shared = [(i, len(self.users[i])) for i in inputs]
        self.drop(ledger.finished(key, shared, seconds, nbytes, keepable=True))
        ledger.stopped(key)
        self.waiting.remove(key)
        self.done.add(key)
        self.memory[key] = section
        if key in self.wanted or ledger.is_worth_a_copy(key):
            ledger.protect(key)
        for save in list(ledger.plan(0, math.inf)):
            self.copies.add(save.key)
            self.drop(ledger.copied(save.key))
        for used in inputs:
            if self.waiting.isdisjoint(self.users[used]):
                del self.memory[used]
                self.drop(ledger.released(used))

    @rule(section=SECTIONS)
    def lose_a_section(self, section):
        lost, before = set(), set(self.waiting)
        for key in [key for key, holder in self.memory.items() if holder == section]:
            if key in self.copies:
                self.memory[key] = None
                self.ledger.restored(key)
            else:
                del self.memory[key]
                self.drop(self.ledger.lost(key))
                lost.add(key)
        for key in lost:
            self.compute_again(key)
        undone = self.waiting - before
        at_stake = [key for key in undone if key in lost or len(self.users[key]) > 1]
        to_copy = sum(copy_seconds(self.tasks[key][2], FIRST_SPEED) for key in at_stake)
        assert sum(self.tasks[key][1] for key in undone) <= MIN_SAVING_FACTOR * to_copy + 1e-9
        assert undone.isdisjoint(self.wanted)

    def compute_again(self, key):
        if key in self.waiting:
            return
        self.waiting.add(key)
        released = [i for i in self.tasks[key][0] if i not in self.memory and i not in self.waiting]
        restore, dropped = self.ledger.will_run(key, released)
        self.drop(dropped)
        for needed in restore:
            assert needed in self.copies
            self.memory[needed] = None
            self.ledger.restored(needed)
        for needed in set(released) - set(restore):
            self.compute_again(needed)

    @invariant()
    def no_copy_outlives_its_use(self):
        needed, stack = set(), [*self.memory, *(self.waiting & self.done)]
        while stack:
            needed.add(key := stack.pop())
            stack += [] if key in self.copies else set(self.tasks[key][0]) - needed
        assert self.copies <= needed

    def teardown(self):
        if hasattr(self, "ledger"):
            while self.waiting:
                self.finish_a_task(0, "a")
            assert self.copies == self.wanted
            for key in self.wanted:
                self.drop(self.ledger.released(key))
            assert not self.copies and not self.ledger._entries


TestRun = Run.TestCase
TestRun.settings = settings(max_examples=100, stateful_step_count=40, deadline=None)


def finish(ledger, key, *inputs, seconds=0.0, nbytes=10**8):
    return ledger.finished(key, [(i, 1) for i in inputs], seconds, nbytes, keepable=True)


def protected(**options):
    ledger = Ledger()
    finish(ledger, "x", seconds=60, nbytes=2 * BIG)
    ledger.protect("x", **options)
    return ledger


def ways(ledger, now=0, room=GB):
    return [plan.way if isinstance(plan, Save) else plan for plan in ledger.plan(now, room)]


def test_a_result_is_worth_a_copy_by_its_cost_against_its_size():
    assert RecomputeCost(0).worth_a_copy(0.5, 1000) and RecomputeCost(math.inf).worth_a_copy(
        0, 100 * GB
    )
    assert not RecomputeCost(0).worth_a_copy(0.001, 1000) and not RecomputeCost(0).worth_a_copy(
        5, GB
    )


def test_a_chain_of_large_cheap_results_is_not_copied_until_one_is_much_smaller():
    ledger = Ledger()
    finish(ledger, 0, seconds=600)
    ledger.copied(0)
    for key in range(1, 20):
        assert finish(ledger, key, key - 1, seconds=0.01) == ledger.released(key - 1) == []
        assert not ledger.is_worth_a_copy(key)
    finish(ledger, "sum", 19, nbytes=10**7)
    ledger.released(19)
    assert ledger.is_worth_a_copy("sum") and ledger.copied("sum") == [0]


def test_a_slow_disk_gets_fewer_copies_and_a_run_that_repeats_work_more():
    def is_worth(ledger):
        finish(ledger, "probe", seconds=1, nbytes=2 * 10**7)
        return ledger.is_worth_a_copy("probe")

    ledger = Ledger()
    assert is_worth(ledger)
    ledger.measured(GB, 10)
    assert not is_worth(ledger)
    ledger.lost("probe")
    assert is_worth(ledger)


def test_the_disk_comes_first_then_a_peer_then_a_pause():
    ledger = protected()
    for way in (Way.DISK, Way.PEER):
        [save] = ledger.plan(0, GB)
        assert save.way is way and ledger.is_being_saved("x")
        ledger.failed(save, 0)
    assert ways(ledger) == [Unkept("x", too_large=False)] and not ledger.is_being_saved("x")
    assert ways(ledger, now=1.5) == [] and ways(ledger, now=3) == [Way.DISK]


def test_a_mirrored_result_goes_to_the_disk_when_there_is_room():
    ledger = protected()
    assert ways(ledger, room=BIG) == [Way.PEER]
    ledger.spread("x", True)
    assert ways(ledger, now=5, room=BIG) == [] and ways(ledger, now=10) == [Way.DISK]


def test_what_would_pass_through_the_coordinator_stays_mirrored_until_that_ends():
    ledger = protected(peer_first=True)
    assert ways(ledger) == [Way.PEER]
    ledger.spread("x", True)
    assert ways(ledger, now=5) == []
    ledger.coordinator_ends()
    assert ways(ledger, now=5) == [Way.DISK]


def test_no_copy_is_made_while_a_task_that_used_the_result_could_run_again():
    ledger = protected()
    [save] = ledger.plan(0, GB)
    ledger.began("user", ["x"])
    assert not ledger.stands(save) and ways(ledger, now=5) == []
    finish(ledger, "user", "x")
    ledger.stopped("user")
    assert ways(ledger, now=10) == []
    ledger.copied("user")
    assert ways(ledger, now=10) == [Way.DISK]


def test_repeats_alarm_only_when_they_go_on_and_are_a_large_share():
    def alarms(useful, repeated, times):
        repeats = Repeats()
        for _ in range(times):
            repeats.add(useful, repeated=False)
            repeats.add(repeated, repeated=True)
        return repeats.is_alarming

    assert alarms(1, 1, times=20)
    assert not alarms(10, 1, times=1000) and not alarms(1, 3600, times=1)

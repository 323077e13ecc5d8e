"""Each worker gets neighbouring outputs of a shuffle, and none idles while some wait."""

import random

import pytest

from elastic_mpi.engine.scheduler.placement.stretches import Stretches, lengths_for


def waiting(count, priority=lambda output: output):
    stretches = Stretches()
    for output in range(count):
        stretches.add(output, (priority(output),))
    return stretches


def test_workers_that_take_turns_each_get_neighbours():
    stretches = waiting(12)
    taken = [stretches.take(worker, 3) for worker in "ab" * 6]
    assert taken[::2] == [0, 1, 2, 6, 7, 8] and taken[1::2] == [3, 4, 5, 9, 10, 11]
    assert not stretches


def test_dasks_order_holds_among_stretches_and_within_one():
    stretches = waiting(8, lambda output: -output)
    assert [stretches.take(worker, 4) for worker in "abab"] == [7, 3, 6, 2]


@pytest.mark.parametrize(("sign", "halves"), [(1, ([4, 3, 2, 1], 5)), (-1, ([4, 5, 6, 7], 3))])
def test_a_late_worker_takes_the_later_half_of_the_longest_stretch(sign, halves):
    stretches = waiting(9, lambda output: sign * output)
    stretches.take("early", 9)
    assert stretches.offer("late").is_anothers and not stretches.offer("early").is_anothers
    first = stretches.take("late", 9)
    assert (stretches.stretch_of("early"), first) == halves


def test_the_stretch_of_a_worker_that_leaves_is_next():
    stretches = waiting(8)
    stretches.take("leaving", 4)
    stretches.give_back("leaving")
    assert [stretches.take("late", 4) for _ in range(4)] == [1, 2, 3, 4]


@pytest.mark.parametrize("seed", range(5))
def test_each_output_is_taken_once_whatever_the_workers_do(seed):
    chance = random.Random(seed)
    stretches = waiting(200, lambda _: chance.random())
    taken = []
    while stretches:
        taken.append(stretches.take(chance.randrange(7), chance.randint(1, 50)))
        stretches.give_back(chance.randrange(70))
    assert sorted(taken) == list(range(200))


def test_a_stretch_is_shorter_the_larger_the_shards_are():
    assert lengths_for(100, 100, 100 * 100 * 1024) == (64, 1024)
    assert lengths_for(100, 100, 100 * 100 * 10**7) == (1, 1)

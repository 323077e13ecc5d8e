"""Graphs of `delayed` and bags that have slow tasks at their start.

A workload takes `count`, `slow` and a folder. Each of its `count` slow tasks calls `slow` with its
own number. It returns two functions: one computes the result on the current client, and the other
raises if that result differs from one computed without Dask.
"""

import functools
import operator

import dask
import dask.bag as db
import numpy as np

LARGE = 1_000_000  # floats: 8 MB
LINKS = 3  # cheap tasks in a chain


def fan(count, slow, folder):
    numbers = [dask.delayed(_number)(number, slow) for number in range(count)]
    total = dask.delayed(sum)([leaf for x in numbers for leaf in (x + 1, x * x)])
    return total.compute, _equals(sum(x + 1 + x * x for x in range(count)))


def chain(count, slow, folder):
    level = [dask.delayed(_large)(number, slow) for number in range(count)]
    for _ in range(LINKS):
        level = [array + 1 for array in level]
    while len(level) > 1:
        level = [functools.reduce(operator.add, level[i : i + 2]) for i in range(0, len(level), 2)]
    return level[0].compute, _equals(count * (np.arange(LARGE) + LINKS) + sum(range(count)))


def bag(count, slow, folder):
    numbers = db.from_sequence(range(count), npartitions=count).map(_number, slow)
    total = numbers.map(pow, 2).fold(operator.add)
    return total.compute, _equals(sum(x * x for x in range(count)))


def _equals(expected):
    return functools.partial(np.testing.assert_array_equal, desired=expected)


def _number(number, slow):
    slow(number)
    return number


def _large(number, slow):
    return np.arange(LARGE, dtype=float) + _number(number, slow)

"""Workloads of futures, `delayed` and bags that have slow tasks at their start.

A workload takes `count`, `slow` and a pool's folder. Each of its `count` slow tasks does its work
in `with slow(number)`. It returns two functions: one computes the result on the current client,
and the other raises if that result differs from one computed without Dask.
"""

import contextlib
import functools
import operator

import dask
import dask.bag as db
import numpy as np
from distributed import default_client

WALKERS, STRIDES = 50_000, 40  # of a case of the sweep, whose result is 400 kB
SIDE = 512  # of a field: 2 MB
BRANCHES = 4  # of each sum in the reduction
LARGE = 1_000_000  # floats: 8 MB
LINKS = 3  # cheap tasks in a chain
STEPS = 16  # of a long task, with a checkpoint after each
RELAXATIONS = 20  # in a step

_AT_ONCE = contextlib.nullcontext  # in place of `slow`, for the right answer


def sweep(count, slow, folder):
    def compute():
        client = default_client()
        return np.array(client.gather(client.map(_walk, range(count), slow=slow)))

    return compute, _equals(_serial_sweep(count))


def fan(count, slow, folder):
    """One filter fans out to all slow tasks, each of those to two others, and a tree sums them."""
    damping = dask.delayed(_damping)()
    fields = [dask.delayed(_field)(number, damping, slow) for number in range(count)]
    leaves = [dask.delayed(derive)(field) for field in fields for derive in (np.square, _slope)]
    return _tree(leaves, BRANCHES).compute, _equals(_serial_fan(count))


def chain(count, slow, folder):
    level = [dask.delayed(_large)(number, slow) for number in range(count)]
    for _ in range(LINKS):
        level = [array + 1 for array in level]
    expected = count * (np.arange(LARGE) + LINKS) + sum(range(count))
    return _tree(level, 2).compute, _equals(expected)


def bag(count, slow, folder):
    numbers = db.from_sequence(range(count), npartitions=count).map(_number, slow)
    total = numbers.map(pow, 2).fold(operator.add)
    return total.compute, _equals(sum(x * x for x in range(count)))


def long(count, slow, folder):
    """Each step counts as a slow task, so that a checkpoint that is not used shows as a repeat."""
    cases = [range(first, min(first + STEPS, count)) for first in range(0, count, STEPS)]

    def compute():
        client = default_client()
        return np.array(client.gather(client.map(_simulate, cases, slow=slow)))

    return compute, _equals(_serial_long(tuple(cases)))


def _equals(expected):
    return functools.partial(np.testing.assert_allclose, desired=expected, rtol=1e-12)


def _tree(level, branches):
    while len(level) > 1:
        level = [dask.delayed(sum)(level[i : i + branches]) for i in range(0, len(level), branches)]
    return level[0]


def _walk(number, slow):
    with slow(number):
        generator = np.random.default_rng(number)
        return sum(generator.normal(size=WALKERS) for _ in range(STRIDES))


@functools.cache
def _serial_sweep(count):
    return np.array([_walk(number, _AT_ONCE) for number in range(count)])


def _damping():
    return np.exp(-50 * np.hypot(*np.meshgrid(*[np.fft.fftfreq(SIDE)] * 2)))


def _field(number, damping, slow):
    with slow(number):
        noise = np.random.default_rng(number).normal(size=(SIDE, SIDE))
        return np.fft.ifft2(np.fft.fft2(noise) * damping).real.copy()


def _slope(field):
    return np.hypot(*np.gradient(field))


@functools.cache
def _serial_fan(count):
    damping = _damping()
    fields = (_field(number, damping, _AT_ONCE) for number in range(count))
    return sum(np.square(field) + _slope(field) for field in fields)


def _number(number, slow):
    with slow(number):
        return number


def _large(number, slow):
    with slow(number):
        return np.arange(LARGE, dtype=float) + number


def _simulate(steps, slow):
    """Heat spreads over a plate. Outside a pool of elastic-mpi, nothing is saved or restored."""
    from elastic_mpi import checkpoint, restore

    done, plate = restore((0, np.random.default_rng(steps[0]).random((SIDE, SIDE))))
    for step in steps[done:]:
        with slow(step):
            for _ in range(RELAXATIONS):
                around = plate[:-2, 1:-1] + plate[2:, 1:-1] + plate[1:-1, :-2] + plate[1:-1, 2:]
                plate[1:-1, 1:-1] = around / 4
            done += 1
            checkpoint((done, plate))
    return plate


@functools.cache
def _serial_long(cases):
    return np.array([_simulate(steps, _AT_ONCE) for steps in cases])

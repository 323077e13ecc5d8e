import collections
import dataclasses
import datetime
import enum
import functools
import pathlib

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
from dask._task_spec import Task, TaskRef, convert_legacy_graph, parse_input

from elastic_mpi.engine.scheduler.state.describe import MAX_LENGTH, describe_call


def simulate(*args, **kwargs):
    pass


def call(*args, **kwargs):
    """Describe the task that `client.submit(simulate, ...)` makes."""
    kwargs = {name: parse_input(value) for name, value in kwargs.items()}
    return describe_call(Task("key", simulate, *map(parse_input, args), **kwargs))


@dataclasses.dataclass
class Model:
    mass: float
    name: str


@dataclasses.dataclass(slots=True)
class Slotted:
    mass: float


class Colour(enum.Enum):
    RED = 1


Point = collections.namedtuple("Point", "x y")


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        (17, "17"),
        ("a\x1b[31m\n", r"'a\x1b[31m\n'"),
        ({"depth": [1.5, None]}, "{'depth': [1.5, None]}"),
        (list(range(1000)), "[0, 1, 2, 3, 4, 5, ...]"),
        (Model(2.0, "iron"), "Model(mass=2.0, name='iron')"),
        (Slotted(2.0), "Slotted(mass=2.0)"),
        (Point(1, 2), "Point(x=1, y=2)"),
        (Colour.RED, "Colour.RED"),
        (np.float32(0.5), "0.5"),
        (np.arange(3), "array([0, 1, 2])"),
        (np.zeros((64, 64)), "<ndarray (64, 64) float64>"),
        (pd.DataFrame({"a": [1, 2]}), "<DataFrame (2, 1)>"),
        (pathlib.Path("/data/a.h5"), "Path('/data/a.h5')"),
        (datetime.date(2020, 1, 2), "2020-01-02"),
        (bytes(5000), "<5,000 bytes>"),
        (TaskRef(("load", 3)), "<result of ('load', 3)>"),
        ([TaskRef("a"), {"b": TaskRef("b")}], "[<result of 'a'>, {'b': <result of 'b'>}]"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_shows_the_parameters(value, shown):
    assert call(value, seed=3) == f"simulate({shown}, seed=3)"


def test_looks_through_partials_delayed_calls_and_fused_tasks():
    partial = Task("key", functools.partial(simulate, 1, mode="fast"), 2)
    assert describe_call(partial) == "simulate(1, 2, mode='fast')"

    lazy = dask.delayed(simulate)(1, mode="fast")
    task = convert_legacy_graph(dict(lazy.dask))[lazy.key]
    assert describe_call(task) == "simulate(1, mode='fast')"

    fused = Task.fuse(Task("a", simulate, 1), Task("b", abs, TaskRef("a")))
    assert describe_call(fused) == "simulate(1); abs(<result of 'a'>)"

    (blocks,) = dask.optimize(da.ones(4, chunks=2).map_blocks(simulate, dtype=float))
    assert any("simulate(" in describe_call(task) for task in dict(blocks.dask).values())


def test_runs_none_of_the_users_code():
    calls = []

    def trap(*args):
        calls.append(args[1:])
        raise RuntimeError

    class Meta(type):
        __eq__ = __repr__ = __getattr__ = trap
        __hash__ = type.__hash__

    class Lazy(metaclass=Meta):
        __repr__ = __str__ = __getattribute__ = __len__ = __iter__ = __eq__ = trap
        size = property(trap)

    class Rows(list):
        __repr__ = __iter__ = __len__ = trap

    task = Task("key", simulate)
    task.args = (Lazy(), Rows([1]), {1: Lazy()})
    calls.clear()
    assert describe_call(task) == "simulate(<Lazy>, [1], {1: <Lazy>})"
    assert calls == []


def test_is_bounded_for_huge_and_cyclic_arguments():
    cycle = []
    cycle += [cycle] * 100
    task = Task("key", simulate)
    task.args = (10**100_000, "x" * 10**7, range(10**30), cycle, *range(10**5))
    text = describe_call(task)
    assert text.startswith("simulate(<int of 332193 bits>, 'xxx")
    assert len(text) <= MAX_LENGTH


def test_never_raises():
    assert describe_call(Task.__new__(Task)) == "<a call that cannot be shown>"

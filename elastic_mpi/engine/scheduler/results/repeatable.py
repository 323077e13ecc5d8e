"""Tells the parts of a collection that will come out the same if they are computed again.

Dask gives a seed to each part that draws random numbers, so that holds for a part which calls only
Dask and the libraries beneath it. Any other task may be random. A mistake here costs no wrong
answer, since a value that is computed again is still checked.
"""

from __future__ import annotations

import pickle
import types
from collections.abc import Iterable
from typing import Any

from distributed.scheduler import TaskState

_LIBRARIES = frozenset(
    {"dask", "distributed", "numpy", "pandas", "pyarrow", "fsspec", "toolz", "cytoolz"}
    | {"builtins", "collections", "copyreg", "datetime", "functools", "operator", "_operator"}
)
_UNSEEDED = (b"sample", b"empty")  # Even the libraries have functions by these names.


class _MayBeRandom(Exception):
    pass


def are_repeatable(tasks: Iterable[TaskState]) -> bool:
    one_of_each_group = {ts.group: ts for ts in tasks if ts.run_spec}
    return all(map(_is_repeatable, one_of_each_group.values()))


def _is_repeatable(ts: TaskState) -> bool:
    if not isinstance(ts.key, tuple):
        return False
    try:
        _CallSearch().dump(ts.run_spec)
    except Exception:  # It may be random, or has something that only cloudpickle can take.
        return False
    return True


class _CallSearch(pickle.Pickler):
    """Walks through a task, and raises at the first call that may be random."""

    def __init__(self) -> None:
        super().__init__(self, protocol=5, buffer_callback=lambda _: False)

    def write(self, data: bytes) -> None:
        if any(name in data for name in _UNSEEDED):
            raise _MayBeRandom

    def reducer_override(self, value: Any) -> Any:
        is_callable = isinstance(value, type | types.FunctionType | types.BuiltinFunctionType)
        if is_callable and str(value.__module__).partition(".")[0] not in _LIBRARIES:
            raise _MayBeRandom
        return NotImplemented

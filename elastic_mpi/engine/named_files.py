"""Finds the files that a task's arguments name."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import stat
import types
import zlib
from collections.abc import Callable, Iterable
from pathlib import PurePath
from typing import Any

from dask._task_spec import DataNode, GraphNode, Task

from elastic_mpi.core.resume.validation import FileNow

MAX_NAME = 1024
MAX_VALUES = 10_000
MAX_DEPTH = 8
# A sequence with this many values in a row that name no file is data. Each check costs a call.
MAX_MISSES_IN_A_ROW = 32
MAX_MISSES = 256

_PLAIN = frozenset({int, float, bool, bytes, types.NoneType})
_TEXT = (str, PurePath)
_CALLS = (Task, functools.partial)
_CODE = (type, types.FunctionType, types.ModuleType, types.BuiltinFunctionType)


def status_of(name: bytes) -> FileNow | None:
    """Return the status of a regular file, or None for anything else."""
    try:
        found = os.stat(name)
    except (OSError, ValueError):
        return None
    if not stat.S_ISREG(found.st_mode):
        return None
    place = zlib.crc32(os.path.realpath(name))
    return FileNow(found.st_size, found.st_mtime_ns, found.st_ctime_ns, place)


def search(values: Iterable[Any], is_file: Callable[[bytes], object]) -> None:
    """Call `is_file` with each text that may be a file's name."""
    with contextlib.suppress(RuntimeError):  # Another task is changing a shared input.
        _Search(is_file).visit_all(values, MAX_DEPTH, MAX_VALUES)


class _Search:
    """A bounded walk through nested values. Its methods return whether they found a file."""

    def __init__(self, is_file: Callable[[bytes], object]) -> None:
        self._is_file = is_file
        self._values_left = MAX_VALUES
        self._misses_left = MAX_MISSES

    def visit_all(self, values: Iterable[Any], depth: int, max_misses: int) -> bool:
        found = False
        left = max_misses
        for value in values:
            self._values_left -= 1
            if type(value) not in _PLAIN and self._visit(value, depth):
                found = True
                left = max_misses
            else:
                left -= 1
            if not left or self._values_left <= 0 or self._misses_left <= 0:
                break
        return found

    def _visit(self, value: Any, depth: int) -> bool:
        if isinstance(value, _TEXT):
            return self._names_a_file(str(value))
        if not depth or isinstance(value, _CODE):
            return False
        if type(value) in (list, tuple, set, frozenset):
            return self.visit_all(value, depth - 1, MAX_MISSES_IN_A_ROW)
        if isinstance(value, dict):
            return self.visit_all(dict.values(value), depth - 1, MAX_MISSES)
        return self.visit_all(_parts_of(value), depth - 1, MAX_MISSES)

    def _names_a_file(self, text: str) -> bool:
        if not 0 < len(text) <= MAX_NAME or "\n" in text:
            return False
        try:
            found = bool(self._is_file(os.fsencode(text)))
        except UnicodeError:
            return False
        self._misses_left -= not found
        return found


def _parts_of(value: Any) -> Iterable[Any]:
    if isinstance(value, _CALLS):
        named = value.kwargs if isinstance(value, Task) else value.keywords
        return itertools.chain([value.func], named.values(), value.args)
    if isinstance(value, GraphNode):
        return (value.value,) if isinstance(value, DataNode) else ()
    if isinstance(value, types.MethodType):
        return (value.__self__,)
    if isinstance(value, tuple):
        return value
    # This avoids getattr, which a proxy or a lazy object would act on.
    try:
        return tuple(object.__getattribute__(value, "__dict__").values())
    except AttributeError:
        slots = [s for s in vars(type(value)).values() if isinstance(s, types.MemberDescriptorType)]
        return [getattr(value, slot.__name__, None) for slot in slots]

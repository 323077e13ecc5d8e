"""Finds the texts in a value, any of which may name a file."""

from __future__ import annotations

import contextlib
import functools
import gc
import logging
import types
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import islice
from pathlib import PurePath
from typing import Any

from dask._task_spec import DataNode, GraphNode, Task, TaskRef

MAX_LENGTH = 4096
FIRST_OF_A_SEQUENCE = 32
FIRST_OF_OTHERS = 512  # An entry of a dictionary may have two parts.

_NO_TEXT = frozenset({int, float, complex, bool, types.NoneType, bytearray, memoryview})
_SEQUENCES = (list, tuple, set, frozenset)
_CODE = (type, types.FunctionType, types.ModuleType, types.CodeType)
_OPAQUE = (types.BuiltinFunctionType, types.FrameType, logging.Logger, TaskRef)

PartsOfCode = Callable[[Any], Iterable[Any]]


@dataclass(slots=True)
class Found:
    texts: set[str] = field(default_factory=set)
    is_complete: bool = True


def texts_in(
    values: Iterable[Any],
    limit: int,
    parts_of_code: PartsOfCode | None = None,
    *,
    with_numbers: bool = False,
    only_first_items: bool = False,
) -> Found:
    """Search at most `limit` values, the outer ones first.

    Functions, classes and modules are passed over, unless `parts_of_code` says what is in them.
    `only_first_items` keeps one long container from using up the limit.
    """
    found = Found()
    queue = list(values)
    visited: set[int] = set()
    for value in queue:  # The queue grows meanwhile.
        kind = type(value)
        if kind in _NO_TEXT:
            if with_numbers and kind in (int, float) and abs(value) < 10**20:
                found.texts.add(str(value))
        elif issubclass(kind, str | bytes | PurePath):
            text = str(value) if issubclass(kind, PurePath) else value
            if 0 < len(text) <= MAX_LENGTH:
                found.texts.add(_as_text(text))
        elif id(value) not in visited:
            visited.add(id(value))
            if issubclass(kind, _CODE):
                parts = parts_of_code(value) if parts_of_code else ()
            else:
                parts = _parts_of(value)
            if only_first_items:
                parts = islice(
                    parts, FIRST_OF_A_SEQUENCE if kind in _SEQUENCES else FIRST_OF_OTHERS
                )
            with contextlib.suppress(RuntimeError):  # Another task is changing a shared input.
                queue += islice(parts, max(0, limit + 1 - len(queue)))
    found.is_complete = len(queue) <= limit
    return found


def _as_text(text: str | bytes) -> str:
    return str.__str__(text) if isinstance(text, str) else text.decode(errors="surrogateescape")


def _parts_of(value: Any) -> Iterable[Any]:
    """Return what a value refers to, without running any code of its class."""
    kind = type(value)
    if kind in _SEQUENCES:
        return value  # type: ignore[no-any-return]
    if issubclass(kind, dict):
        return _parts_of_dict(value)
    if issubclass(kind, Task):
        return (value.func, *value.args, *value.kwargs.values())
    if issubclass(kind, GraphNode):
        return (value.value,) if issubclass(kind, DataNode) else ()
    if issubclass(kind, functools.partial):
        return (value.func, *value.args, *value.keywords.values())
    module = str(kind.__module__)
    if module.startswith("xarray."):
        return _parts_in_xarray(value)
    if module.startswith("pandas.core.internals"):  # It leads only to arrays, which are not read.
        return ()
    return () if issubclass(kind, _OPAQUE) else gc.get_referents(value)


def _parts_in_xarray(value: Any) -> Iterable[Any]:
    if type(value).__name__ == "CachingFileManager":  # It also leads to all other open files.
        return (vars(value).get("_args"),)
    # Attributes only describe the data, and often cite an address.
    attributes = getattr(value, "_attrs", None) if hasattr(type(value), "_attrs") else None
    return [part for part in gc.get_referents(value) if part is not attributes]


def _parts_of_dict(value: dict[Any, Any]) -> Iterable[Any]:
    for key, item in dict.items(value):
        # Most keys are the names of attributes or columns.
        if not (type(key) is str and key.isidentifier()):
            yield from (key, item)
        elif not key.startswith("__") or key == "__wrapped__":
            yield item

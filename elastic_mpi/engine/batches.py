"""Cuts a long text, or a container of many small objects, into batches that are pickled apart.

One pickle remembers every object that it has met, which can take as much memory as those objects,
and it copies a text whole. A batch is pickled apart only if nothing else refers to what is in it,
so a list that appears twice in a value is still one list when it is loaded.

Stored pickles name `fill` and `join`, so these stay where they are.
"""

from __future__ import annotations

import copyreg
import datetime
import decimal
import enum
import functools
import gc
import pickle
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from itertools import compress, islice
from typing import Any

TEXT_AT_ONCE = 2**21  # This counts characters.
FIRST_BATCH = 64
BATCH_BYTES = 2**23
SMALL_OBJECT = 1024  # Beside larger objects, what a pickle remembers of them is little.

SCALARS = frozenset({int, float, bool, types.NoneType})
_IMMUTABLE = (
    *SCALARS,
    *(str, bytes, complex, decimal.Decimal),
    *(datetime.date, datetime.datetime, datetime.timedelta),
)
_CONTAINERS = (list, dict, tuple, set, frozenset)
_EMPTY = ()
_HEAP_TYPE = 1 << 9  # This flag is set for every class that a class statement has made.
_PICKLING_METHODS = ("__reduce_ex__", "__reduce__", "__getstate__")


class _Role(enum.Enum):
    LEAF = enum.auto()  # It does no harm if two batches each have it.
    PARENT = enum.auto()  # Its pickle has just what the garbage collector sees in it.
    OPAQUE = enum.auto()


def pieces_of(text: str) -> Iterator[str]:
    return (text[start : start + TEXT_AT_ONCE] for start in range(0, len(text), TEXT_AT_ONCE))


def batches_of(container: Any) -> Iterator[tuple[list[Any], bool]]:
    """Yield a container's items in batches, and whether each can be pickled apart.

    A dict's batch has its keys, and then their values.
    """
    is_array = type(container) not in _CONTAINERS
    items = iter(container.flat if is_array else container)
    values = iter(container.values() if type(container) is dict else ())
    role_of = functools.cache(_role_of)
    count = FIRST_BATCH
    while batch := [*islice(items, count), *islice(values, count)]:
        # A view of an array shares its items without a reference of its own.
        nbytes = _size_if_apart(batch, role_of, only_leaves=is_array)
        yield batch, nbytes is not None and nbytes <= BATCH_BYTES
        if nbytes is not None and nbytes > BATCH_BYTES:
            count = max(1, count // 2)
        elif nbytes is not None and nbytes < BATCH_BYTES // 4:
            count *= 2


def fill(container: Any, batches: Iterable[Any]) -> None:
    position = 0
    for batch in map(_opened, batches):
        if type(container) is list:
            container += batch
        elif type(container) is set:
            container.update(batch)
        elif type(container) is dict:
            half = len(batch) // 2
            container.update(zip(batch[:half], batch[half:], strict=True))
        else:
            items = sys.modules["numpy"].fromiter(batch, object, len(batch))
            container.flat[position : position + len(batch)] = items
            position += len(batch)


def join(batches: Iterable[Any]) -> str:
    text = ""
    for batch in batches:
        text += _opened(batch)  # This grows the text in place, where `join` would need it twice.
    return text


def _opened(batch: Any) -> Any:
    """Return the items of a batch that is a tuple, a pickle, or a call that reads a pickle."""
    if type(batch) is tuple:
        return batch
    return pickle.loads(batch() if callable(batch) else batch)


def _size_if_apart(
    level: list[Any], role_of: Callable[[Any], _Role], *, only_leaves: bool
) -> int | None:
    """Return about how many bytes a batch has, or None if it must stay with the rest."""
    nbytes = 0
    count = 0
    repeated = 0  # Each batch that has these shared texts would load them again.
    while level and nbytes <= BATCH_BYTES:
        kinds = set(map(type, level))
        count += len(level)
        if kinds <= SCALARS:
            return nbytes + 32 * len(level)
        roles = {kind: role_of(kind) for kind in kinds}
        if _Role.OPAQUE in roles.values() or (only_leaves and _Role.PARENT in roles.values()):
            return None
        is_shared = list(map(_UNSHARED.__lt__, _reference_counts(level)))
        shared = {id(each): each for each in compress(level, is_shared)}.values()
        if any(roles[type(each)] is _Role.PARENT and each is not _EMPTY for each in shared):
            return None
        repeated += sum(map(sys.getsizeof, shared))
        nbytes += sum(map(sys.getsizeof, compress(level, map(False.__eq__, is_shared))))
        nbytes += 8 * len(level)
        parents = {kind for kind in kinds if roles[kind] is _Role.PARENT}
        level = gc.get_referents(*compress(level, map(parents.__contains__, map(type, level))))
    is_worth_it = nbytes < SMALL_OBJECT * count and repeated < 2**15 + nbytes // 20
    return nbytes if is_worth_it else None


def _role_of(kind: type) -> _Role:
    if kind in _IMMUTABLE or issubclass(kind, type | enum.Enum):
        return _Role.LEAF
    if kind in _CONTAINERS:
        return _Role.PARENT
    is_plain = all(getattr(kind, name) is getattr(object, name) for name in _PICKLING_METHODS)
    is_in_python = all(
        base in (object, tuple) or base.__flags__ & _HEAP_TYPE for base in kind.__mro__
    )
    is_registered = kind in copyreg.dispatch_table
    return _Role.PARENT if is_plain and is_in_python and not is_registered else _Role.OPAQUE


def _reference_counts(objects: list[Any]) -> Iterator[int]:
    return map(sys.getrefcount, objects)


def _count_of_unshared() -> int:
    """Return the count that an object has if only its parent and one list refer to it."""
    parent = [object()]
    return next(_reference_counts([*parent]))


_UNSHARED = _count_of_unshared()

"""Reads a result once, to take its checksum and to find what ties it to its worker."""

from __future__ import annotations

import math
import os
import pickle
import types
from collections.abc import Callable
from pathlib import PurePath
from typing import Any

import cloudpickle
from distributed import Future
from distributed.sizeof import safe_sizeof
from xxhash import xxh3_64, xxh3_64_intdigest

from elastic_mpi.engine import batches
from elastic_mpi.engine.batches import SCALARS
from elastic_mpi.engine.pickling import array_pieces, is_arrow_column, plain_array
from elastic_mpi.engine.texts import texts_in
from elastic_mpi.engine.wire import TaskReport

FindLocal = Callable[[bytes], bytes | None]

SEARCHED_BYTES = 2**20  # Only this much of each buffer is searched for paths.
SEARCHED_VALUES = 10_000  # At most so many values are searched, if the whole is not read.
_ROWS_AT_ONCE = 2**14  # A longer column is read in parts, since reading it makes a copy.
_PLAIN = SCALARS | {bytes, tuple, list, dict}


class _TooLarge(Exception):
    """A value has more bytes than its reader was allowed to read."""


def inspect_shallowly(value: object, find_local: FindLocal) -> TaskReport:
    """Look for a local path near the top of a value, without pickling it."""
    if type(value) in SCALARS:
        return {}
    texts = texts_in([value], SEARCHED_VALUES, only_first_items=True).texts
    paths = "\0".join(text for text in texts if os.sep in text)
    path = paths and find_local(paths.encode(errors="replace"))
    return {"local": path} if path else {}


def inspect(value: object, find_local: FindLocal) -> TaskReport:
    """Read all of a value. A value that cannot be pickled gets no checksum."""
    if type(value) in SCALARS:
        return {"checksum": xxh3_64_intdigest(pickle.dumps(value))}
    # Without a memo, it does not matter which equal parts are one object. Cycles need the memo.
    for limit in (_limit_without_memo(value), None):
        try:
            return _PickleScanner(find_local, limit).read(value)
        except Exception:
            continue
    return inspect_shallowly(value, find_local)


def inspect_if_within(value: object, find_local: FindLocal, nbytes: float) -> TaskReport | None:
    """Inspect a value, or return None as soon as it turns out to be larger than `nbytes`."""
    try:
        return _PickleScanner(find_local, _limit_without_memo(value), nbytes).read(value)
    except _TooLarge:
        return None
    except Exception:
        return inspect(value, find_local)


def checksum_of(value: object) -> int | None:
    return inspect(value, lambda _: None).get("checksum")


def is_tied(report: TaskReport) -> bool:
    """Return whether a result depends on its worker, so that a copy would load but be useless."""
    return "local" in report or "bound" in report


def _limit_without_memo(value: object) -> int:
    return 2**26 + 8 * int(safe_sizeof(value))


class _PickleScanner:
    """Reads a value's pickle as it is written, in a form that gives equal values equal bytes."""

    def __init__(self, find_local: FindLocal, limit: int | None, nbytes: float = math.inf) -> None:
        self._find_local = find_local
        self._bytes_left = nbytes
        self._limit = limit
        self._checksum = xxh3_64()
        self._size = 0
        self._report: TaskReport = {}

    def read(self, value: object) -> TaskReport:
        pickler = cloudpickle.Pickler(self, protocol=5)
        pickler.fast = self._limit is not None
        pickler.persistent_id = self._substitute
        pickler.dump(value)
        return self._report or {"checksum": self._checksum.intdigest()}

    def write(self, data: Any) -> None:
        view = data.raw() if isinstance(data, pickle.PickleBuffer) else memoryview(data)
        self._count(len(view))
        self._size += len(view)
        if self._limit is not None and self._size > self._limit:
            raise OverflowError("the value has parts that it refers to over and over")
        self._checksum.update(view)
        if not self._report and (path := self._find_local(bytes(view[:SEARCHED_BYTES]))):
            self._report = {"local": path}

    def _count(self, nbytes: int) -> None:
        self._bytes_left -= nbytes
        if self._bytes_left < 0:
            raise _TooLarge

    def _substitute(self, value: Any) -> object:
        if (kind := type(value)) in _PLAIN:
            return None
        if kind is str:
            is_long = len(value) > batches.TEXT_AT_ONCE
            return list(map(self._checksum_of, batches.pieces_of(value))) if is_long else None
        if kind is set or kind is frozenset:  # Their order depends on the hash seed.
            return [sum(map(self._checksum_of, value)), len(value)]
        if isinstance(value, type) or (kind is types.FunctionType and not value.__closure__):
            return value.__qualname__
        if isinstance(value, PurePath):
            return os.fspath(value)
        if isinstance(value, Future):
            self._report = {"bound": "futures of its worker's client"}
            return 0
        if kind.__name__ == "MaskedArray":
            return [value.data, value.mask]
        array = plain_array(value.detach().cpu() if _is_tensor(value) else value)
        if array is not None:
            return self._substitute_array(array)
        if is_arrow_column(value) and len(value) > _ROWS_AT_ONCE:
            starts = range(0, len(value), _ROWS_AT_ONCE)
            return [self._checksum_of(value[at : at + _ROWS_AT_ONCE]) for at in starts]
        return None

    def _substitute_array(self, array: Any) -> object:
        """Describe an array without its layout in memory, which a copy may change."""
        if array.dtype.hasobject or array.dtype.kind == "U":
            starts = range(0, array.size, _ROWS_AT_ONCE)
            parts = (array.flat[at : at + _ROWS_AT_ONCE].tolist() for at in starts)
            return [array.shape, list(map(self._checksum_of, parts))]
        self._count(array.nbytes)
        checksum = xxh3_64()
        for piece in array_pieces(array):
            checksum.update(piece)
        return [array.shape, str(array.dtype), checksum.intdigest()]

    def _checksum_of(self, item: object) -> int:
        scanner = _PickleScanner(self._find_local, self._limit, self._bytes_left)
        report = scanner.read(item)
        self._bytes_left = scanner._bytes_left
        if "checksum" not in report:
            self._report = report
        return report.get("checksum", 0)


def _is_tensor(value: object) -> bool:
    return type(value).__name__ == "Tensor" and type(value).__module__ == "torch"

"""Reads a result once, for a checksum of its value and for what ties it to its worker."""

from __future__ import annotations

import os
import pickle
import sys
import types
import zlib
from collections.abc import Callable
from pathlib import PurePath
from typing import Any

import cloudpickle
from distributed import Future
from distributed.sizeof import safe_sizeof

from elastic_mpi.engine import named_files
from elastic_mpi.engine.wire import TaskReport

FindLocal = Callable[[bytes], bytes | None]

SEARCHED_BYTES = 2**20  # of each buffer
_ROW_WORDS = 1021
_SCALARS = frozenset({int, float, bool, types.NoneType})
_PLAIN = _SCALARS | {str, bytes, tuple, list, dict}


def glance_at(value: object, find_local: FindLocal) -> TaskReport:
    """Look for a local path near the top of a value, without pickling it."""
    notes: TaskReport = {}

    def is_local(text: bytes) -> bool:
        if "local" not in notes and (path := find_local(text)):
            notes["local"] = path
        return "local" in notes

    if type(value) not in _SCALARS:
        named_files.search([value], is_local)
    return notes


def inspect(value: object, find_local: FindLocal) -> TaskReport:
    """Read all of a value. One that cannot be pickled gets no checksum."""
    if type(value) in _SCALARS:
        return {"checksum": zlib.crc32(pickle.dumps(value))}
    # Without a memo, it does not matter which equal parts are one object. Cycles need the memo.
    for limit in (2**26 + 8 * int(safe_sizeof(value)), None):
        reader = _Reader(find_local, limit)
        try:
            return reader.read(value)
        except Exception:
            continue
    return glance_at(value, find_local)


def checksum_of(value: object) -> int | None:
    return inspect(value, lambda _: None).get("checksum")


def _sum_up(data: Any) -> int:
    """A CRC of the sums of rows and columns is five times as quick as one of all the bytes."""
    end = len(data) - len(data) % (8 * _ROW_WORDS)
    table = data[:end].view("u8").reshape(-1, _ROW_WORDS)
    checksum = zlib.crc32(data[end:])
    return zlib.crc32(table.sum(0), zlib.crc32(table.sum(1), checksum)) if end else checksum


class _Reader:
    """Takes a pickle as it is made, in which equal values have equal bytes."""

    def __init__(self, find_local: FindLocal, limit: int | None) -> None:
        self._find_local, self._limit = find_local, limit
        self._checksum = self._size = 0
        self._notes: TaskReport = {}

    def read(self, value: object) -> TaskReport:
        pickler = cloudpickle.Pickler(self, protocol=5)
        pickler.fast, pickler.persistent_id = self._limit is not None, self._stand_in_for
        pickler.dump(value)
        return self._notes or {"checksum": self._checksum}

    def write(self, data: Any) -> None:
        view = data.raw() if isinstance(data, pickle.PickleBuffer) else memoryview(data)
        self._checksum, self._size = zlib.crc32(view, self._checksum), self._size + len(view)
        if self._limit is not None and self._size > self._limit:
            raise OverflowError("the value has parts that it refers to over and over")
        if not self._notes and (path := self._find_local(bytes(view[:SEARCHED_BYTES]))):
            self._notes = {"local": path}

    def _stand_in_for(self, value: Any) -> object:
        if (kind := type(value)) in _PLAIN:
            return None
        if kind is set or kind is frozenset:  # Their order depends on the hash seed.
            return [sum(map(self._checksum_of, value)), len(value)]
        if isinstance(value, type) or (kind is types.FunctionType and not value.__closure__):
            return value.__qualname__
        if isinstance(value, PurePath):
            return os.fspath(value)
        if isinstance(value, Future):
            self._notes = {"bound": "futures of its worker's client"}
            return 0
        numpy = sys.modules.get("numpy")
        if numpy and (kind is numpy.ndarray or kind.__name__ == "Tensor"):
            return self._stand_in_for_an_array(numpy.asarray(value, order="C"))
        return None

    def _stand_in_for_an_array(self, array: Any) -> object:
        """An array's pickle also says how it lies in memory, which a copy may change."""
        if array.dtype.hasobject or array.dtype.kind == "U":
            return [array.shape, array.tolist()]
        return [array.shape, str(array.dtype), _sum_up(array.reshape(-1).view("u1"))]

    def _checksum_of(self, item: object) -> int:
        notes = _Reader(self._find_local, self._limit).read(item)
        if "checksum" not in notes:
            self._notes = notes
        return notes.get("checksum", 0)

"""Reads a result once, to take its checksum and to find what ties it to its worker."""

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

SEARCHED_BYTES = 2**20  # Only this much of each buffer is searched for paths.
_ROW_WORDS = 1021
_SCALARS = frozenset({int, float, bool, types.NoneType})
_PLAIN = _SCALARS | {str, bytes, tuple, list, dict}


def inspect_shallowly(value: object, find_local: FindLocal) -> TaskReport:
    """Look for a local path near the top of a value, without pickling it."""
    report: TaskReport = {}

    def is_local(text: bytes) -> bool:
        if "local" not in report and (path := find_local(text)):
            report["local"] = path
        return "local" in report

    if type(value) not in _SCALARS:
        named_files.search([value], is_local)
    return report


def inspect(value: object, find_local: FindLocal) -> TaskReport:
    """Read all of a value. A value that cannot be pickled gets no checksum."""
    if type(value) in _SCALARS:
        return {"checksum": zlib.crc32(pickle.dumps(value))}
    # Without a memo, it does not matter which equal parts are one object. Cycles need the memo.
    for limit in (2**26 + 8 * int(safe_sizeof(value)), None):
        scanner = _PickleScanner(find_local, limit)
        try:
            return scanner.read(value)
        except Exception:
            continue
    return inspect_shallowly(value, find_local)


def checksum_of(value: object) -> int | None:
    return inspect(value, lambda _: None).get("checksum")


def _array_checksum(data: Any) -> int:
    """Take a CRC of the sums of rows and columns, which is five times as quick as a full CRC."""
    end = len(data) - len(data) % (8 * _ROW_WORDS)
    table = data[:end].view("u8").reshape(-1, _ROW_WORDS)
    checksum = zlib.crc32(data[end:])
    return zlib.crc32(table.sum(0), zlib.crc32(table.sum(1), checksum)) if end else checksum


class _PickleScanner:
    """Reads a value's pickle as it is written, in a form that gives equal values equal bytes."""

    def __init__(self, find_local: FindLocal, limit: int | None) -> None:
        self._find_local = find_local
        self._limit = limit
        self._checksum = 0
        self._size = 0
        self._report: TaskReport = {}

    def read(self, value: object) -> TaskReport:
        pickler = cloudpickle.Pickler(self, protocol=5)
        pickler.fast = self._limit is not None
        pickler.persistent_id = self._substitute
        pickler.dump(value)
        return self._report or {"checksum": self._checksum}

    def write(self, data: Any) -> None:
        view = data.raw() if isinstance(data, pickle.PickleBuffer) else memoryview(data)
        self._checksum = zlib.crc32(view, self._checksum)
        self._size = self._size + len(view)
        if self._limit is not None and self._size > self._limit:
            raise OverflowError("the value has parts that it refers to over and over")
        if not self._report and (path := self._find_local(bytes(view[:SEARCHED_BYTES]))):
            self._report = {"local": path}

    def _substitute(self, value: Any) -> object:
        if (kind := type(value)) in _PLAIN:
            return None
        if kind is set or kind is frozenset:  # Their order depends on the hash seed.
            return [sum(map(self._checksum_of, value)), len(value)]
        if isinstance(value, type) or (kind is types.FunctionType and not value.__closure__):
            return value.__qualname__
        if isinstance(value, PurePath):
            return os.fspath(value)
        if isinstance(value, Future):
            self._report = {"bound": "futures of its worker's client"}
            return 0
        numpy = sys.modules.get("numpy")
        if numpy and (kind is numpy.ndarray or kind.__name__ == "Tensor"):
            return self._substitute_array(numpy.asarray(value, order="C"))
        return None

    def _substitute_array(self, array: Any) -> object:
        """Describe an array without its layout in memory, which a copy may change."""
        if array.dtype.hasobject or array.dtype.kind == "U":
            return [array.shape, array.tolist()]
        return [array.shape, str(array.dtype), _array_checksum(array.reshape(-1).view("u1"))]

    def _checksum_of(self, item: object) -> int:
        report = _PickleScanner(self._find_local, self._limit).read(item)
        if "checksum" not in report:
            self._report = report
        return report.get("checksum", 0)

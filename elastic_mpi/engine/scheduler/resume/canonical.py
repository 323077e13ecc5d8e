"""Turns a value into bytes that are the same in every run. They are for hashing only.

A plain pickle has sets in the order of the hash seed, shows which equal strings are one object, and
has a script's functions and classes with their line numbers, their file's name and a random id.
xarray's open files and locks have random ids too.
"""

from __future__ import annotations

import dis
import hashlib
import io
import math
import pickle
import re
import sys
import types
from collections.abc import Callable, Iterator
from dataclasses import is_dataclass
from typing import Any

import cloudpickle

# Above these sizes the plain pickle is used, because visiting each of its objects is slow.
MAX_BYTES = 2**14
MAX_BYTES_WITH_SETS = 2**18

_SORTED = "(sorted set)"
_READS_A_GLOBAL = frozenset({"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"})
# The canonical form of code has the `repr` of four tuples of names.
_NAMES_OF_CODE = re.compile(rb"\((?:\([^()]*\), ){3}\([^()]*\)\)")
_LOCK = "SerializableLock"
_FILE_MANAGER = "CachingFileManager"
_VARYING = (b"__main__", _LOCK.encode(), _FILE_MANAGER.encode())
_BOOKKEEPING = frozenset(
    {"__dict__", "__weakref__", "__slotnames__", "__firstlineno__", "_abc_impl", "__annotations__"}
)

OnBuffer = Callable[[pickle.PickleBuffer], None] | None


def bytes_of(value: object, limit: float = math.inf) -> bytes:
    """Return the canonical bytes of a value, in which a hash stands for each array's memory.

    This raises if the value is larger than `limit`, or cannot be pickled.
    """
    buffers: list[pickle.PickleBuffer] = []
    pickled = _large_plain_pickle(value, buffers.append)
    if pickled is None:
        buffers.clear()
        pickled = _canonical_pickle(value, buffers.append)
    memory = [buffer.raw() for buffer in buffers]
    if len(pickled) + sum(map(len, memory)) > limit:
        raise OverflowError("it is too large to hash")
    return pickled + "".join(hashlib.sha256(part).hexdigest() for part in memory).encode()


def has_sets(canonical: bytes) -> bool:
    return _SORTED.encode() in canonical


def has_code(canonical: bytes) -> bool:
    """Return whether a value has a function of the user's script."""
    return _NAMES_OF_CODE.search(canonical) is not None


def _large_plain_pickle(value: object, on_buffer: OnBuffer) -> bytes | None:
    """Return the plain pickle if it is too large to make canonical, and has no part of a script."""
    try:
        pickled = pickle.dumps(value, protocol=5, buffer_callback=on_buffer)
    except Exception:  # The value holds a part of the user's script.
        return None
    may_have_sets = pickle.EMPTY_SET in pickled or pickle.FROZENSET in pickled
    is_large = len(pickled) > (MAX_BYTES_WITH_SETS if may_have_sets else MAX_BYTES)
    return pickled if is_large and not any(name in pickled for name in _VARYING) else None


def _canonical_pickle(value: object, on_buffer: OnBuffer = None) -> bytes:
    file = io.BytesIO()
    _CanonicalPickler(file, on_buffer).dump(value)
    return file.getvalue()


class _CanonicalPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, on_buffer: OnBuffer) -> None:
        super().__init__(file, protocol=5, buffer_callback=on_buffer)
        self._interned: dict[type, dict[object, object]] = {str: {}, bytes: {}}

    def persistent_id(self, value: Any) -> object:
        """Merge equal strings, sort sets, and strip code of its file name and line numbers."""
        kind = type(value)
        if kind is str or kind is bytes:
            return self._interned[kind].setdefault(value, value)
        if kind is set or kind is frozenset:
            return _SORTED, kind.__name__, b"".join(sorted(map(_canonical_pickle, value)))
        if kind is types.CodeType:
            arguments = value.co_argcount, value.co_posonlyargcount, value.co_kwonlyargcount
            names = repr((value.co_names, value.co_varnames, value.co_freevars, value.co_cellvars))
            bytecode = value.co_code, value.co_exceptiontable, value.co_flags
            return value.co_name, arguments, names, bytecode, value.co_consts
        return None

    def reducer_override(self, value: Any) -> Any:
        """Reduce a script's function or class to its name and its content.

        The content goes in the state, which is pickled afterwards and so may refer to its owner.
        """
        if isinstance(value, types.FunctionType) and not _is_importable(value):
            return str, (value.__qualname__,), _state_of_function(value)
        if isinstance(value, type) and value.__module__ != "builtins" and not _is_importable(value):
            # A dataclass puts the repr of its defaults in its docstring.
            ignored = _BOOKKEEPING | {"__doc__"} if is_dataclass(value) else _BOOKKEEPING
            members = sorted(item for item in vars(value).items() if item[0] not in ignored)
            return str, (value.__qualname__,), (type(value), value.__bases__, members)
        kind = type(value)
        if kind.__name__ == _LOCK and kind.__module__.startswith(("xarray.", "dask.")):
            return str, (_LOCK,)
        if kind.__name__ == _FILE_MANAGER and kind.__module__.startswith("xarray."):
            own_id = value._manager_id
            return str, (_FILE_MANAGER,), [p for p in value.__getstate__() if p is not own_id]
        return super().reducer_override(value)


def _is_importable(definition: types.FunctionType | type) -> bool:
    found: object = (
        sys.modules.get(definition.__module__) if definition.__module__ != "__main__" else None
    )
    for name in definition.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is definition


def _state_of_function(function: types.FunctionType) -> tuple[Any, ...]:
    known = function.__globals__
    code = function.__code__
    used = [(name, known[name]) for name in sorted(known.keys() & set(_global_names(code)))]
    defaults = function.__defaults__, function.__kwdefaults__
    return code, used, defaults, function.__closure__, vars(function)


def _global_names(code: types.CodeType) -> Iterator[str]:
    """Yield the names that the code reads as globals, but no attribute of the same name."""
    bytecode = dis.get_instructions(code)
    yield from (
        instruction.argval for instruction in bytecode if instruction.opname in _READS_A_GLOBAL
    )
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _global_names(constant)

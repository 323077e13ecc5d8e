"""Bytes for a value that come out the same in every run. They are for hashing only.

A plain pickle has sets in the order of the hash seed, shows which equal strings are one object, and
has a script's functions and classes with their line numbers, their file's name and a random id.
"""

from __future__ import annotations

import dis
import hashlib
import io
import math
import pickle
import sys
import types
from collections.abc import Callable, Iterator
from dataclasses import is_dataclass
from typing import Any

import cloudpickle

# The plain pickle must do above these sizes, where going through each of its objects is slow.
MAX_BYTES, MAX_BYTES_WITH_SETS = 2**14, 2**18

_SORTED = "(sorted set)"
_READS_A_GLOBAL = frozenset({"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"})
_BOOKKEEPING = frozenset(
    {"__dict__", "__weakref__", "__slotnames__", "__firstlineno__", "_abc_impl", "__annotations__"}
)

OnBuffer = Callable[[pickle.PickleBuffer], None] | None


def bytes_of(value: object, limit: float = math.inf) -> bytes:
    """Raises if it is larger, or cannot be pickled. An array's memory is in them as its hash."""
    buffers: list[pickle.PickleBuffer] = []
    if (pickled := _plainly(value, buffers.append)) is None:
        buffers.clear()
        pickled = _canonically(value, buffers.append)
    memory = [buffer.raw() for buffer in buffers]
    if len(pickled) + sum(map(len, memory)) > limit:
        raise OverflowError("it is too large to hash")
    return pickled + "".join(hashlib.sha256(part).hexdigest() for part in memory).encode()


def has_sets(canonical: bytes) -> bool:
    return _SORTED.encode() in canonical


def _plainly(value: object, on_buffer: OnBuffer) -> bytes | None:
    try:
        pickled = pickle.dumps(value, protocol=5, buffer_callback=on_buffer)
    except Exception:  # it has a part of the user's script
        return None
    may_have_sets = pickle.EMPTY_SET in pickled or pickle.FROZENSET in pickled
    is_large = len(pickled) > (MAX_BYTES_WITH_SETS if may_have_sets else MAX_BYTES)
    return pickled if is_large and b"__main__" not in pickled else None


def _canonically(value: object, on_buffer: OnBuffer = None) -> bytes:
    _CanonicalPickler(file := io.BytesIO(), on_buffer).dump(value)
    return file.getvalue()


class _CanonicalPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, on_buffer: OnBuffer) -> None:
        super().__init__(file, protocol=5, buffer_callback=on_buffer)
        self._texts: dict[type, dict[object, object]] = {str: {}, bytes: {}}

    def persistent_id(self, value: Any) -> object:
        if (kind := type(value)) is str or kind is bytes:
            return self._texts[kind].setdefault(value, value)
        if kind is set or kind is frozenset:
            return _SORTED, kind.__name__, b"".join(sorted(map(_canonically, value)))
        if kind is types.CodeType:
            arguments = value.co_argcount, value.co_posonlyargcount, value.co_kwonlyargcount
            names = repr((value.co_names, value.co_varnames, value.co_freevars, value.co_cellvars))
            steps = value.co_code, value.co_exceptiontable, value.co_flags
            return value.co_name, arguments, names, steps, value.co_consts
        return None

    def reducer_override(self, value: Any) -> Any:
        """What refers to itself goes in the state, which is pickled after the thing."""
        if isinstance(value, types.FunctionType) and not _is_importable(value):
            return str, (value.__qualname__,), _state_of_function(value)
        if isinstance(value, type) and value.__module__ != "builtins" and not _is_importable(value):
            # A dataclass puts the repr of its defaults in its docstring.
            ignored = _BOOKKEEPING | {"__doc__"} if is_dataclass(value) else _BOOKKEEPING
            members = sorted(item for item in vars(value).items() if item[0] not in ignored)
            return str, (value.__qualname__,), (type(value), value.__bases__, members)
        return super().reducer_override(value)


def _is_importable(thing: types.FunctionType | type) -> bool:
    found: object = sys.modules.get(thing.__module__) if thing.__module__ != "__main__" else None
    for name in thing.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is thing


def _state_of_function(function: types.FunctionType) -> tuple[Any, ...]:
    known, code = function.__globals__, function.__code__
    used = [(name, known[name]) for name in sorted(known.keys() & set(_names_in(code)))]
    defaults = function.__defaults__, function.__kwdefaults__
    return code, used, defaults, function.__closure__, vars(function)


def _names_in(code: types.CodeType) -> Iterator[str]:
    """Those that it reads as globals. An attribute that has a global's name is none."""
    steps = dis.get_instructions(code)
    yield from (step.argval for step in steps if step.opname in _READS_A_GLOBAL)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)

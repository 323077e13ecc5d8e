"""Describes a task's function and arguments in one short line.

This runs inside the scheduler, so it calls none of the user's code: a `__repr__` or a property
can be slow, huge, or the very thing that crashes. Objects are shown by their stored attributes.

Every kept result is described, so the commonest types are found first, by one look-up.
"""

from __future__ import annotations

import datetime
import functools
import logging
import pathlib
import types
from collections.abc import Callable, Iterable
from enum import Enum
from itertools import chain, islice, repeat
from typing import Any

from dask._task_spec import (
    Alias,
    DataNode,
    Dict,
    NestedContainer,
    Task,
    TaskRef,
    _execute_subgraph,
)
from dask.utils import apply

from elastic_mpi.core.text import one_line, shorten

logger = logging.getLogger(__name__)

MAX_LENGTH = 600
MAX_VALUES = 100
MAX_DEPTH = 5
MAX_ARGUMENTS = 16
MAX_ITEMS = 6
MAX_STRING = 100

_BRACKETS: dict[type, str] = {list: "[]", tuple: "()", set: "{}", frozenset: "{}"}
_DATES = (datetime.date, datetime.time, datetime.datetime, datetime.timedelta)

_Item = tuple[str, Any]  # An item is a label, such as "size=", and a value.


def describe_call(run_spec: object) -> str:
    """Return a line such as `simulate(17, grid=<ndarray (64, 64) float64>)`. This never raises."""
    try:
        return shorten(one_line(_Describer().value(run_spec, 0)), MAX_LENGTH)
    except Exception:
        logger.debug("Cannot describe a task", exc_info=True)
        return "<a call that cannot be shown>"


class _Describer:
    """Describes one call, within a budget of values.

    It tests `type(value)` throughout, because `isinstance` asks the object for its `__class__`.
    """

    def __init__(self) -> None:
        self._values_left = MAX_VALUES

    def value(self, value: Any, depth: int) -> str:
        self._values_left -= 1
        if self._values_left < 0 or depth > MAX_DEPTH:
            return "..."
        kind = type(value)
        if kind is Task:
            return self._call(value.func, value.args, value.kwargs, depth)
        if type(kind) is type and kind in _SCALARS:  # `in` would call another metaclass to hash.
            return _SCALARS[kind](value)
        if kind is types.MethodType:
            return self.value(value.__func__, depth)
        return (
            self._graph_node(value, depth)
            or self._container(value, depth)
            or _array(value)
            or self._object(value, depth)
        )

    def _graph_node(self, node: Any, depth: int) -> str | None:
        kind = type(node)
        if _inherits(kind, TaskRef):
            return f"<result of {self.value(node.key, 1)}>"
        if _inherits(kind, Alias):
            return f"<result of {self.value(node.target, 1)}>"
        if _inherits(kind, DataNode):
            return self.value(node.value, depth)
        if _inherits(kind, Dict):
            return self._mapping(zip(node.args[::2], node.args[1::2], strict=True), depth)
        if _inherits(kind, NestedContainer):
            return self._sequence(node.args, _BRACKETS.get(node.klass, "[]"), depth)
        if _inherits(kind, Task):
            return self._call(node.func, node.args, node.kwargs, depth)
        return None

    def _call(self, function: Any, args: Any, kwargs: Any, depth: int) -> str:
        if function is _execute_subgraph:  # Dask has fused several tasks into this one.
            steps = (task for task in args[0].values() if type(task) is Task)
            return self._items(_unlabelled(steps), MAX_ITEMS, depth - 1, separator="; ")
        if function is apply and len(args) > 1 and type(args[1]) in (list, tuple):
            function = args[0]
            kwargs = args[2] if len(args) > 2 else {}
            args = args[1]
        items = _unlabelled(args)
        if type(function) is functools.partial:
            items = chain(_unlabelled(function.args), items, _keywords(function.keywords))
            function = function.func
        if type(kwargs) is not dict:
            items = chain(items, [("**", kwargs)])
        elif kwargs:
            items = chain(items, _keywords(kwargs))
        # The name comes first, because the arguments may use up the budget.
        name = self.value(function, depth + 1)
        return f"{name}({self._items(items, MAX_ARGUMENTS, depth)})"

    def _container(self, value: Any, depth: int) -> str | None:
        kind = type(value)
        if _inherits(kind, dict):
            return self._mapping(dict.items(value), depth)
        if _inherits(kind, tuple) and type(names := _static(kind, "_fields")) is tuple:
            items = zip(map(_label, names), tuple.__iter__(value), strict=False)
            return f"{_name(kind)}({self._items(items, MAX_ARGUMENTS, depth)})"
        for base, brackets in _BRACKETS.items():
            if _inherits(kind, base):
                iterate: Callable[[Any], Iterable[Any]] = vars(base)["__iter__"]
                return self._sequence(iterate(value), brackets, depth)
        if kind is slice:
            return "slice" + self._sequence((value.start, value.stop, value.step), "()", depth)
        if kind is range:
            return "range" + self._sequence((value.start, value.stop, value.step), "()", depth)
        return None

    def _object(self, value: Any, depth: int) -> str:
        if _inherits(type(value), type):
            return _name(value)
        name = _name(type(value))
        attributes = _attributes(value)
        if _inherits(type(value), Enum):
            return f"{name}.{_label(attributes.get('_name_'))[:-1]}"
        public = [item for item in _keywords(attributes) if not item[0].startswith("_")]
        return f"{name}({self._items(public, MAX_ARGUMENTS, depth)})" if public else f"<{name}>"

    def _sequence(self, values: Iterable[Any], brackets: str, depth: int) -> str:
        return brackets[0] + self._items(_unlabelled(values), MAX_ITEMS, depth) + brackets[1]

    def _mapping(self, pairs: Iterable[tuple[Any, Any]], depth: int) -> str:
        items = ((f"{self.value(key, depth + 1)}: ", value) for key, value in pairs)
        return "{" + self._items(items, MAX_ARGUMENTS, depth) + "}"

    def _items(self, items: Iterable[_Item], limit: int, depth: int, separator: str = ", ") -> str:
        shown: list[str] = []
        for label, value in items:
            if len(shown) == limit or self._values_left <= 0:
                shown.append("...")
                break
            shown.append(label + self.value(value, depth + 1))
        return separator.join(shown)


def _integer(value: int) -> str:
    return repr(value) if value.bit_length() < 256 else f"<int of {value.bit_length()} bits>"


def _text(value: str) -> str:
    return repr(shorten(value, MAX_STRING))


def _bytes(value: bytes | bytearray) -> str:
    return repr(value) if len(value) <= 20 else f"<{len(value):,} bytes>"


def _path(value: pathlib.Path) -> str:
    return f"Path({_text(str(value))})"


def _date(value: Any) -> str:
    """Leave out the time zone, which can be the user's object."""
    return str(value.replace(tzinfo=None) if hasattr(value, "tzinfo") else value)


def _function(value: types.FunctionType) -> str:
    return shorten(value.__qualname__.rpartition("<locals>.")[2], MAX_STRING)


_SCALARS: dict[type, Callable[[Any], str]] = {
    int: _integer,
    str: _text,
    pathlib.PosixPath: _path,
    **dict.fromkeys((bool, float, complex, types.NoneType, types.EllipsisType), repr),
    **dict.fromkeys((bytes, bytearray), _bytes),
    **dict.fromkeys(_DATES, _date),
    **dict.fromkeys((types.FunctionType, types.BuiltinFunctionType), _function),
}


def _array(value: Any) -> str | None:
    """Describe a value of one of NumPy's or pandas's own types, without importing either."""
    kind = type(value)
    package = str(vars(type)["__module__"].__get__(kind)).partition(".")[0]
    if package == "pandas" and _name(kind) in ("DataFrame", "Series"):
        return f"<{_name(kind)} {value.shape}>"
    if package != "numpy":
        return None
    if _name(kind) == "ufunc":
        return str(value.__name__)
    if not hasattr(kind, "dtype"):
        return None
    if value.size <= MAX_ITEMS and value.ndim <= 1 and value.dtype.kind in "biufcmM":
        return f"array({value.tolist()})" if value.ndim else str(value)
    if _name(kind) == "str_":
        return _text(str(value))
    return f"<{_name(kind)} {value.shape} {value.dtype.name}>"


def _attributes(value: object) -> dict[str, Any]:
    """Return what the object stores, read through the interpreter's own descriptors only."""
    kind = type(value)
    stored = _static(kind, "__dict__")
    if type(stored) is types.GetSetDescriptorType:
        return dict(islice(dict.items(stored.__get__(value)), MAX_VALUES))
    attributes = {}
    slots = _static(kind, "__slots__")
    for name in slots[:MAX_VALUES] if type(slots) is tuple else ():
        slot = _static(kind, name)
        if type(slot) is types.MemberDescriptorType:
            try:
                attributes[name] = slot.__get__(value)
            except AttributeError:  # The slot is empty.
                continue
    return attributes


def _static(kind: type, name: str) -> Any:
    """Return a class's attribute as it is stored, so that no descriptor or metaclass runs."""
    for base in vars(type)["__mro__"].__get__(kind):
        stored = vars(type)["__dict__"].__get__(base)
        if name in stored:
            return stored[name]
    return None


def _inherits(kind: type, base: type) -> bool:
    """Do as `issubclass` does, but let no abstract base hash or compare `kind`."""
    return type.__subclasscheck__(base, kind)


def _name(kind: type) -> str:
    return shorten(vars(type)["__name__"].__get__(kind), MAX_STRING)


def _label(name: object) -> str:
    return f"{shorten(name, MAX_STRING) if type(name) is str else '?'}="


def _keywords(kwargs: dict[str, Any]) -> Iterable[_Item]:
    return zip(map(_label, kwargs), kwargs.values(), strict=True)


def _unlabelled(values: Iterable[Any]) -> Iterable[_Item]:
    return zip(repeat(""), values)

"""Turn plain data from outside into a dataclass, checked against that class's annotations."""

from __future__ import annotations

import dataclasses
import functools
import math
import typing
from collections.abc import Callable
from types import NoneType, UnionType
from typing import Any, TypeVar

T = TypeVar("T")
Converter = Callable[[Any], Any]


class Malformed(ValueError):
    """The data does not have the expected shape."""


def build(cls: type[T], data: object) -> T:
    """An instance of the dataclass `cls` from a dict of its fields. Raises `Malformed`."""
    return typing.cast(T, _converter(typing.cast(Any, cls))(data))


@functools.cache
def _converter(hint: Any) -> Converter:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if hint is Any:
        return lambda value: value
    if hint is float:
        return _number
    if hint in (str, int, bool, bytes):
        return functools.partial(_exactly, hint)
    if origin is UnionType and arguments[1:] == (NoneType,):
        present = _converter(arguments[0])
        return lambda value: None if value is None else present(value)
    if origin is list or (origin is tuple and arguments[1:] == (...,)):
        item = _converter(arguments[0])
        return lambda value: origin(map(item, _exactly(list, value)))
    if origin is dict:
        key, item = map(_converter, arguments)
        return lambda value: {key(k): item(v) for k, v in _exactly(dict, value).items()}
    if dataclasses.is_dataclass(hint):
        return _record_converter(hint)
    raise TypeError(f"{hint} cannot be checked")


def _record_converter(cls: Any) -> Converter:
    fields = {name: _converter(hint) for name, hint in typing.get_type_hints(cls).items()}

    def convert(data: Any) -> Any:
        values = {}
        for name, value in _exactly(dict, data).items():
            if name not in fields:
                raise Malformed(f"{cls.__name__} has no field {name!r:.40}")
            try:
                values[name] = fields[name](value)
            except Malformed as error:
                raise Malformed(f"{name}: {error}") from None
        try:
            return cls(**values)
        except TypeError as error:  # a field without a default is missing
            raise Malformed(str(error)) from None

    return convert


def _exactly(kind: type, value: Any) -> Any:
    if type(value) is not kind:
        raise Malformed(f"expected {kind.__name__}, got {type(value).__name__}")
    return value


def _number(value: Any) -> float:
    if type(value) is int and value.bit_length() <= 64:
        return float(value)
    if type(value) is not float or math.isnan(value):
        raise Malformed(f"expected a number, got {type(value).__name__}")
    return value

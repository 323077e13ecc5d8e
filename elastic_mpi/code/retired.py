"""Pickles the functions and classes of a module that has since been replaced.

Pickle refuses what is no longer found under its name, and cloudpickle would then send it by value,
mixed with the new module. Its name is right, because the worker imports the task's own version.
"""

from __future__ import annotations

import importlib
import io
import pkgutil
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary

import cloudpickle

_names: WeakKeyDictionary[Any, str] = WeakKeyDictionary()


def retire(module: ModuleType, name: str) -> None:
    """Remember the names of a module and of what it defines, before it is reloaded or dropped."""
    _names[module] = name
    scopes: list[tuple[str, Any]] = [("", module)]
    for prefix, scope in scopes:
        for attribute, value in list(vars(scope).items()):
            value = value.__func__ if type(value) is staticmethod else value
            expected = (name, prefix + attribute)
            if _is_pickled_by_name(value) and (value.__module__, value.__qualname__) == expected:
                _names[value] = f"{name}:{value.__qualname__}"
                if isinstance(value, type):
                    scopes.append((f"{value.__qualname__}.", value))


def _is_pickled_by_name(value: object) -> bool:
    """Go by the value's type alone, as a lazy object may act when it is asked for an attribute."""
    kind = type(value)
    return issubclass(kind, type | FunctionType) or kind.__name__ == "_lru_cache_wrapper"


def has_retired_modules() -> bool:
    """Return whether any module has been retired in this process."""
    return bool(_names)


def dumps(value: object, buffer_callback: Callable[[Any], object] | None) -> bytes:
    """Pickle as cloudpickle does, but refer to retired modules and their contents by name."""
    file = io.BytesIO()
    _Pickler(file, protocol=5, buffer_callback=buffer_callback).dump(value)
    return file.getvalue()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if type(value) is ModuleType and value in _names:
            return importlib.import_module, (_names[value],)
        if _is_pickled_by_name(value) and value in _names:
            return pkgutil.resolve_name, (_names[value],)
        return super().reducer_override(value)

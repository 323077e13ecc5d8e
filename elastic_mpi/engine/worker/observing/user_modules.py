"""Knows which of the user's modules a task uses, and what those have read for earlier tasks.

A module reads files and variables as it is imported, and may keep what a task has read in a cache.
Each later task that uses the module depends on those too. A task does not depend on a module that
only other tasks have imported, since a new worker would run it without that module.
"""

from __future__ import annotations

import logging
import os
import re
import sys
import types
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass, field
from typing import Any

from elastic_mpi.code.loading import modules
from elastic_mpi.code.stamps import file_of, is_own_source, own_modules
from elastic_mpi.core.resume.validation import Fact, Subject, unknown
from elastic_mpi.engine.worker.inspecting import checksum_of

MAX_FACTS = 256
MAX_HOLDERS = 2000
MAX_COMPARED = 2000  # A container with more items is compared only by its length.
_WORD = re.compile(rb"[A-Za-z_]\w*")
_ANY_MODULE = frozenset({"__import__", "eval", "exec", "modules"})
_CODE = (type, types.FunctionType, types.ModuleType, types.BuiltinFunctionType)
_OUTPUTS = (Subject.OUTPUT, Subject.ADDITION)


@dataclass
class _Module:
    is_shared: bool  # Something other than a task has imported it, such as a preload.
    words: frozenset[str]  # It can import only what its source names.
    holders: list[Any]  # A cache would change one of these.
    state: list[object]
    facts: set[Fact] = field(default_factory=set)


class UserModuleRecords:
    def __init__(self) -> None:
        self._modules: dict[str, _Module] = {}
        self._unobserved: dict[str, types.ModuleType] = {}
        self._stamps_of_globals: dict[str, str] = {}

    def add_earlier_imports(self) -> None:
        """Take the modules that were imported unobserved, as a script's are before `initialize`."""
        for name, module, _ in own_modules():
            self._unobserved[name] = module
            self.add(name, (), is_shared=True)

    def add(self, name: str, facts: Iterable[Fact], *, is_shared: bool) -> None:
        source = modules.loaded.get(name)
        words = frozenset(map(bytes.decode, _WORD.findall(source.data))) if source else _ANY_MODULE
        holders = _holders_in(sys.modules[name])
        module = _Module(is_shared or not source, words, holders, _state_of(holders))
        self._modules[name] = module
        _remember(name, module, facts)

    def add_holder(self, name: str, attributes: Mapping[str, Any]) -> None:
        """Watch an object to which any task may add an attribute, as many do to their worker."""
        holders = [attributes.keys()]
        self._modules[name] = _Module(True, frozenset(), holders, _state_of(holders))

    def used_by(self, words: Collection[str]) -> list[str]:
        """Return the modules that a task with these words may use. A package counts as a whole."""
        known = self._modules.copy()
        used = [name for name, module in known.items() if module.is_shared]
        left = known.keys() - used
        named: list[Collection[str]] = [words, *(known[name].words for name in used)]
        for some in named:  # The list grows meanwhile.
            is_open = not _ANY_MODULE.isdisjoint(some)
            found = [name for name in left if is_open or name.partition(".")[0] in some]
            left.difference_update(found)
            used += found
            named += (known[name].words | {name.partition(".")[0]} for name in found)
            if not left:
                break
        return used

    def unused(self, used: Collection[str]) -> list[str]:
        return sorted(self._modules.copy().keys() - used)

    def note_caching(self, used: Iterable[str], facts: Callable[[], Iterable[Fact]]) -> None:
        """Have each module whose state has changed remember the facts of the running tasks."""
        for name in used:
            module = self._modules[name]
            state = _state_of(module.holders)
            if state != module.state:
                _remember(name, module, facts())
                module.state = state

    def remembered_by(self, used: Iterable[str]) -> set[Fact]:
        return set().union(*(self._modules[name].facts for name in used))

    def globals_among(self, identifiers: set[str]) -> Iterator[Fact]:
        """Stamp the globals that may come from a file or a variable that nobody saw being read."""
        for name, module in self._unobserved.items():
            for attribute in identifiers.intersection(vars(module)):
                if stamp := self.stamp_global(f"{name}.{attribute}"):
                    yield Fact(Subject.GLOBAL, os.fsencode(f"{name}.{attribute}"), stamp)

    def stamp_global(self, name: str) -> str:
        """Stamp a global as it was when it was first asked for, before tasks could change it."""
        if name not in self._stamps_of_globals:
            module, _, attribute = name.rpartition(".")
            value = vars(self._unobserved.get(module, sys)).get(attribute, sys)
            if isinstance(value, set | frozenset):
                value = sorted(map(repr, value))
            checksum = None if isinstance(value, _CODE) or callable(value) else checksum_of(value)
            self._stamps_of_globals[name] = "" if checksum is None else f"{checksum:x}"
        return self._stamps_of_globals[name]


def is_users(name: str) -> bool:
    path = file_of(sys.modules.get(name))
    return path is not None and is_own_source(name, path)


def _remember(name: str, module: _Module, facts: Iterable[Fact]) -> None:
    too_many = unknown(f"used {name}, which may have cached more than {MAX_FACTS} files")
    if too_many not in module.facts:
        kept = module.facts | {fact for fact in facts if fact.subject not in _OUTPUTS}
        module.facts = kept if len(kept) <= MAX_FACTS else {too_many}


def _holders_in(module: types.ModuleType) -> list[Any]:
    """Find the containers, closures and caches that a module's globals lead to."""
    holders: dict[int, Any] = {}
    queue: list[Any] = [vars(module)]
    for value in queue:  # The queue grows meanwhile.
        if len(queue) > MAX_HOLDERS * 10 or len(holders) > MAX_HOLDERS:
            break
        kind = type(value)
        if id(value) in holders or issubclass(kind, types.ModuleType | logging.Logger):
            continue
        if issubclass(kind, dict | types.MappingProxyType | list | set | deque | types.CellType):
            holders[id(value)] = value
            queue += _contents_of(value)
        elif hasattr(kind, "cache_info"):
            holders[id(value)] = value
        elif issubclass(kind, types.FunctionType):
            if value.__globals__ is vars(module) or hasattr(value, "__wrapped__"):
                queue += (vars(value), *(value.__defaults__ or ()), *(value.__closure__ or ()))
        elif issubclass(kind, staticmethod | classmethod):
            queue.append(value.__func__)
        elif not issubclass(kind, type) or value.__module__ == module.__name__:
            queue += [vars(value)] if kind.__dictoffset__ else []
    return list(holders.values())


def _contents_of(holder: Any) -> list[Any]:
    """Return the values in a closure's cell or in a mapping, unless it is large."""
    if isinstance(holder, types.CellType):
        return [holder.cell_contents] if holder != types.CellType() else []
    if type(holder) not in (dict, types.MappingProxyType) or len(holder) > MAX_COMPARED:
        return []
    if "__spec__" not in holder:
        return list(holder.values())
    # Python itself adds to a module's globals, for a warning or a submodule.
    items = holder.copy().items()
    return [v for key, v in items if key[:2] != "__" and not isinstance(v, types.ModuleType)]


def _state_of(holders: list[Any]) -> list[object]:
    def state(holder: Any) -> object:
        if hasattr(type(holder), "cache_info"):
            return holder.cache_info().misses
        identities = list(map(object.__hash__, _contents_of(holder)))
        return identities or (isinstance(holder, Sized) and len(holder))

    return list(map(state, holders))


user_modules = UserModuleRecords()

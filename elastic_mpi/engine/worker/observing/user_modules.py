"""Knows which of the user's modules a task uses, and what those have read for earlier tasks.

A module reads files and variables as it is imported, and may keep what a task has read in a cache.
Each later task that uses the module depends on those too. A task does not depend on a module that
only other tasks have imported, since a new worker would run it without that module.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import re
import sys
import types
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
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
_WORKER = "get_worker"  # Code that uses the worker has this word.
_ANY_MODULE = frozenset({"__import__", "eval", "exec", "modules"})
_CODE = (type, types.FunctionType, types.ModuleType, types.BuiltinFunctionType)
_CACHED_FUNCTION = type(functools.cache(abs))
_OUTPUTS = (Subject.OUTPUT, Subject.ADDITION)


@dataclass
class _Module:
    is_shared: bool  # Something other than a task has imported it, such as a preload.
    words: frozenset[str]  # It can import only what its source names.
    holders: list[Any]  # A cache would change one of these.
    state: list[object]
    of_import: set[Fact]
    of_caches: set[Fact] = field(default_factory=set)


class UserModuleRecords:
    def __init__(self) -> None:
        self._modules: dict[str, _Module] = {}
        self._unobserved: dict[str, types.ModuleType] = {}
        self._stamps_of_globals: dict[str, str] = {}

    def add_earlier_imports(self) -> None:
        """Take the modules that were imported unobserved, as a script's are before `initialize`."""
        for name, module, _ in own_modules():
            self._unobserved[name] = module
            self.add(name, tuple, is_shared=True)

    def add(self, name: str, facts: Callable[[], Iterable[Fact]], *, is_shared: bool) -> None:
        source = modules.loaded.get(name)
        words = frozenset(map(bytes.decode, _WORD.findall(source.data))) if source else _ANY_MODULE
        module = _Module(is_shared or not source, words, [], [], set())
        self._modules[name] = module
        try:
            module.of_import = _bounded(name, facts())
            holders = _holders_in(sys.modules[name])
            module.state = _state_of(holders)
            module.holders = holders
        except Exception as error:  # The import has succeeded, and only the reuse is lost.
            module.of_import.add(unknown(f"used {name}, which could not be observed ({error!r})"))

    def add_worker(self, worker: object) -> None:
        """Watch the attributes of the worker, where many tasks keep what they have loaded."""
        holders = [vars(worker).keys()]
        self._modules[_WORKER] = _Module(False, frozenset(), holders, _state_of(holders), set())

    def used_by(self, words: Collection[str]) -> list[str]:
        """Return the modules that code with these words may use. A package counts as a whole."""
        known = self._modules.copy()
        used: list[str] = []
        left = set(known)
        named = [words]
        for some in named:  # The list grows meanwhile.
            is_open = not _ANY_MODULE.isdisjoint(some)
            found = [name for name in left if is_open or name.partition(".")[0] in some]
            left.difference_update(found)
            used += found
            named += (known[name].words | {name.partition(".")[0]} for name in found)
            if not left:
                break
        return used

    def loaded_for(self, used: Collection[str]) -> set[str]:
        """Add to the modules that a task uses those that any worker has, which may set things."""
        shared = {name.partition(".")[0] for name, m in self._modules.copy().items() if m.is_shared}
        return {*used, *self.used_by(shared)} if shared else set(used)

    def all_but(self, names: Collection[str]) -> list[str]:
        return sorted(self._modules.copy().keys() - {_WORKER, *names})

    def accept_changes(self) -> None:
        """Take note of changes that cannot have come from a file, as no task has read one."""
        for module in self._modules.copy().values():
            module.state = _state_of(module.holders)

    def note_caching(self, used: Iterable[str], facts: Callable[[], Iterable[Fact]]) -> None:
        """Have each module whose state has changed remember the facts of the running tasks."""
        for name in used:
            module = self._modules[name]
            state = _state_of(module.holders)
            if state != module.state:
                module.of_caches = _bounded(name, [*module.of_caches, *facts()])
                module.state = state

    def remembered_by(self, used: Iterable[str], loaded: Iterable[str]) -> set[Fact]:
        return set().union(
            *(self._modules[name].of_caches for name in used),
            *(self._modules[name].of_import for name in loaded),
        )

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
            known = vars(self._unobserved[module]) if module in self._unobserved else {}
            value = known.get(attribute)
            if isinstance(value, set | frozenset):
                value = sorted(map(repr, value))
            is_data = attribute in known and not (isinstance(value, _CODE) or callable(value))
            checksum = checksum_of(value) if is_data else None
            self._stamps_of_globals[name] = "" if checksum is None else f"{checksum:x}"
        return self._stamps_of_globals[name]


def is_own_module(name: str) -> bool:
    path = file_of(sys.modules.get(name))
    return path is not None and is_own_source(name, path)


def _bounded(name: str, facts: Iterable[Fact]) -> set[Fact]:
    too_many = unknown(f"used {name}, which may have cached more than {MAX_FACTS} files")
    kept = {fact for fact in facts if fact.subject not in _OUTPUTS}
    return {too_many} if len(kept) > MAX_FACTS or too_many in kept else kept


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
            queue += _contents_of(value) or ()
        elif kind is _CACHED_FUNCTION:
            if getattr(value, "__module__", None) == module.__name__:
                holders[id(value)] = value
        elif issubclass(kind, types.FunctionType):
            if value.__globals__ is vars(module) or hasattr(value, "__wrapped__"):
                queue += (vars(value), *(value.__defaults__ or ()), *(value.__closure__ or ()))
        elif issubclass(kind, staticmethod | classmethod):
            queue.append(value.__func__)
        elif issubclass(kind, type):
            queue += [vars(value)] if value.__module__ == module.__name__ else []
        else:
            with contextlib.suppress(AttributeError):  # This does not wake a lazy proxy.
                queue.append(object.__getattribute__(value, "__dict__"))
    return list(holders.values())


def _contents_of(holder: Any) -> list[Any] | None:
    """Return the values in a closure's cell or in a mapping, unless it is large."""
    if isinstance(holder, types.CellType):
        return [holder.cell_contents] if holder != types.CellType() else []
    if type(holder) not in (dict, types.MappingProxyType) or len(holder) > MAX_COMPARED:
        return None
    if "__spec__" not in holder:
        return list(holder.values())
    # Python itself adds to a module's globals, for a warning or a submodule.
    items = holder.copy().items()
    return [v for key, v in items if key[:2] != "__" and type(v) is not types.ModuleType]


def _state_of(holders: list[Any]) -> list[object]:
    def state(holder: Any) -> object:
        if type(holder) is _CACHED_FUNCTION:
            return holder.cache_info().misses
        contents = _contents_of(holder)
        return len(holder) if contents is None else list(map(object.__hash__, contents))

    return list(map(state, holders))


user_modules = UserModuleRecords()

"""Stores the dependencies of results: the modules that were loaded, and the facts of their tasks.

Most results have the same few lists of modules, so a list is stored once and named in the labels.
In a label the dependencies are called "basis".
"""

from __future__ import annotations

import hashlib
import secrets
from collections.abc import Collection, Iterable, Sequence
from typing import Any
from weakref import WeakValueDictionary

import msgpack

from elastic_mpi.code.sources import Sources
from elastic_mpi.core.resume.origins import Dependencies, DependencyList
from elastic_mpi.core.resume.validation import Fact, Module, Subject
from elastic_mpi.store.results.copies import Copy, CopyStore
from elastic_mpi.store.results.kept import Label

KIND = "code"
MAX_IN_A_LABEL = 16
MAX_IN_A_LIST = 2000
MIN_GARBAGE = 1000


class DependencyStore:
    def __init__(self, store: CopyStore, earlier: Iterable[Copy]) -> None:
        self._store = store
        self._stored = {copy.label.key: copy for copy in earlier}
        self._lists = WeakValueDictionary[str, DependencyList]()
        self._collect_at = MIN_GARBAGE
        self._salt = secrets.token_bytes(8)  # It keeps a name from coming back once it is void.

    def of_sources(self, sources: Sources, unused: Collection[str]) -> DependencyList:
        modules = (Module(name, *sources[name]) for name in sorted(sources.keys() - unused))
        return self._list_of(tuple(modules), frozenset())

    def join(self, several: Iterable[Iterable[DependencyList | Fact]]) -> Dependencies:
        """Return their union, folded into lists until it fits in a label."""
        items = list(frozenset().union(*several))
        while len(items) > MAX_IN_A_LABEL:
            starts = range(0, len(items), MAX_IN_A_LIST)
            items = [self._list_of((), frozenset(items[n : n + MAX_IN_A_LIST])) for n in starts]
        return frozenset(items)

    def _list_of(self, modules: tuple[Module, ...], parts: Dependencies) -> DependencyList:
        content = msgpack.packb((modules, sorted(map(repr, _encode(parts)))))
        name = hashlib.sha256(self._salt + content).hexdigest()[:16]
        return self._lists.setdefault(name, DependencyList(name, modules, parts))

    # On disk

    def for_label(self, depends_on: Dependencies) -> list[Any]:
        """Encode dependencies, and store their lists, which so reach the disk before the label."""
        stack = [item for item in depends_on if isinstance(item, DependencyList)]
        while stack:
            each = stack.pop()
            if not (each.is_void or self._is_on_its_way(each.name)):
                meta = {"modules": each.modules, "basis": _encode(each.parts)}
                size = 200 * (len(each.modules) + len(each.parts))
                if lost := self._stored.get(each.name):
                    self._store.drop(lost)
                label = Label(KIND, each.name, None, meta)
                self._stored[each.name] = self._store.add(label, (), size, pinned=True)
                stack += [part for part in each.parts if isinstance(part, DependencyList)]
        return _encode(depends_on)

    def _is_on_its_way(self, name: str) -> bool:
        return name in self._stored and not self._store.has_failed(self._stored[name])

    def backs(self, label: Label) -> bool:
        """Return whether the lists that a label names are stored. Their parts are not checked."""
        return "basis" in label.meta and all(name in self._stored for name in _names_in(label))

    def of_label(self, label: Label) -> Dependencies | None:
        """Decode a label's dependencies, or return None if a part was lost or discarded."""
        stack = _names_in(label)
        found: dict[str, DependencyList] = {}
        while stack:
            name = stack[-1]
            if name in found:
                stack.pop()
            elif name not in self._stored:
                return None
            elif known := self._lists.get(name):
                found[name] = known
            elif unknown := [n for n in _names_in(self._stored[name].label) if n not in found]:
                stack += unknown
            else:
                meta = self._stored[name].label.meta
                modules = tuple(Module(*module[:3]) for module in meta["modules"])
                found[name] = DependencyList(name, modules, _decode(meta["basis"], found))
                self._lists[name] = found[name]
        return _decode(label.meta["basis"], found)

    def tick(self) -> None:
        """Collect whenever the lists have doubled, so that a long script cannot pile them up."""
        if len(self._stored) >= self._collect_at:
            self.collect()

    def collect(self) -> None:
        """Drop the lists that no copy needs."""
        self._keep_only([copy.label for copy in self._store.copies if copy.label.fingerprint])

    def _keep_only(self, stack: list[Label]) -> None:
        needed: set[str] = set()
        while stack:
            label = stack.pop()
            for name in _names_in(label):
                if name in self._stored and name not in needed:
                    needed.add(name)
                    stack.append(self._stored[name].label)
        for name in self._stored.keys() - needed:
            self._store.drop(self._stored.pop(name))
        self._collect_at = 2 * len(self._stored) + MIN_GARBAGE

    def void_all(self) -> None:
        for each in list(self._lists.values()):
            each.is_void = True
        self._lists.clear()
        self._salt = secrets.token_bytes(8)
        self._keep_only([])


def _encode(depends_on: Dependencies) -> list[Any]:
    return [item.name if isinstance(item, DependencyList) else tuple(item) for item in depends_on]


def _decode(encoded: Iterable[Any], lists: dict[str, DependencyList]) -> Dependencies:
    return frozenset(lists[item] if type(item) is str else _fact_of(item) for item in encoded)


def _fact_of(fields: Sequence[Any]) -> Fact:
    if isinstance(fields[0], bytes):  # Format 2 has a file's name, size and date, and two more.
        return Fact(Subject.DATED_INPUT.value, fields[0], f"{fields[1]} {fields[2]}")
    return Fact(*fields)


def _names_in(label: Label) -> list[str]:
    return [item for item in label.meta.get("basis", ()) if type(item) is str]

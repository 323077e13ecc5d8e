"""A result's basis: the code that was loaded and the files that were read, for it and its inputs.

Most results have the same few lists of modules, so a list is stored once and named in the labels.
"""

from __future__ import annotations

import hashlib
import secrets
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import msgpack

from elastic_mpi.code.sources import Sources
from elastic_mpi.core.resume.validation import File, Module
from elastic_mpi.store.results.copies import Copy, CopyStore
from elastic_mpi.store.results.kept import Label

KIND = "code"
MAX_IN_A_LABEL = 16
MAX_IN_A_RECORD = 2000


@dataclass(eq=False, slots=True, weakref_slot=True)
class DependencyList:
    name: str
    modules: tuple[Module, ...] = ()
    parts: Dependencies = frozenset()
    is_void: bool = False  # it was discarded, and what is made from it is never offered


Dependencies = frozenset[DependencyList | File]


class DependencyStore:
    def __init__(self, store: CopyStore, earlier: Iterable[Copy]) -> None:
        self._store = store
        self._stored = {copy.label.key: copy for copy in earlier}
        self._records: weakref.WeakValueDictionary[str, DependencyList] = (
            weakref.WeakValueDictionary()
        )
        self._salt = secrets.token_bytes(8)  # so that no name comes back once it is void

    def of_sources(self, sources: Sources) -> DependencyList:
        modules = (Module(name, *sources[name]) for name in sorted(sources))
        return self._record(tuple(modules), frozenset())

    def join(self, bases: Iterable[Iterable[DependencyList | File]]) -> Dependencies:
        items = list(frozenset().union(*bases))
        while len(items) > MAX_IN_A_LABEL:
            starts = range(0, len(items), MAX_IN_A_RECORD)
            items = [self._record((), frozenset(items[n : n + MAX_IN_A_RECORD])) for n in starts]
        return frozenset(items)

    def _record(self, modules: tuple[Module, ...], parts: Dependencies) -> DependencyList:
        content = msgpack.packb((modules, sorted(map(repr, _listed(parts)))))
        name = hashlib.sha256(self._salt + content).hexdigest()[:16]
        return self._records.setdefault(name, DependencyList(name, modules, parts))

    # On disk

    def for_label(self, basis: Dependencies) -> list[Any]:
        """Also stores the records, which so reach the disk before the label does."""
        stack = [item for item in basis if isinstance(item, DependencyList)]
        while stack:
            record = stack.pop()
            if not (record.is_void or self._is_on_its_way(record.name)):
                meta = {"modules": record.modules, "basis": _listed(record.parts)}
                size = 200 * (len(record.modules) + len(record.parts))
                if lost := self._stored.get(record.name):
                    self._store.drop(lost)
                label = Label(KIND, record.name, None, meta)
                self._stored[record.name] = self._store.add(label, (), size, pinned=True)
                stack += [part for part in record.parts if isinstance(part, DependencyList)]
        return _listed(basis)

    def _is_on_its_way(self, name: str) -> bool:
        return name in self._stored and not self._store.has_failed(self._stored[name])

    def backs(self, label: Label) -> bool:
        """A quick look, at the records that the label itself names."""
        names = _names_in(label) if "basis" in label.meta else [label.meta.get("code")]
        return all(name in self._stored for name in names)

    def of_label(self, label: Label) -> Dependencies | None:
        """None if a part of it has been lost or discarded."""
        listed, stack = label.meta["basis"], _names_in(label)
        found: dict[str, DependencyList] = {}
        while stack:
            if (name := stack[-1]) in found:
                stack.pop()
            elif name not in self._stored:
                return None
            elif record := self._records.get(name):
                found[name] = record
            elif unknown := [n for n in _names_in(self._stored[name].label) if n not in found]:
                stack += unknown
            else:
                meta = self._stored[name].label.meta
                modules = tuple(Module(*module) for module in meta["modules"])
                self._records[name] = found[name] = DependencyList(
                    name, modules, _read(meta["basis"], found)
                )
        return _read(listed, found)

    def of_old_copy(
        self, copy: Copy, names: Iterable[bytes], packages: Iterable[str]
    ) -> Dependencies | None:
        """What an earlier release did not stamp must be older than the run that made the copy."""
        if (code := self._stored.get(copy.label.meta["code"])) is None:
            return None
        since, sources = self._store.run_began_at(copy), code.label.meta["sources"]
        stamped = dict.fromkeys(packages, ("", "")) | sources
        modules = tuple(Module(name, *stamped[name], since) for name in sorted(stamped))  # type: ignore[call-arg]
        files = [File(name, -1, int(since * 1e9), 0, "") for name in names]
        return self.join([[self._record(modules, frozenset())], files])

    def collect(self, labels: Iterable[Label]) -> set[str]:
        """Drop the records that these do not need. Returns the scripts that their files name."""
        stack, needed, scripts = list(labels), set[str](), set[str]()
        while stack:
            label = stack.pop()
            scripts.update(
                item[-1] for item in label.meta.get("basis", ()) if type(item) is not str
            )
            for name in [*_names_in(label), label.meta.get("code")]:
                if name in self._stored and name not in needed:
                    needed.add(name)
                    stack.append(self._stored[name].label)
        for name in self._stored.keys() - needed:
            self._store.drop(self._stored.pop(name))
        return scripts

    def void_all(self) -> None:
        for record in list(self._records.values()):
            record.is_void = True
        self._records.clear()
        self._salt = secrets.token_bytes(8)
        self.collect(())


def records_in(bases: Iterable[Dependencies]) -> Iterator[DependencyList]:
    """Each once, and after its parts."""
    seen: set[DependencyList] = set()
    stack = [(item, False) for basis in bases for item in basis]
    while stack:
        item, has_parts_out = stack.pop()
        if not isinstance(item, DependencyList):
            continue
        if has_parts_out:
            yield item
        elif item not in seen:
            seen.add(item)
            stack += [(item, True), *((part, False) for part in item.parts)]


def _listed(basis: Dependencies) -> list[Any]:
    return [item.name if isinstance(item, DependencyList) else tuple(item) for item in basis]


def _names_in(label: Label) -> list[str]:
    return [item for item in label.meta.get("basis", ()) if type(item) is str]


def _read(listed: Iterable[Any], records: dict[str, DependencyList]) -> Dependencies:
    return frozenset(records[item] if type(item) is str else File(*item) for item in listed)

"""The copies that the last coordinator has left, for as long as their clients may come back."""

from __future__ import annotations

from collections import defaultdict

from distributed.scheduler import TaskState

from elastic_mpi.engine import wire
from elastic_mpi.engine.scheduler.state.graph_ids import GraphIds
from elastic_mpi.store.results.copies import Copy, CopyStore


class CopyIndex:
    def __init__(self, store: CopyStore, graph_ids: GraphIds, *, is_awaited: bool) -> None:
        self._store, self._graph_ids = store, graph_ids
        self._copies: dict[tuple[str, str], list[Copy]] = defaultdict(list)  # oldest first
        for copy in store.earlier if is_awaited else ():
            if copy.label.meta.get("mark"):
                self._copies[_index_of(copy)].append(copy)

    def __bool__(self) -> bool:
        return bool(self._copies)

    def __contains__(self, copy: Copy) -> bool:
        return copy in self._copies.get(_index_of(copy), ())

    def has(self, ts: TaskState, kind: str) -> bool:
        copies = filter(self._store.is_spare, self._copies.get((kind, repr(ts.key)), ()))
        return any(self._graph_ids.fits(ts, graph_id_on(copy)) for copy in copies)

    def take(self, ts: TaskState, kind: str) -> list[Copy]:
        """Return the copies of one graph, newest first."""
        if not self._copies or (index := (kind, repr(ts.key))) not in self._copies:
            return []
        left = list(filter(self._store.is_spare, self._copies.pop(index)))
        fitting = [copy for copy in reversed(left) if self._graph_ids.fits(ts, graph_id_on(copy))]
        taken = [copy for copy in fitting if graph_id_on(copy) == graph_id_on(fitting[0])]
        if rest := [copy for copy in left if copy not in taken]:
            self._copies[index] = rest
        return taken

    def of_process(self, process: str) -> list[Copy]:
        copies = (copy for found in self._copies.values() for copy in found)
        return [copy for copy in copies if wire.process_of(graph_id_on(copy)) == process]

    def give_up(self) -> list[Copy]:
        """Returns what nobody has taken."""
        left = [copy for found in self._copies.values() for copy in found]
        self._copies.clear()
        return list(filter(self._store.is_spare, left))


def graph_id_on(copy: Copy) -> str:
    return str(copy.label.meta.get("mark", ""))


def key_on(copy: Copy) -> str:
    """Of its task. `--resume` can give a copy to a task with another key than its first."""
    return str(copy.label.meta.get("for", copy.label.key))


def _index_of(copy: Copy) -> tuple[str, str]:
    return copy.label.kind, key_on(copy)

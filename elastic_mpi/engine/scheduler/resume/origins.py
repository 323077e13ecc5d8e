"""What each result was computed from, as its label will say."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from distributed.scheduler import TaskState, WorkerState

from elastic_mpi.code import sources
from elastic_mpi.engine.scheduler.resume.dependencies import (
    Dependencies,
    DependencyList,
    DependencyStore,
)
from elastic_mpi.engine.scheduler.resume.file_histories import FileHistories
from elastic_mpi.engine.scheduler.resume.fingerprints import Fingerprints, of_scattered
from elastic_mpi.engine.scheduler.state.graph_ids import GraphIds
from elastic_mpi.engine.scheduler.state.scripts import Scripts
from elastic_mpi.engine.wire import TaskReport
from elastic_mpi.store.results.kept import Label

CHECKSUM = "checksum"  # a detail in a label, and the kind of a record that has only that


class Origin(NamedTuple):
    fingerprint: str
    basis: Dependencies = frozenset()
    content: str | None = None  # of scattered data: the hash of its pickle


@dataclass
class _Loaded:
    """By one worker."""

    sources: sources.Sources = field(default_factory=dict)
    record: DependencyList | None = None


class Origins:
    def __init__(
        self,
        bases: DependencyStore,
        histories: FileHistories,
        scripts: Scripts,
        graph_ids: GraphIds,
    ) -> None:
        self._graph_ids = graph_ids
        self._bases, self._histories, self._scripts = bases, histories, scripts
        self.fingerprints = Fingerprints()
        self.checksums: dict[TaskState, int] = {}  # of values, which `Checksums` keeps up
        self._known: dict[TaskState, Origin] = {}  # of what is in memory or has a copy
        self._foreseen: dict[TaskState, str | None] = {}
        self._loaded: dict[str, _Loaded] = {}  # by address
        # A task's result is also made from the tasks that it submits, on whichever workers.
        self._parents: dict[TaskState, list[TaskState]] = {}
        self._of_children: dict[TaskState, Dependencies] = {}

    def of(self, ts: TaskState) -> Origin | None:
        return self._known.get(ts)

    def fingerprint_of(self, ts: TaskState) -> str | None:
        origin = self._known.get(ts)
        return origin.fingerprint if origin else None

    def content_of(self, ts: TaskState) -> str | None:
        origin = self._known.get(ts)
        return origin.content if origin else None

    def set(self, ts: TaskState, origin: Origin | None) -> None:
        if origin:
            self._known[ts] = origin
            self._pass_up(ts, origin.basis)
        else:
            self._known.pop(ts, None)
        if ts.run_spec is None and ts.dependents:  # data has been scattered under an old name
            self._foreseen.clear()

    def forget_value(self, ts: TaskState) -> None:
        self._known.pop(ts, None)
        self._foreseen.pop(ts, None)

    def submitted(self, parent: TaskState, children: Iterable[TaskState]) -> None:
        self._of_children.setdefault(parent, frozenset())
        for ts in children:
            self._parents.setdefault(ts, []).append(parent)
            if origin := self._known.get(ts):
                self._pass_up(ts, origin.basis)

    def task_forgotten(self, ts: TaskState) -> None:
        self._parents.pop(ts, None)
        self._of_children.pop(ts, None)

    def _pass_up(self, ts: TaskState, basis: Dependencies) -> None:
        for parent in self._parents.pop(ts, ()):
            if parent in self._of_children:
                self._of_children[parent] = self._bases.join([self._of_children[parent], basis])

    def foresee(self, wanted: TaskState) -> str | None:
        """The fingerprint that a task would have if it were computed now."""

        def is_settled(ts: TaskState) -> bool:
            return ts.state == "memory" or ts.run_spec is None

        def known(ts: TaskState) -> str | None:
            return self.fingerprint_of(ts) if is_settled(ts) else self._foreseen[ts]

        for ts in inputs_first(wanted, lambda ts: ts in self._foreseen or is_settled(ts)):
            self._foreseen[ts] = self.fingerprints.of(ts, known)
        return known(wanted)

    # A task runs

    def before_running(self, ts: TaskState) -> Origin | None:
        """For a task whose inputs are in memory."""
        if (fingerprint := self.fingerprints.of(ts, self.fingerprint_of)) is None:
            return None
        if not ts.dependencies:
            return Origin(fingerprint)
        return Origin(fingerprint, self._bases.join(self._known[d].basis for d in ts.dependencies))

    def after_running(
        self,
        ts: TaskState,
        origin: Origin | None,
        ws: WorkerState,
        section: Hashable,
        notes: TaskReport,
    ) -> Origin | None:
        """With what its worker has loaded and read, up to its end or a checkpoint."""
        files = self._histories.read_by(self._scripts.owner_of(ts).name, notes, section)
        if (loaded := self._loaded.get(ws.address)) is None:
            return None
        if loaded.record is None or loaded.record.is_void:
            loaded.record = self._bases.of_sources(loaded.sources)
        earlier = origin.basis if origin else ()
        basis = self._bases.join([earlier, [loaded.record], files, self._of_children.get(ts, ())])
        if origin is None:
            self._pass_up(ts, basis)
        return origin and Origin(origin.fingerprint, basis)

    def with_more(self, origin: Origin | None, basis: Dependencies) -> Origin | None:
        return origin and Origin(origin.fingerprint, self._bases.join([origin.basis, basis]))

    def loaded(self, ws: WorkerState, news: Mapping[str, Sequence[str]]) -> None:
        loaded = self._loaded.setdefault(ws.address, _Loaded())
        if sources.merge(loaded.sources, news):
            loaded.record = None

    def worker_left(self, address: str) -> None:
        self._loaded.pop(address, None)

    # Labels

    def label_result(self, ts: TaskState) -> Label:
        # A client scatters its data again in any case.
        label = self.label("result", ts, self._known.get(ts) if ts.run_spec else None)
        if not ts.who_wants:
            label.meta["inner"] = True
        if content := self.content_of(ts):
            label.meta["content"] = content
        return label

    def on_label(self, ts: TaskState, label: Label) -> Origin | None:
        if (content := label.meta.get("content")) and (of_data := of_scattered(ts.key, content)):
            return Origin(of_data, content=content)
        basis = self._bases.of_label(label) if "basis" in label.meta else None
        return Origin(label.fingerprint, basis) if label.fingerprint and basis else None

    def label(self, kind: str, ts: TaskState, origin: Origin | None) -> Label:
        meta: dict[str, Any] = {"code": None, "n": ts.nbytes}  # earlier releases look for "code"
        if graph_id := self._graph_ids.of(ts):
            meta["mark"] = graph_id
        if kind != "checkpoint" and ts in self.checksums:
            meta[CHECKSUM] = self.checksums[ts]
        if origin:
            meta["basis"] = self._bases.for_label(origin.basis)
        return Label(kind, repr(ts.key), origin.fingerprint if origin else None, meta)


def inputs_first(wanted: TaskState, is_done: Callable[[TaskState], bool]) -> Iterator[TaskState]:
    """What is left to do for a task, in order. The caller must make each one done."""
    stack = [wanted]
    while stack:
        if is_done(ts := stack[-1]):
            stack.pop()
        elif left := [dts for dts in ts.dependencies if not is_done(dts)]:
            stack += left
        else:
            yield ts

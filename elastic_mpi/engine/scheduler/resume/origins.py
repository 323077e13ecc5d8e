"""Works out what each result was computed from, and writes that in the label of its copy."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from dask.typing import Key
from distributed.scheduler import TaskState

from elastic_mpi.code import sources
from elastic_mpi.core.resume.origins import Dependencies, DependencyList, Origin
from elastic_mpi.core.resume.retention import INNER
from elastic_mpi.core.resume.validation import Fact, unknown
from elastic_mpi.engine import wire
from elastic_mpi.engine.scheduler.resume.dependencies import DependencyStore
from elastic_mpi.engine.scheduler.resume.fingerprints import Fingerprints, of_scattered
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.records import Assignment, TaskRecord, WorkerRecord
from elastic_mpi.store.results.kept import Label

CHECKSUM = "checksum"  # This is a detail in a label, and the kind of a copy that has only that.
MAX_SOURCE_LISTS = 64
_UNOBSERVED = unknown("ran where it could not be observed")


class Origins:
    def __init__(self, state: PoolState, lists: DependencyStore) -> None:
        self._tasks = state.tasks
        self._lists = lists
        self.fingerprints = Fingerprints()
        self._foreseen: dict[TaskRecord, str | None] = {}
        state.events.task_forgotten.subscribe(self.clear)

    def set(self, task: TaskRecord, origin: Origin | None) -> None:
        task.origin = origin
        if origin:
            self._pass_to_parents(task, origin.dependencies)
        if task.ts.run_spec is None and task.ts.dependents:
            self._foreseen.clear()  # Data has been scattered under a name that tasks already use.

    def clear(self, task: TaskRecord) -> None:
        task.origin = None
        self._foreseen.pop(task, None)

    def on_submitted(self, parent: TaskRecord, children: Iterable[TaskRecord]) -> None:
        """Make a task depend on all that the tasks which it submits do, on whichever workers."""
        for child in children:
            child.parents = child.parents or set()
            child.parents.add(parent)
            if child.origin:
                self._pass_to_parents(child, child.origin.dependencies)

    def _pass_to_parents(self, child: TaskRecord, depends_on: Dependencies) -> None:
        for parent in child.parents or ():
            parent.child_dependencies = self._lists.join([parent.child_dependencies, depends_on])
        child.parents = None

    def foresee(self, wanted: TaskRecord) -> str | None:
        """Return the fingerprint that a task would have if it were computed now."""

        def is_known(ts: TaskState) -> bool:
            return _has_value(ts) or self._tasks[ts] in self._foreseen

        def known(ts: TaskState) -> str | None:
            return self._fingerprint_of(ts) if _has_value(ts) else self._foreseen[self._tasks[ts]]

        for ts in inputs_first(wanted.ts, is_known):
            self._foreseen[self._tasks[ts]] = self.fingerprints.of(ts, known)
        return known(wanted.ts)

    def behind_values(
        self, wanted: TaskRecord, known: dict[TaskState, Dependencies]
    ) -> Dependencies:
        """Return the dependencies of the values in memory that a task would be computed from.

        Such a value may be from before an edit, and then differs from a kept result's input.
        """

        def is_done(ts: TaskState) -> bool:
            return ts in known or _has_value(ts) or self._tasks[ts].copy is not None

        for ts in inputs_first(wanted.ts, is_done):
            origins = (self._tasks[dts].origin for dts in ts.dependencies if dts not in known)
            of_values = [origin.dependencies for origin in origins if origin]
            of_others = [known[dts] for dts in ts.dependencies if dts in known]
            known[ts] = self._lists.join([*of_values, *of_others])
        return known.get(wanted.ts, frozenset())

    def _fingerprint_of(self, ts: TaskState) -> str | None:
        origin = self._tasks[ts].origin
        return origin.fingerprint if origin else None

    # A task runs

    def before_running(self, task: TaskRecord) -> Origin | None:
        """Return the origin of a task whose inputs are in memory, and of its checkpoint."""
        fingerprint = self.fingerprints.of(task.ts, self._fingerprint_of)
        if fingerprint is None or (task.checkpoint and not task.checkpoint_origin):
            return None
        sources = [each.origin for each in self._tasks.of(task.ts.dependencies)]
        sources.append(task.checkpoint_origin)
        if not any(sources):
            return Origin(fingerprint)
        return Origin(fingerprint, self._lists.join(each.dependencies for each in sources if each))

    def after_running(self, assignment: Assignment, report: wire.TaskReport) -> Origin | None:
        """Add what the worker has loaded and read, up to the task's end or its checkpoint."""
        task = assignment.task
        worker = assignment.worker
        origin = assignment.input_origin
        if worker.sources is None or not (origin or task.parents):
            return None
        facts = [Fact(*fact) for fact in report["facts"]] if "facts" in report else [_UNOBSERVED]
        # Scattered data may be of a class from any module.
        has_data = any(dts.run_spec is None for dts in task.ts.dependencies)
        modules = self._modules_of(worker, () if has_data else tuple(report.get("unused", ())))
        of_inputs = origin.dependencies if origin else ()
        joined = self._lists.join([of_inputs, [modules], facts, task.child_dependencies])
        if origin is None:
            self._pass_to_parents(task, joined)
            return None
        return Origin(origin.fingerprint, joined)

    def _modules_of(self, worker: WorkerRecord, unused: tuple[str, ...]) -> DependencyList:
        known = worker.source_lists.get(unused)
        if known is None or known.is_void:
            if len(worker.source_lists) >= MAX_SOURCE_LISTS:
                worker.source_lists.clear()
            known = self._lists.of_sources(worker.sources or {}, unused)
            worker.source_lists[unused] = known
        return known

    def on_sources(self, worker: WorkerRecord, news: Mapping[str, Sequence[str]]) -> None:
        """Note the modules that a worker has imported since it last said."""
        if worker.sources is None:
            worker.sources = {}
        if sources.merge(worker.sources, news):
            worker.source_lists.clear()

    # Labels

    def label(self, kind: str, task: TaskRecord, origin: Origin | None) -> Label:
        meta: dict[str, Any] = {"n": task.ts.nbytes}
        if task.graph_id:
            meta["mark"] = task.graph_id
        if kind != "checkpoint" and task.checksum is not None:
            meta[CHECKSUM] = task.checksum
        if origin:
            meta["basis"] = self._lists.for_label(origin.dependencies)
        return Label(kind, repr(task.key), origin.fingerprint if origin else None, meta)

    def label_result(self, task: TaskRecord) -> Label:
        # Scattered data is never offered, because a client scatters it again in any case.
        label = self.label("result", task, task.origin if task.ts.run_spec else None)
        if not task.ts.who_wants:
            label.meta[INNER] = True
        if content := content_of(task):
            label.meta["content"] = content
        return label

    def read_label(self, task: TaskRecord, label: Label) -> Origin | None:
        content = label.meta.get("content")
        if content and (origin := origin_of_scattered(task.key, content)):
            return origin
        depends_on = self._lists.of_label(label) if "basis" in label.meta else None
        return Origin(label.fingerprint, depends_on) if label.fingerprint and depends_on else None


def origin_of_scattered(key: Key, content: str | None) -> Origin | None:
    fingerprint = of_scattered(key, content)
    return Origin(fingerprint, content=content) if fingerprint else None


def _has_value(ts: TaskState) -> bool:
    return ts.state == "memory" or ts.run_spec is None


def content_of(task: TaskRecord) -> str | None:
    return task.origin.content if task.origin else None


def inputs_first(wanted: TaskState, is_done: Callable[[TaskState], bool]) -> Iterator[TaskState]:
    """Yield what is left to do for a task, inputs first. The caller must make each one done."""
    stack = [wanted]
    while stack:
        ts = stack[-1]
        if is_done(ts):
            stack.pop()
        elif left := [dts for dts in ts.dependencies if not is_done(dts)]:
            stack += left
        else:
            yield ts

"""Fingerprints, and the reuse of what an earlier coordinator or a dead client left behind."""

from __future__ import annotations

import hashlib
import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from distributed.scheduler import TaskState

from elastic_mpi.config.units import format_size
from elastic_mpi.core.text import counted
from elastic_mpi.engine.keeping.shuffles import can_keep, is_barrier
from elastic_mpi.engine.packing import pack_task
from elastic_mpi.store import sources
from elastic_mpi.store.copies import Copy, CopyStore
from elastic_mpi.store.kept import Label
from elastic_mpi.store.pool_log import PoolLog

REPORT_AFTER = 1.0  # without a new graph, so that a loop of submits gets one line
CHECK_LASTS = 1.0

_OTHER_KEYS = (
    "no task has the key of a kept result. Keys must be the same in each run: pure=False and "
    "default delayed() make new ones. Use pure=True, or give key= or dask_key_name="
)
_OTHER_TASKS = (
    "tasks such as {key} have another function, arguments or inputs now. Classes defined in "
    "__main__ pickle differently in each run: move them into a module"
)


class Resume:
    def __init__(
        self, store: CopyStore, log: PoolLog, clock: Callable[[], float], *, enabled: bool
    ) -> None:
        self._store, self._log, self._clock, self._enabled = store, log, clock, enabled
        self.fingerprints: dict[TaskState, str | None] = {}  # of the results in memory
        self.reused = 0
        self._coordinator_ends = False
        self._sources: sources.Sources = {}
        self._code: Copy | None = None  # `_sources` as stored
        self._codes: dict[str, Copy] = {}
        self._checks: dict[str, tuple[float, str | None]] = {}
        self._offers: dict[tuple[str, str], list[Copy]] = defaultdict(list)
        self._why_not = _OTHER_KEYS
        self._report_due: float | None = None
        self._reported: int | None = None
        for copy in store.earlier:
            if copy.label.kind == "code":
                self._codes[copy.label.key] = copy
            else:
                self._spare(copy)
        store.earlier.clear()
        self._drop_unused_code()

    def announce(self) -> None:
        count = sum(map(len, self._offers.values()))
        if count:
            found = f"{counted(count, 'result')} of earlier runs ({format_size(self._store.used)})"
            self._log.note(
                f"Offering {found} to tasks that have not changed."
                if self._enabled
                else f"Found {found}. Only --resume reuses them; they go when the room is needed."
            )

    # Labelling what is kept

    def fingerprint(self, ts: TaskState, digest: bytes | None) -> str | None:
        """For a task whose inputs are in memory."""
        return _combine(ts, digest, self.fingerprints)

    def loaded(self, news: Mapping[str, Sequence[str]]) -> None:
        if sources.merge(self._sources, news):
            self._code = None

    def workers_restarted(self) -> None:
        self._sources, self._code = {}, None

    def label_result(self, ts: TaskState) -> Label:
        # A client scatters its data again in any case.
        fingerprint = self.fingerprints.get(ts) if ts.run_spec else None
        return self.label("result", ts, fingerprint)

    def label(self, kind: str, ts: TaskState, fingerprint: str | None) -> Label:
        if self._code is None:
            known = dict(self._sources)
            name = hashlib.sha256(json.dumps(known, sort_keys=True).encode()).hexdigest()[:16]
            if name not in self._codes or self._codes[name].entry is None:
                label = Label("code", name, None, {"sources": known})
                self._codes[name] = self._store.add(label, (), 200 * len(known), pinned=True)
            self._code = self._codes[name]
        return Label(
            kind, repr(ts.key), fingerprint, {"code": self._code.label.key, "n": ts.nbytes}
        )

    # Leaving things behind

    def release(self, copy: Copy, *, for_later: bool) -> None:
        if for_later or self._coordinator_ends:
            self._spare(copy)
        else:
            self._store.drop(copy)

    def coordinator_ends(self) -> None:
        """What is released from now on was not given up by its client, and is for the next run."""
        self._coordinator_ends = True

    def close(self) -> None:
        self._report()
        for copy in [copy for copy in self._store.copies if copy.label.kind != "code"]:
            if copy.label.fingerprint is None:
                self._store.drop(copy)
        self._drop_unused_code()

    def _spare(self, copy: Copy) -> None:
        if copy.label.fingerprint is None:
            self._store.drop(copy)
        else:
            self._store.set_aside(copy)
            self._offers[copy.label.kind, copy.label.key].append(copy)

    def _drop_unused_code(self) -> None:
        used = {copy.label.meta.get("code") for copy in self._store.copies}
        for name in self._codes.keys() - used:
            self._store.drop(self._codes.pop(name))
        self._code = None

    # Reusing them

    def reusable(self, wanted: Iterable[TaskState]) -> Iterator[tuple[TaskState, Copy]]:
        """The copies that a new graph can use, as far downstream as there are any."""
        if not self._enabled or not self._offers:
            return
        self._report_due = self._clock() + REPORT_AFTER
        prints: dict[TaskState, str | None] = {}
        stack = [ts for ts in wanted if ts.state == "released"]
        seen = set(stack)
        while stack:
            ts = stack.pop()
            if ("result", repr(ts.key)) in self._offers and can_keep(ts):
                fingerprint = self._foresee(ts, prints)
                if copy := self.take("result", ts, fingerprint):
                    self.fingerprints[ts] = fingerprint
                    self.reused += 1
                    yield ts, copy
                    continue
            inputs = {dts for dts in ts.dependencies if dts.state == "released"} - seen
            seen |= inputs
            stack += inputs

    def take(self, kind: str, ts: TaskState, fingerprint: str | None) -> Copy | None:
        if not self._enabled or not self._offers:
            return None
        for copy in reversed(self._offers.get((kind, repr(ts.key)), ())):
            if (code := self._codes.get(copy.label.meta["code"])) is None:
                continue
            if copy.label.fingerprint != fingerprint:
                self._why_not = _OTHER_TASKS.format(key=copy.label.key)
            elif changed := self._first_changed(code.label):
                self._why_not = f"{changed} has changed since, or cannot be read here"
            else:
                self.withdraw(copy)
                self._store.take_back(copy)
                self.loaded(code.label.meta["sources"])  # it is part of what is built on this
                return copy
        return None

    def withdraw(self, copy: Copy) -> None:
        """Offer it no longer, if it was on offer."""
        name = copy.label.kind, copy.label.key
        if copy in self._offers.get(name, ()):
            self._offers[name].remove(copy)
            if not self._offers[name]:
                del self._offers[name]

    def _first_changed(self, code: Label) -> str | None:
        now = self._clock()
        if now > self._checks.get(code.key, (0.0, None))[0]:
            self._checks[code.key] = now + CHECK_LASTS, sources.first_changed(code.meta["sources"])
        return self._checks[code.key][1]

    def _foresee(self, wanted: TaskState, prints: dict[TaskState, str | None]) -> str | None:
        """The fingerprint that a task would have if it were computed now."""
        stack = [wanted]
        while stack:
            ts = stack[-1]
            if ts in prints:
                stack.pop()
            elif ts.state == "memory" or ts.run_spec is None:
                prints[ts] = self.fingerprints.get(ts)
            elif unknown := [dts for dts in ts.dependencies if dts not in prints]:
                stack += unknown
            else:
                prints[ts] = _combine(ts, pack_task(ts.run_spec).digest(), prints)
        return prints[wanted]

    def tick(self, now: float) -> None:
        if self._report_due is not None and now >= self._report_due:
            self._report()

    def _report(self) -> None:
        if self._report_due is not None and self.reused != self._reported:
            self._reported = self.reused
            if self.reused:
                self._log.note(f"Reused {counted(self.reused, 'kept result')}.")
            else:
                self._log.warn("resume", f"No kept result was reused: {self._why_not}.")
        self._report_due = None


def _combine(
    ts: TaskState, digest: bytes | None, prints: Mapping[TaskState, str | None]
) -> str | None:
    """None for what must never be reused, and so for all that is computed from it."""
    inputs = [prints.get(dts) for dts in ts.dependencies]
    # Two runs of a shuffle need not put a row in the same output.
    if digest is None or None in inputs or ts.actor or is_barrier(ts):
        return None
    text = repr((ts.key, sorted(inputs)))  # type: ignore[type-var]
    return hashlib.sha256(digest + text.encode(errors="backslashreplace")).hexdigest()[:32]

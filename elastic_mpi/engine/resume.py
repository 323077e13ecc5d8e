"""Fingerprints, and the reuse of what an earlier coordinator or a dead client left behind."""

from __future__ import annotations

import contextlib
import hashlib
import json
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from distributed.scheduler import TaskState

from elastic_mpi.core.text import counted
from elastic_mpi.engine.keeper import can_keep
from elastic_mpi.engine.parcel import pack_task
from elastic_mpi.engine.shuffles import is_barrier
from elastic_mpi.store import sources
from elastic_mpi.store.kept import Label
from elastic_mpi.store.vault import Copy, Vault
from elastic_mpi.units import format_size

if TYPE_CHECKING:
    from elastic_mpi.engine.scheduler import PoolScheduler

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
    def __init__(self, scheduler: PoolScheduler, vault: Vault) -> None:
        self._scheduler, self._vault = scheduler, vault
        self._enabled = scheduler.pool.settings.resume
        self.fingerprints: dict[TaskState, str | None] = {}  # of the results in memory
        self.reused = 0
        self.sparing = False  # what is released now was not given up by its client
        self._sources: sources.Sources = {}
        self._code: Copy | None = None  # `_sources` as stored
        self._codes: dict[str, Copy] = {}
        self._checks: dict[str, tuple[float, str | None]] = {}
        self._offers: dict[tuple[str, str], list[Copy]] = defaultdict(list)
        self._why_not = _OTHER_KEYS
        self._report_due: float | None = None
        self._reported: int | None = None
        for copy in vault.earlier:
            if copy.label.kind == "code":
                self._codes[copy.label.key] = copy
            else:
                self._spare(copy)
        vault.earlier.clear()
        self._drop_unused_code()

    def announce(self) -> None:
        count = sum(map(len, self._offers.values()))
        if count:
            found = f"{counted(count, 'result')} of earlier runs ({format_size(self._vault.used)})"
            self._scheduler.pool.note(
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
                self._codes[name] = self._vault.add(label, (), 200 * len(known), pinned=True)
            self._code = self._codes[name]
        return Label(
            kind, repr(ts.key), fingerprint, {"code": self._code.label.key, "n": ts.nbytes}
        )

    # Leaving things behind

    def release(self, copy: Copy) -> None:
        if self.sparing:
            self._spare(copy)
        else:
            self._vault.drop(copy)

    @contextlib.contextmanager
    def spare_released(self) -> Iterator[None]:
        before, self.sparing = self.sparing, True
        try:
            yield
        finally:
            self.sparing = before

    def close(self) -> None:
        self._report()
        for copy in [copy for copy in self._vault.copies if copy.label.kind != "code"]:
            if copy.label.fingerprint is None:
                self._vault.drop(copy)
        self._drop_unused_code()

    def _spare(self, copy: Copy) -> None:
        if copy.label.fingerprint is None:
            self._vault.drop(copy)
        else:
            self._vault.set_aside(copy)
            self._offers[copy.label.kind, copy.label.key].append(copy)

    def _drop_unused_code(self) -> None:
        used = {copy.label.meta.get("code") for copy in self._vault.copies}
        for name in self._codes.keys() - used:
            self._vault.drop(self._codes.pop(name))
        self._code = None

    # Reusing them

    def adopt(self, wanted: Iterable[TaskState]) -> None:
        """Put in memory what a new graph can reuse, as far downstream as there is any."""
        if not self._enabled or not self._offers:
            return
        self._report_due = time.monotonic() + REPORT_AFTER
        prints: dict[TaskState, str | None] = {}
        stack = [ts for ts in wanted if ts.state == "released"]
        seen = set(stack)
        while stack:
            ts = stack.pop()
            if ("result", repr(ts.key)) in self._offers and can_keep(ts):
                fingerprint = self._foresee(ts, prints)
                if copy := self.claim("result", ts, fingerprint):
                    self._revive(ts, copy)
                    continue
            inputs = {dts for dts in ts.dependencies if dts.state == "released"} - seen
            seen |= inputs
            stack += inputs

    def claim(self, kind: str, ts: TaskState, fingerprint: str | None) -> Copy | None:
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
                self._vault.claim(copy)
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
        now = time.monotonic()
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

    def _revive(self, ts: TaskState, copy: Copy) -> None:
        ts.state, ts.type = "memory", "kept"
        ts.set_nbytes(copy.label.meta["n"])
        self.fingerprints[ts] = copy.label.fingerprint
        self._scheduler.keeper.adopt(ts, copy)
        self._scheduler.keeper.take_over(ts)
        self.reused += 1

    def tick(self, now: float) -> None:
        if self._report_due is not None and now >= self._report_due:
            self._report()

    def _report(self) -> None:
        if self._report_due is not None and self.reused != self._reported:
            self._reported = self.reused
            if self.reused:
                self._scheduler.pool.note(f"Reused {counted(self.reused, 'kept result')}.")
            else:
                self._scheduler.pool.warn("resume", f"No kept result was reused: {self._why_not}.")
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

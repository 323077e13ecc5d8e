"""Remembers for each script that has read files how long it ran, and which changed meanwhile."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass, field
from itertools import islice

from elastic_mpi.core.resume.validation import File, FileNow, Freshness, judge_file
from elastic_mpi.engine import wire
from elastic_mpi.store.results.copies import Copy, CopyStore
from elastic_mpi.store.results.kept import Label

KIND = "script"
STORE_EVERY = 1.0  # The interval grows by as much for each 1000 busy files.
MAX_STORED_BYTES = 2**23


@dataclass
class _FileHistory:
    ran_until: int = 0  # This is in nanoseconds, by the clock that dates files.
    busy: set[bytes] = field(default_factory=set)
    last_seen: dict[bytes, tuple[Hashable, int, int]] = field(default_factory=dict)
    stored: Copy | None = None
    due: float = 0.0


class FileHistories:
    def __init__(self, store: CopyStore, earlier: Iterable[Copy]) -> None:
        self._store = store
        self._histories: dict[str, _FileHistory] = {}
        for copy in earlier:
            older = self._histories.get(copy.label.key)
            if older and older.stored:
                store.drop(older.stored)
            meta = copy.label.meta
            history = _FileHistory(meta["until"], set(meta["busy"]), stored=copy)
            self._histories[copy.label.key] = history

    def __contains__(self, script: str) -> bool:
        return script in self._histories

    def read_by(self, script: str, report: wire.TaskReport, section: Hashable) -> list[File]:
        """Note and return the files that a task has read.

        Only one section's views are compared, because another may have its own file of that name.
        """
        if "read" not in report and "altered" not in report:
            return []
        history = self._histories.setdefault(script, _FileHistory())
        # What one task writes and a later one only reads is an input of the later one.
        history.busy.update(history.last_seen.keys() & report.get("altered", ()))
        for name, size, modified, _ in report.get("read", ()):
            seen = section, size, modified
            last = history.last_seen.get(name, seen)
            history.last_seen[name] = seen
            if last[0] == section and last != seen:
                history.busy.add(name)
        return [File(*file, script) for file in report.get("read", ())]

    def ran_until(self, script: str, when: float, *, at_once: bool) -> None:
        history = self._histories.get(script)
        if history is None or not history.last_seen:
            return
        # A time that is too late would pass off an edit after the script's end as its own output.
        history.ran_until = max(history.ran_until, int((when - self._store.clock_lag) * 1e9))
        if at_once or when >= history.due:
            history.due = when + STORE_EVERY * (1 + len(history.busy) / 1000)
            totals = itertools.accumulate(len(name) + 3 for name in history.busy)
            busy = list(islice(history.busy, sum(total < MAX_STORED_BYTES for total in totals)))
            label = Label(KIND, script, None, {"until": history.ran_until, "busy": busy})
            size = sum(map(len, busy))
            history.stored = self._store.add(label, (), size, pinned=True, replaces=history.stored)

    def judge(self, file: File, now: FileNow | None) -> Freshness:
        history = self._histories.get(file.script) or _FileHistory()
        return judge_file(file, now, busy=history.busy, ran_until=history.ran_until)

    def keep_only(self, scripts: Collection[str]) -> None:
        for script in self._histories.keys() - scripts:
            if copy := self._histories.pop(script).stored:
                self._store.drop(copy)

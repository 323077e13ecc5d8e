"""For each script whose tasks have read files: how long it ran, and which changed meanwhile."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass, field

from elastic_mpi.core.resume.validation import File, FileNow, Freshness, judge_file
from elastic_mpi.engine.wire import TaskReport
from elastic_mpi.store.results.copies import Copy, CopyStore
from elastic_mpi.store.results.kept import Label

KIND = "script"
STORE_EVERY = 1.0  # and as much again for each 1000 busy files
MAX_STORED_BYTES = 2**23


@dataclass
class _History:
    ran_until: int = 0  # in nanoseconds, by the clock that dates files
    busy: set[bytes] = field(default_factory=set)
    last_seen: dict[bytes, tuple[Hashable, int, int]] = field(default_factory=dict)
    copy: Copy | None = None
    due: float = 0.0


class FileHistories:
    def __init__(self, store: CopyStore, earlier: Iterable[Copy]) -> None:
        self._store = store
        self._histories: dict[str, _History] = {}
        for copy in earlier:
            if (older := self._histories.get(copy.label.key)) and older.copy:
                store.drop(older.copy)
            meta = copy.label.meta
            self._histories[copy.label.key] = _History(meta["until"], set(meta["busy"]), copy=copy)

    def __contains__(self, script: str) -> bool:
        return script in self._histories

    def read_by(self, script: str, notes: TaskReport, section: Hashable) -> list[File]:
        """Only one section's views are compared: another may have its own file of that name."""
        if "read" not in notes and "altered" not in notes:
            return []
        history = self._histories.setdefault(script, _History())
        # What one task writes and a later one only reads is an input of the later one.
        history.busy.update(history.last_seen.keys() & notes.get("altered", ()))
        for name, size, time, _ in notes.get("read", ()):
            seen = section, size, time
            last, history.last_seen[name] = history.last_seen.get(name, seen), seen
            if last[0] == section and last != seen:
                history.busy.add(name)
        return [File(*file, script) for file in notes.get("read", ())]

    def ran_until(self, script: str, when: float, *, at_once: bool) -> None:
        history = self._histories.get(script)
        if history is None or not history.last_seen:
            return
        history.ran_until = max(history.ran_until, int(when * 1e9))
        if at_once or when >= history.due:
            history.due = when + STORE_EVERY * (1 + len(history.busy) / 1000)
            sizes = itertools.accumulate(len(name) + 3 for name in history.busy)
            busy = [
                n for n, size in zip(history.busy, sizes, strict=True) if size < MAX_STORED_BYTES
            ]
            label = Label(KIND, script, None, {"until": history.ran_until, "busy": busy})
            size = sum(map(len, busy))
            history.copy = self._store.add(label, (), size, pinned=True, replaces=history.copy)

    def judge(self, file: File, now: FileNow | None) -> Freshness:
        history = self._histories.get(file.script) or _History()
        return judge_file(file, now, busy=history.busy, ran_until=history.ran_until)

    def keep_only(self, scripts: Collection[str]) -> None:
        for script in self._histories.keys() - scripts:
            if copy := self._histories.pop(script).copy:
                self._store.drop(copy)

"""What a worker tells of the code and the files that a result is made from."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from elastic_mpi.code.sources import SourceWatcher
from elastic_mpi.core.resume.validation import FileNow, Module
from elastic_mpi.engine import named_files
from elastic_mpi.engine.wire import TaskReport


class InputFiles:
    """Those that one attempt's arguments name, as they are before it begins."""

    def __init__(self, arguments: Iterable[Any]) -> None:
        self._before: dict[bytes, FileNow] = {}
        named_files.search(arguments, self._note)

    def _note(self, name: bytes) -> bool:
        if name not in self._before and (status := named_files.status_of(name)):
            self._before[name] = status
        return name in self._before

    def notes(self) -> TaskReport:
        notes: TaskReport = {}
        for name, before in self._before.items():
            after = named_files.status_of(name)
            if after and (after.size, after.mtime) == (before.size, before.mtime):
                notes.setdefault("read", []).append((name, before.size, before.mtime, before.place))
            else:
                notes.setdefault("altered", []).append(name)
        return notes


def examine(
    sources: SourceWatcher,
    script: str,
    pinned: Mapping[str, str],
    modules: Sequence[Sequence[Any]],
    files: Sequence[bytes],
) -> dict[str, Any]:
    """Answers `wire.EXAMINE`."""
    findings = sources.compare((Module(*module) for module in modules), script, pinned)
    return {
        "modules": [(int(finding), what) for finding, what in findings],
        "files": [tuple(named_files.status_of(name) or ()) for name in files],
    }

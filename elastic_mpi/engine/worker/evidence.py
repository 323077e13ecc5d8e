"""Reports on the code and the files that a result is made from, so that --resume can check them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from elastic_mpi.code.sources import SourceWatcher
from elastic_mpi.core.resume.validation import FileNow, Module
from elastic_mpi.engine import named_files
from elastic_mpi.engine.wire import TaskReport


class InputFiles:
    """The files that one attempt's arguments name, as they were before it began."""

    def __init__(self, arguments: Iterable[Any]) -> None:
        self._before: dict[bytes, FileNow] = {}
        named_files.search(arguments, self._record)

    def _record(self, name: bytes) -> bool:
        if name not in self._before and (status := named_files.status_of(name)):
            self._before[name] = status
        return name in self._before

    def report(self) -> TaskReport:
        """Say which of the files are unchanged, and which have been altered."""
        report: TaskReport = {}
        for name, before in self._before.items():
            after = named_files.status_of(name)
            if after and (after.size, after.mtime) == (before.size, before.mtime):
                report.setdefault("read", []).append(
                    (name, before.size, before.mtime, before.place)
                )
            else:
                report.setdefault("altered", []).append(name)
        return report


def validate_dependencies(
    sources: SourceWatcher,
    script: str,
    pinned: Mapping[str, str],
    modules: Sequence[Sequence[Any]],
    files: Sequence[bytes],
) -> dict[str, Any]:
    """Answer `wire.VALIDATE` with how these modules and files look on this worker now."""
    findings = sources.compare((Module(*module) for module in modules), script, pinned)
    return {
        "modules": [(int(finding), what) for finding, what in findings],
        "files": [tuple(named_files.status_of(name) or ()) for name in files],
    }

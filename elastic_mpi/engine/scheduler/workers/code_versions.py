"""Takes the news of what each worker has imported, and warns if workers disagree.

That can happen only for a module of which no script has sent a snapshot.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from elastic_mpi.code.sources import OFF_PATH
from elastic_mpi.code.stamps import UNSURE, is_installed
from elastic_mpi.engine.scheduler.clients.snapshots import Snapshots
from elastic_mpi.engine.scheduler.resume.origins import Origins
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.records import WorkerRecord

VERSIONS = "versions"  # This is the topic of a warning.


class CodeVersions:
    def __init__(self, state: PoolState, origins: Origins, snapshots: Snapshots) -> None:
        self._state = state
        self._origins = origins
        self._snapshots = snapshots
        # For each module and each of its stamps, these workers have loaded it from these files.
        self._loaded: dict[str, dict[str, dict[WorkerRecord, str]]] = {}
        state.events.worker_left.subscribe(self._on_worker_left)

    def on_sources(self, sources: Mapping[str, Sequence[str]], worker: str) -> None:
        record = self._state.workers.get(worker)
        if record is None:
            return
        self._origins.on_sources(record, sources)
        for name, (path, stamp) in sources.items():
            # All workers get each version of an uploaded file.
            is_uploaded = path.startswith(record.ws.local_directory)
            is_loose = not (is_installed(path) or is_uploaded or self._snapshots.has_module(name))
            if path and stamp != UNSURE and is_loose:
                self._compare(name, stamp.removeprefix(OFF_PATH), record, path)

    def _on_worker_left(self, worker: WorkerRecord) -> None:
        for module in self._loaded:
            self._forget(module, worker)
        if all(len(versions) <= 1 for versions in self._loaded.values()):
            self._state.log.cleared(VERSIONS)

    def _forget(self, module: str, worker: WorkerRecord) -> None:
        versions = self._loaded[module]
        for stamp, users in list(versions.items()):
            users.pop(worker, None)
            if not users:
                del versions[stamp]

    def _compare(self, module: str, stamp: str, worker: WorkerRecord, path: str) -> None:
        versions = self._loaded.setdefault(module, {})
        self._forget(module, worker)
        versions.setdefault(stamp, {})[worker] = path
        for other_stamp, users in versions.items():
            if other_stamp != stamp:
                other, other_path = next(iter(users.items()))
                self._state.log.warn(
                    VERSIONS,
                    f"Workers run different versions of the module {module}: {other.ws.name} has "
                    f"loaded one from {other_path}, and {worker.ws.name} another from {path}. A "
                    "result depends on where its task runs. Import it in your script, so that all "
                    "get the script's version.",
                )

"""Takes the news of what each worker has imported, and warns if they disagree.

That can happen only for a module of which no script has sent a snapshot.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from distributed import Scheduler
from distributed.diagnostics.plugin import SchedulerPlugin
from distributed.scheduler import WorkerState

from elastic_mpi.code.sources import OFF_PATH
from elastic_mpi.code.stamps import UNSURE, is_installed
from elastic_mpi.engine.scheduler.clients.snapshots import Snapshots
from elastic_mpi.engine.scheduler.resume.origins import Origins
from elastic_mpi.store.journal.pool_log import PoolLog


class CodeVersions(SchedulerPlugin):
    name = "elastic-mpi-code-versions"

    def __init__(
        self, scheduler: Scheduler, origins: Origins, snapshots: Snapshots, log: PoolLog
    ) -> None:
        self._snapshots = snapshots
        self._scheduler, self._origins, self._log = scheduler, origins, log
        # By the user's module, then by its stamp: the name and the file of each worker, by address.
        self._users: dict[str, dict[str, dict[str, tuple[object, str]]]] = {}

    def loaded(self, sources: Mapping[str, Sequence[str]], worker: str) -> None:
        if (ws := self._scheduler.workers.get(worker)) is None:
            return
        self._origins.loaded(ws, sources)
        for name, (path, stamp) in sources.items():
            is_uploaded = path.startswith(ws.local_directory)  # all workers get each version
            is_loose = not (is_installed(path) or is_uploaded or self._snapshots.include(name))
            if path and stamp != UNSURE and is_loose:
                self._compare(name, stamp.removeprefix(OFF_PATH), ws, path)

    def remove_worker(self, scheduler: Scheduler, worker: str, **_: object) -> None:
        self._origins.worker_left(worker)
        for versions in self._users.values():
            for holders in versions.values():
                holders.pop(worker, None)

    def _compare(self, module: str, stamp: str, ws: WorkerState, path: str) -> None:
        versions = self._users.setdefault(module, {})
        for holders in versions.values():
            holders.pop(ws.address, None)
        versions.setdefault(stamp, {})[ws.address] = ws.name, path
        for other_stamp, holders in versions.items():
            if other_stamp != stamp and holders:
                other, other_path = next(iter(holders.values()))
                self._log.warn(
                    "versions",
                    f"Workers run different versions of the module {module}: {other} has "
                    f"loaded one from {other_path}, and {ws.name} another from {path}. A result "
                    "depends on where its task runs. Import it in your script, so that all get "
                    "the script's version.",
                )

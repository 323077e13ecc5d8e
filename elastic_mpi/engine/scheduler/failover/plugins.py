"""Has the plugins and uploaded files of clients outlive the coordinator."""

from __future__ import annotations

from typing import Any

from distributed import Scheduler
from distributed.comm import Comm

from elastic_mpi.core.failover.handover import Plugins
from elastic_mpi.engine.scheduler.state.handlers import Handler, wrap_handler
from elastic_mpi.engine.scheduler.workers.nanny_plugins import NannyPlugins
from elastic_mpi.store.handover import Handover
from elastic_mpi.store.journal.pool_log import PoolLog

_DASKS_OWN = "shuffle"


class LastingPlugins:
    def __init__(
        self, scheduler: Scheduler, handover: Handover, nanny_plugins: NannyPlugins, log: PoolLog
    ) -> None:
        self._scheduler, self._handover, self._log = scheduler, handover, log
        self._nanny_plugins = nanny_plugins
        self._pickles: dict[str, bytes] = {}  # of the scheduler's
        for kind in ("scheduler", "worker"):
            for verb in ("register", "unregister"):
                wrap_handler(scheduler, f"{verb}_{kind}_plugin", self._change)

    async def restore(self) -> None:
        plugins = self._handover.take("plugins", Plugins, Plugins())
        self._scheduler.worker_plugins.update(plugins.worker)
        self._nanny_plugins.restore(plugins.nanny)
        for name, pickled in plugins.scheduler.items():
            self._pickles[name] = pickled
            try:
                await self._scheduler.register_scheduler_plugin(pickled, name, idempotent=True)
            except Exception as error:
                text = f"The scheduler plugin {name} does not start in the new coordinator"
                self._log.warn(f"plugin {name}", f"{text} ({error!r}). Register it again.")

    async def note(self) -> None:
        """Before the client hears that its plugin is registered."""
        self._handover.note("plugins", self._describe)
        await self._handover.flush()

    async def _change(self, op: str, dasks: Handler, comm: Comm, **message: Any) -> Any:
        name = message["name"]
        is_kept = message.get("idempotent") and name in self._scheduler.plugins
        answer = await dasks(comm, **message)
        if op == "register_scheduler_plugin" and not is_kept:
            self._pickles[name] = message["plugin"]
        elif op == "unregister_scheduler_plugin":
            self._pickles.pop(name, None)
        await self.note()
        return answer

    def _describe(self) -> Plugins:
        of_workers = {n: p for n, p in self._scheduler.worker_plugins.items() if n != _DASKS_OWN}
        return Plugins(self._pickles, of_workers, self._nanny_plugins.all())

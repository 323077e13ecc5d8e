"""Has the plugins and uploaded files of clients outlive the coordinator."""

from __future__ import annotations

from typing import Any

from distributed.comm import Comm

from elastic_mpi.core.failover.handover import Plugins
from elastic_mpi.engine.scheduler.state.handlers import Handler, wrap_handler
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.workers.nanny_plugins import NannyPlugins

_DASKS_OWN = "shuffle"


class PluginHandover:
    def __init__(self, state: PoolState, nanny_plugins: NannyPlugins) -> None:
        self._state = state
        self._scheduler = state.scheduler
        self._nanny_plugins = nanny_plugins
        self._scheduler_pickles: dict[str, bytes] = {}
        for kind in ("scheduler", "worker"):
            for verb in ("register", "unregister"):
                wrap_handler(state.scheduler, f"{verb}_{kind}_plugin", self._change)

    async def restore(self) -> None:
        plugins = self._state.handover.take("plugins", Plugins, Plugins())
        self._scheduler.worker_plugins.update(plugins.worker)
        self._nanny_plugins.restore(plugins.nanny)
        for name, pickled in plugins.scheduler.items():
            self._scheduler_pickles[name] = pickled
            try:
                await self._scheduler.register_scheduler_plugin(pickled, name, idempotent=True)
            except Exception as error:
                text = f"The scheduler plugin {name} does not start in the new coordinator"
                self._state.log.warn(f"plugin {name}", f"{text} ({error!r}). Register it again.")

    async def store(self) -> None:
        """Write the plugins. That must be done before a client hears that one is registered."""
        self._state.handover.note("plugins", self._describe)
        await self._state.handover.flush()

    async def _change(self, op: str, stock: Handler, comm: Comm, **message: Any) -> Any:
        name = message["name"]
        stays = message.get("idempotent") and name in self._scheduler.plugins
        answer = await stock(comm, **message)
        if op == "register_scheduler_plugin" and not stays:
            self._scheduler_pickles[name] = message["plugin"]
        elif op == "unregister_scheduler_plugin":
            self._scheduler_pickles.pop(name, None)
        await self.store()
        return answer

    def _describe(self) -> Plugins:
        of_workers = {n: p for n, p in self._scheduler.worker_plugins.items() if n != _DASKS_OWN}
        return Plugins(self._scheduler_pickles, of_workers, self._nanny_plugins.all())

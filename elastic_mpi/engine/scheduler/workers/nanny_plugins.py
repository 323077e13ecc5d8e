"""Makes nanny plugins reach the pool's workers, which have no Nanny, as well as real Nannies.

Each new worker fetches them before it registers, and live ones are told to fetch again.
"""

from __future__ import annotations

import secrets
from typing import Any

from distributed import Scheduler

from elastic_mpi.engine import wire


class NannyPlugins:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._serials: dict[str, int] = {}  # a name can be registered again with another plugin

    def add(self, name: str, plugin: bytes, idempotent: bool) -> bool:
        """False if the one of that name stays."""
        if idempotent and name in self._serials:
            return False
        self._scheduler.nanny_plugins[name] = plugin
        self._serials[name] = secrets.randbits(60)  # which no successor will repeat
        return True

    def remove(self, name: str) -> None:
        self._serials.pop(name, None)

    def all(self) -> dict[str, tuple[int, bytes]]:
        pickles = self._scheduler.nanny_plugins
        return {name: (serial, pickles[name]) for name, serial in self._serials.items()}

    def restore(self, plugins: dict[str, tuple[int, bytes]]) -> None:
        for name, (serial, pickled) in plugins.items():
            self._serials[name], self._scheduler.nanny_plugins[name] = serial, pickled

    def fetch(self, have: dict[str, int]) -> dict[str, tuple[int, bytes | None]]:
        """Every plugin's serial number, with its pickle unless the asker has that one."""
        pickles = self._scheduler.nanny_plugins
        return {
            name: (serial, None if have.get(name) == serial else pickles[name])
            for name, serial in self._serials.items()
        }

    async def refresh_workers(self, name: str, theirs: dict[str, Any]) -> dict[str, Any]:
        """Returns the workers' answers, along with `theirs`, those of real Nannies."""
        workers = self._scheduler.workers
        ours = await self._scheduler.broadcast(
            msg={"op": wire.REFRESH_NANNY_PLUGINS, "about": name},
            workers=[ws.address for ws in workers.values() if wire.TAKES_NANNY_PLUGINS in ws.extra],
            on_error="ignore",  # a worker that is lost meanwhile needs no plugin
        )
        if stale := [address for address, response in ours.items() if response.get("restart")]:
            await self._scheduler.restart_workers(
                stale, on_error="return", stimulus_id=f"nanny-plugin-{name}"
            )
        # Dask files a Nanny's answer under the wrong worker when only some workers have one.
        return ours | {f"nanny {index}": answer for index, answer in enumerate(theirs.values())}

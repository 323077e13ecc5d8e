"""Makes nanny plugins reach the pool's workers, which have no Nanny, as well as real Nannies.

Each new worker fetches them before it registers, and live ones are told to fetch again.
"""

from __future__ import annotations

import secrets
from typing import Any

from elastic_mpi.engine import wire
from elastic_mpi.engine.scheduler.state.pool import PoolState


class NannyPlugins:
    def __init__(self, state: PoolState) -> None:
        self._state = state
        self._scheduler = state.scheduler
        self._serials: dict[str, int] = {}  # A name can be registered again with another plugin.

    def add(self, name: str, plugin: bytes, idempotent: bool) -> bool:
        """Register a plugin. Return False if an earlier one of that name stays instead."""
        if idempotent and name in self._serials:
            return False
        self._scheduler.nanny_plugins[name] = plugin
        self._serials[name] = secrets.randbits(60)  # No successor will repeat this number.
        return True

    def remove(self, name: str) -> None:
        self._serials.pop(name, None)

    def all(self) -> dict[str, tuple[int, bytes]]:
        pickles = self._scheduler.nanny_plugins
        return {name: (serial, pickles[name]) for name, serial in self._serials.items()}

    def restore(self, plugins: dict[str, tuple[int, bytes]]) -> None:
        for name, (serial, pickled) in plugins.items():
            self._serials[name] = serial
            self._scheduler.nanny_plugins[name] = pickled

    def fetch(self, have: dict[str, int]) -> dict[str, tuple[int, bytes | None]]:
        """Return every plugin's serial number, with its pickle unless the asker has that one."""
        return {
            name: (serial, None if have.get(name) == serial else pickled)
            for name, (serial, pickled) in self.all().items()
        }

    async def refresh_workers(self, name: str, of_nannies: dict[str, Any]) -> dict[str, Any]:
        """Have the pool's workers fetch again. Return their answers with those of real Nannies."""
        ours = await self._scheduler.broadcast(
            msg={"op": wire.REFRESH_NANNY_PLUGINS, "about": name},
            workers=[worker.address for worker in self._state.workers if worker.supervisor],
            on_error="ignore",  # A worker that is lost meanwhile needs no plugin.
        )
        if stale := [address for address, response in ours.items() if response.get("restart")]:
            await self._scheduler.restart_workers(
                stale, on_error="return", stimulus_id=f"nanny-plugin-{name}"
            )
        # Dask files a Nanny's answer under the wrong worker when only some workers have one.
        return ours | {f"nanny {n}": answer for n, answer in enumerate(of_nannies.values())}

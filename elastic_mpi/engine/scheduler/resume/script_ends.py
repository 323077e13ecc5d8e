"""Hears of each script's clients as they come, and of the script's own end."""

from __future__ import annotations

from typing import Any

from distributed.comm import Comm

from elastic_mpi.engine import wire
from elastic_mpi.engine.comm.keyed import KeyedListener
from elastic_mpi.engine.scheduler.resume.retention import Retention
from elastic_mpi.engine.scheduler.resume.scripts import Scripts
from elastic_mpi.engine.scheduler.state.handlers import Handler, wrap_handler
from elastic_mpi.engine.scheduler.state.pool import PoolState


class ScriptEnds:
    def __init__(self, state: PoolState, scripts: Scripts, retention: Retention) -> None:
        self._state = state
        self._scripts = scripts
        self._retention = retention
        wrap_handler(state.scheduler, "register-client", self._register_client)
        state.scheduler.handlers[wire.SCRIPT_ENDED] = self._on_script_ended

    def invite(self) -> None:
        """Have scripts tell of their end from now on, if results are to be reused."""
        settings = self._state.settings
        where = {}
        if settings.state_folder and settings.scheduler_file:
            where["state"] = str(settings.state_folder.absolute())
            where["lock"] = str(settings.scheduler_file.absolute())
        for listener in self._state.scheduler.listeners:
            if isinstance(listener, KeyedListener) and settings.resume:
                listener.introduction[wire.RESUMES] = where

    async def _register_client(
        self, _: str, stock: Handler, comm: Comm, client: str, **message: Any
    ) -> Any:
        if not client.startswith(wire.WORKER_CLIENT):
            is_invited = wire.RESUMES in comm.local_info
            process = comm.remote_info.get(wire.SCRIPT) if is_invited else None
            self._scripts.add_client(client, process)
        return await stock(comm, client=client, **message)

    async def _on_script_ended(self, process: str, succeeded: bool) -> str | None:
        text = self._retention.on_script_ended(process, succeeded)
        # The end of the script may also be the end of the coordinator's job.
        await self._state.store.flush()
        return text

"""Hears of each script's clients as they come and go, and of the script's own end."""

from __future__ import annotations

from typing import Any

from distributed import Scheduler
from distributed.comm import Comm

from elastic_mpi.config.settings import Settings
from elastic_mpi.engine import wire
from elastic_mpi.engine.comm.keyed import KeyedListener
from elastic_mpi.engine.scheduler.results.checkpoints import Checkpoints
from elastic_mpi.engine.scheduler.results.keeper import Keeper
from elastic_mpi.engine.scheduler.resume.retention import Retention
from elastic_mpi.store.results.copies import CopyStore


class ScriptEnds:
    def __init__(
        self,
        scheduler: Scheduler,
        store: CopyStore,
        resume: Retention,
        keeper: Keeper,
        checkpoints: Checkpoints,
    ) -> None:
        self._scheduler, self._store, self._resume = scheduler, store, resume
        self._keeper, self._checkpoints = keeper, checkpoints
        self._add_client = scheduler.handlers["register-client"]
        scheduler.handlers["register-client"] = self._client_came
        scheduler.handlers[wire.SCRIPT_ENDED] = self._script_ended

    def invite(self, settings: Settings) -> None:
        """Have scripts tell of their end, from now on."""
        state, file = settings.state_folder, settings.scheduler_file
        where = (
            {"state": str(state.absolute()), "lock": str(file.absolute())} if state and file else {}
        )
        for listener in self._scheduler.listeners:
            if isinstance(listener, KeyedListener) and settings.resume:
                listener.introduction[wire.RESUMES] = where

    async def _client_came(self, comm: Comm, client: str, **rest: Any) -> Any:
        if not client.startswith(wire.WORKER_CLIENT):
            is_invited = wire.RESUMES in comm.local_info
            process = comm.remote_info.get(wire.SCRIPT) if is_invited else None
            self._resume.scripts.connected(client, process)
        return await self._add_client(comm=comm, client=client, **rest)

    async def _script_ended(self, process: str, succeeded: bool) -> str | None:
        in_use = self._checkpoints.saved | self._keeper.copies
        text = self._resume.script_ended(process, succeeded, in_use)
        await self._store.flush()  # the end of the script may be that of the coordinator's job
        return text

"""Hears of each script's clients as they come, and learns from the disk how scripts have ended."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from distributed.comm import Comm

from elastic_mpi.engine import wire
from elastic_mpi.engine.comm.keyed import KeyedListener
from elastic_mpi.engine.scheduler.resume.retention import Retention
from elastic_mpi.engine.scheduler.resume.scripts import Scripts
from elastic_mpi.engine.scheduler.state.handlers import Handler, wrap_handler
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.runtime.disk_threads import ends_within, in_thread
from elastic_mpi.store.results import exit_codes

T = TypeVar("T")

DISK_TIMEOUT = 10.0
NEW_CLIENT_TIMEOUT = 1.0
FIRST_TIDY_AT = 64  # Needless files are looked for at so many, and then whenever they have doubled.
TOPIC = "exit codes"


class ScriptEnds:
    def __init__(self, state: PoolState, scripts: Scripts, retention: Retention) -> None:
        self._state = state
        self._scripts = scripts
        self._retention = retention
        settings = state.settings
        self._folder = settings.state_folder if settings.reuses and state.store.has_disk else None
        self._run_signature: str | None = None
        self._reading: asyncio.Task[None] | None = None
        self._must_read_again = False
        self._tidy_at = FIRST_TIDY_AT
        wrap_handler(state.scheduler, "register-client", self._register_client)
        state.scheduler.handlers[wire.SCRIPT_FAILED] = self._on_script_failed

    async def start(self) -> None:
        """Offer what earlier runs have left, and ask new scripts for their exit codes."""
        await self.catch_up()
        self._retention.offer_leftovers()
        if self._folder is None:
            return
        settings = self._state.settings
        lock = str(settings.scheduler_file.absolute()) if settings.scheduler_file else None
        told = {"state": str(self._folder.absolute()), "lock": lock, "flag": settings.reuse_flag}
        for listener in self._state.scheduler.listeners:
            if isinstance(listener, KeyedListener):
                listener.introduction[wire.RESUMES] = told

    def close(self) -> None:
        if self._reading:
            self._reading.cancel()

    async def _register_client(
        self, _: str, stock: Handler, comm: Comm, client: str, **message: Any
    ) -> Any:
        if not client.startswith(wire.WORKER_CLIENT):
            await self.catch_up(NEW_CLIENT_TIMEOUT)  # The log is to ignore finished results too.
            script = self._scripts.add_client(client, comm.remote_info.get(wire.SCRIPT))
            script.campaign = comm.remote_info.get(wire.CAMPAIGN, "")
        return await stock(comm, client=client, **message)

    async def _on_script_failed(self, process: str) -> str | None:
        text = self._retention.on_script_failed(process)
        # The end of the script may also be the end of the coordinator's job.
        await self._state.store.flush()
        return text

    # Under `elastic-mpi run`

    def await_exit_code(self) -> None:
        """Count all scripts as parts of one run, whatever their own exit codes are."""
        self._run_signature = self._scripts.share_a_signature()

    async def run_succeeded(self) -> None:
        signature = self._run_signature
        if self._folder and signature:
            self._retention.on_scripts_succeeded({signature})
            note = functools.partial(exit_codes.note_success, self._folder, signature)
            await self._wait_for(asyncio.create_task(self._on_disk(note)), DISK_TIMEOUT)

    # Exit codes

    async def catch_up(self, timeout: float = DISK_TIMEOUT) -> None:
        """Learn of each script that has succeeded before this call, unless the disk is too slow."""
        if self._folder is None:
            return
        self._must_read_again = True
        if self._reading is None or self._reading.done():
            self._reading = asyncio.create_task(self._read(self._folder))
        await self._wait_for(self._reading, timeout)

    async def _wait_for(self, work: asyncio.Task[None], timeout: float) -> None:
        if await ends_within(work, timeout):
            work.result()
        elif timeout >= DISK_TIMEOUT:
            self._warn("it does not answer")

    async def _read(self, folder: Path) -> None:
        while self._must_read_again:
            self._must_read_again = False
            found = await self._on_disk(functools.partial(exit_codes.read, folder)) or {}
            self._retention.on_scripts_succeeded({name for name in found if found[name]})
            if len(found) >= self._tidy_at:
                needless = found.keys() - self._retention.signatures_in_use()
                self._tidy_at = FIRST_TIDY_AT + 2 * (len(found) - len(needless))
                self._scripts.succeeded -= needless
                await self._on_disk(functools.partial(exit_codes.forget, folder, needless))

    async def _on_disk(self, call: Callable[[], T]) -> T | None:
        try:
            result = await in_thread(call)
        except OSError as error:
            self._warn(error.strerror or str(error))
            return None
        self._state.log.cleared(TOPIC)
        return result

    def _warn(self, cause: str) -> None:
        self._state.log.warn(
            TOPIC,
            f"The state folder fails to record how scripts have ended ({cause}), so --resume may "
            "reuse the results of one that has succeeded. 'elastic-mpi discard' deletes them.",
        )

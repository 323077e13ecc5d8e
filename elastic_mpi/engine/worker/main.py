"""Makes a rank's Dask worker and runs it until it closes."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import importlib
import os
import socket
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import dask.config
import msgspec
from distributed import Worker
from distributed.comm import CommClosedError
from distributed.core import rpc

from elastic_mpi.code.loading import modules
from elastic_mpi.code.snapshot import Snapshot
from elastic_mpi.code.sources import SourceWatcher
from elastic_mpi.config.settings import Settings
from elastic_mpi.engine import wire
from elastic_mpi.engine.comm import private_http
from elastic_mpi.engine.comm.network import listening, security_for
from elastic_mpi.engine.compat.imports import lasting_imports
from elastic_mpi.engine.compat.probe import works
from elastic_mpi.engine.compat.uses import Patch
from elastic_mpi.engine.import_order import lock_packages_first, register_loop_thread
from elastic_mpi.engine.worker import health
from elastic_mpi.engine.worker.options import adapt_arguments, worker_class_and_options
from elastic_mpi.engine.worker.server import PoolWorker
from elastic_mpi.engine.worker.task_wrapper import RankMemory
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.site.jobs import gpus
from elastic_mpi.site.processes import interpreter, linux
from elastic_mpi.site.processes.environment import LOCAL_RANK

CLOSE_TIMEOUT = 1.0  # It is short, because the coordinator may be frozen or gone.
LOST_WHILE_STARTING = "the worker lost its coordinator while starting"
# In a fork this is the rank's start, because the fork has the rank's imports. Linux rounds it down
# to a tick. One tick is added, as Python takes longer than that to reach any package.
_BEGAN_AT = time.time() - linux.process_age() + 1 / os.sysconf("SC_CLK_TCK")


@dataclass(frozen=True)
class WorkerOrder:
    """A rank's instructions to the worker that it starts."""

    home: wire.Home
    name: str | int
    nthreads: int
    memory: int
    identity: wire.Identity
    # This has a stamp of the values that the script has set in each module.
    set_by_script: Mapping[str, str] | None = None


def import_for_workers() -> None:
    """Import in the rank what each worker that it forks would import for itself."""
    with lasting_imports():
        for route in dask.config.get("distributed.worker.http.routes", ()):
            importlib.import_module(route)
        if works(Patch.FILE_SHUFFLES):
            importlib.import_module("elastic_mpi.engine.worker.shuffling")


def terminate_fraction() -> float:
    """Return the share of its memory limit at which Dask would end a worker, or 0 for none."""
    return float(dask.config.get("distributed.worker.memory.terminate") or 0)


def run_worker(
    settings: Settings,
    order: WorkerOrder,
    shared: RankMemory,
    rank: socket.socket,
    joined: Callable[[str], None],
) -> str:
    """Run the worker, and return why it closed. The rank closes it by shutting its socket."""
    lock_packages_first()
    register_loop_thread()
    sources = SourceWatcher(_BEGAN_AT, order.set_by_script, modules.digest_of)
    if slot := order.identity.slot:
        os.environ.update({LOCAL_RANK: str(slot.local_rank), **slot.gpus.variables()})
    for name, value in dask.config.get("distributed.nanny.environ").items():
        if value is not None:
            os.environ.setdefault(name, str(value))
    # `asyncio.run` would wait at its end for the threads of unfinished tasks.
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    serving = loop.create_task(_serve(settings, order, shared, sources, rank, joined))
    try:
        return loop.run_until_complete(serving)
    finally:
        sources.close()


def make_worker(
    settings: Settings, order: WorkerOrder, shared: RankMemory, sources: SourceWatcher
) -> Any:
    """Make a worker of the user's class, without starting it."""
    cls, options = worker_class_and_options(settings)
    if issubclass(cls, Worker):
        cls = PoolWorker if cls is Worker else type(cls.__name__, (PoolWorker, cls), {})
    arguments = {**_arguments(settings, order), **options}
    if not issubclass(cls, Worker):
        rank_ids = functools.partial(wire.guest_of, order.identity.peer, order.identity.serial)
        arguments.setdefault("startup_information", {wire.GUEST_OF: rank_ids})
        preloads = arguments.get("preload") or dask.config.get("distributed.worker.preload")
        arguments["preload"] = [
            *([preloads] if isinstance(preloads, str) else preloads),
            private_http.__name__,
        ]
    worker = cls(order.home.address, **adapt_arguments(cls, arguments))
    if isinstance(worker, PoolWorker):
        worker.attach(order.home, order.identity, shared, sources)
    return worker


async def _serve(
    settings: Settings,
    order: WorkerOrder,
    shared: RankMemory,
    sources: SourceWatcher,
    rank: socket.socket,
    joined: Callable[[str], None],
) -> str:
    health.start_pulse(shared)
    try:
        await _fetch_script_code(settings, order)
    except OSError:
        return LOST_WHILE_STARTING
    worker = make_worker(settings, order, shared, sources)
    health.report_failed_spills(shared)

    async def run_until_closed() -> None:
        await worker
        # The rank deletes this folder. `local_directory` may be one that others use too.
        made = worker._workdir if isinstance(worker, Worker) else None
        joined(str(made.dir_path) if made else "")
        await worker.finished()

    def on_rank_message() -> None:
        data = b""
        with contextlib.suppress(ConnectionError):
            data = rank.recv(65536)
        if not (data and isinstance(worker, PoolWorker)):
            return dismissed.set()
        worker.move_to(*msgspec.json.decode(data.splitlines()[-1], type=tuple[wire.Home, str]))

    dismissed = asyncio.Event()
    asyncio.get_running_loop().add_reader(rank, on_rank_message)
    running = asyncio.create_task(run_until_closed())
    waiting = asyncio.create_task(dismissed.wait())
    await asyncio.wait([running, waiting], return_when=asyncio.FIRST_COMPLETED)
    asyncio.get_running_loop().remove_reader(rank)
    waiting.cancel()
    if not running.done():
        running.cancel()
        shared.closing = True
        interpreter.flush_files()  # This comes first, as the rest may be cut off.
        reason = {"reason": "dismissed"} if isinstance(worker, Worker) else {}
        await worker.close(timeout=CLOSE_TIMEOUT, **reason)
        return "its rank closed the worker"
    try:
        running.result()
    except Exception as error:
        if isinstance(error.__cause__, ConnectionError) or _is_scheduler_loss(error):
            return LOST_WHILE_STARTING
        raise
    why = getattr(worker, "close_reason", "")
    if "fail-hard" in why or "heartbeat-error" in why:
        raise ElasticMPIError(f"an error inside Dask closed the worker ({why})")
    return f"the worker closed ({why})"


async def _fetch_script_code(settings: Settings, order: WorkerOrder) -> None:
    """Load the version of the user's modules that the coordinator wants this worker to have."""
    modules.is_worker = settings.nanny
    modules.watch()
    arguments = security_for(settings).get_connection_args("worker")
    async with rpc(order.home.address, connection_args=arguments) as scheduler:
        if packed := await scheduler.fetch_code(peer=order.identity.peer):
            modules.switch_to(Snapshot.unpack(packed))


def _is_scheduler_loss(error: Exception) -> bool:
    cause = error.__cause__
    return isinstance(cause, CommClosedError) or wire.RANK_GIVEN_UP in str(cause)


def _arguments(settings: Settings, order: WorkerOrder) -> dict[str, Any]:
    own_gpus = {gpus.RESOURCE: settings.gpus_per_worker} if settings.gpus_per_worker else {}
    arguments = {
        **listening(settings, order.home.address),
        "name": order.name,
        "nthreads": order.nthreads,
        "memory_limit": order.memory,
        "security": security_for(settings),
        "dashboard_address": "127.0.0.1:0",
        "port": settings.worker_port,
        "local_directory": settings.local_directory and str(settings.local_directory),
        "resources": {**own_gpus, **settings.resources} or None,
        "preload": list(settings.preload) or None,
    }
    return {name: value for name, value in arguments.items() if value is not None}

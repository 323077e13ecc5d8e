"""Makes the pool's scheduler from the settings, and starts it."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import os
import pickle
import warnings
from collections.abc import Awaitable, Callable
from typing import Any

import dask.config
from dask.utils import parse_timedelta

from elastic_mpi.config.settings import Settings
from elastic_mpi.config.values import http_endpoints
from elastic_mpi.engine.comm.network import listening, security_for
from elastic_mpi.engine.import_order import register_loop_thread
from elastic_mpi.engine.scheduler.commands.metrics import add_metrics
from elastic_mpi.engine.scheduler.server import PoolScheduler
from elastic_mpi.engine.scheduler.state.pool import Surroundings
from elastic_mpi.errors import ElasticMPIError


def has_dashboard(settings: Settings) -> bool:
    return settings.dashboard and importlib.util.find_spec("bokeh") is not None


def import_for_scheduler(settings: Settings) -> None:
    """Import what a scheduler would as it starts, so that a standby takes over without delay."""
    for route in dask.config.get("distributed.scheduler.http.routes", ()):
        importlib.import_module(route)
    if has_dashboard(settings):
        with contextlib.suppress(ImportError):  # The scheduler will tell of it.
            importlib.import_module("distributed.dashboard.scheduler")


def chosen_worker_ttl() -> float | None:
    """Return Dask's worker-ttl, if the user has set it."""
    name = "distributed.scheduler.worker-ttl"
    ttl = dask.config.get(name, None)
    default = dask.config.get(name, None, config=dask.config.merge(*dask.config.defaults))
    is_chosen = ttl != default or "DASK_DISTRIBUTED__SCHEDULER__WORKER_TTL" in os.environ
    return parse_timedelta(ttl) if ttl and is_chosen else None


async def start_scheduler(
    given: Surroundings, before_closing: Callable[[str], Awaitable[None]]
) -> PoolScheduler:
    register_loop_thread()
    try:
        scheduler = _make_scheduler(given, before_closing)
        await scheduler
    except (OSError, RuntimeError) as error:
        raise ElasticMPIError(f"The scheduler cannot start: {error.__cause__ or error}.") from error
    await scheduler.parts.resume.script_ends.start()
    await scheduler.parts.failover.plugins.restore()
    add_metrics(given.journal)
    given.log.also_warn(functools.partial(_warn_clients, scheduler))
    return scheduler


def _make_scheduler(
    given: Surroundings, before_closing: Callable[[str], Awaitable[None]]
) -> PoolScheduler:
    settings = given.settings
    with warnings.catch_warnings():
        if settings.dashboard_address is None:  # Any port will do, and the log says which.
            warnings.filterwarnings("ignore", "Port 8787 is already in use")
        return PoolScheduler(
            given,
            before_closing,
            **listening(settings),
            port=settings.scheduler_port or 0,
            protocol=settings.protocol,
            security=security_for(settings),
            dashboard=has_dashboard(settings),
            dashboard_address=http_endpoints(settings.dashboard_address or "127.0.0.1:8787"),
            idle_timeout=settings.idle_timeout,
        )


def http_address(scheduler: PoolScheduler) -> tuple[str, int]:
    server: Any = scheduler.http_server
    return server.address, server.port


def _warn_clients(scheduler: PoolScheduler, text: str) -> None:
    scheduler.log_event("warn", {"message": pickle.dumps(f"elastic-mpi: {text}")})

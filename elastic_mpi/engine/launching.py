"""Makes the pool's scheduler from the settings, and speaks to its clients."""

from __future__ import annotations

import importlib.util
import pickle
import warnings
from typing import Any

from elastic_mpi.engine.host import Host
from elastic_mpi.engine.metrics import add_metrics
from elastic_mpi.engine.network import listening, security_for
from elastic_mpi.engine.scheduler import PoolScheduler
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.store.vault import Vault


def has_dashboard(pool: Host) -> bool:
    return pool.settings.dashboard and importlib.util.find_spec("bokeh") is not None


async def start_scheduler(pool: Host, vault: Vault) -> PoolScheduler:
    settings = pool.settings
    with warnings.catch_warnings():
        if settings.dashboard_address is None:  # any port will do, and the log says which
            warnings.filterwarnings("ignore", "Port 8787 is already in use")
        scheduler = PoolScheduler(
            pool,
            vault,
            **listening(settings),
            port=settings.scheduler_port or 0,
            protocol=settings.protocol,
            security=security_for(settings),
            dashboard=has_dashboard(pool),
            dashboard_address=settings.dashboard_address or "127.0.0.1:8787",
            idle_timeout=settings.idle_timeout,
        )
    try:
        await scheduler
    except RuntimeError as error:
        raise ElasticMPIError(f"The scheduler cannot start: {error.__cause__ or error}.") from error
    add_metrics(scheduler, pool.journal)
    return scheduler


def http_address(scheduler: PoolScheduler) -> tuple[str, int]:
    server: Any = scheduler.http_server
    return server.address, server.port


def warn_clients(scheduler: PoolScheduler, text: str) -> None:
    scheduler.log_event("warn", {"message": pickle.dumps(f"elastic-mpi: {text}")})

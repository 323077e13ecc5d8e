"""An MPI-launched, elastic Dask worker pool for preemptible queues.

Importing this package starts no MPI, installs no signal handler and does not import Dask: each
name loads its module on first use.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

from elastic_mpi.errors import ElasticMPIError

__version__ = "0.3.0"

__all__ = [
    "ElasticCluster",
    "ElasticMPIError",
    "WorldTooSmallException",
    "__version__",
    "checkpoint",
    "draining",
    "execute",
    "initialize",
    "local_rank",
    "read_history",
    "read_results",
    "restore",
    "run_program",
    "send_close_signal",
]

_MODULES = {
    "ElasticCluster": "cluster",
    "WorldTooSmallException": "dask_mpi_api",
    "checkpoint": "tasks",
    "draining": "tasks",
    "execute": "dask_mpi_api",
    "initialize": "dask_mpi_api",
    "local_rank": "tasks",
    "read_history": "views.api",
    "read_results": "views.api",
    "restore": "tasks",
    "run_program": "tasks",
    "send_close_signal": "dask_mpi_api",
}

if TYPE_CHECKING:
    from elastic_mpi.cluster import ElasticCluster
    from elastic_mpi.dask_mpi_api import (
        WorldTooSmallException,
        execute,
        initialize,
        send_close_signal,
    )
    from elastic_mpi.tasks import checkpoint, draining, local_rank, restore, run_program
    from elastic_mpi.views.api import read_history, read_results
else:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
        globals()[name] = value
        return value

    def __dir__() -> list[str]:
        return sorted(__all__)

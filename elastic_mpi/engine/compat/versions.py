"""Has Dask compare a new worker's packages with each distinct set, instead of with every worker.

The warning about a mismatch stays the same, and a join takes no longer in a larger pool.
"""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

from distributed import versions

from elastic_mpi.engine.compat import patches
from elastic_mpi.engine.compat.probe import works
from elastic_mpi.engine.compat.uses import Patch

_distinct: dict[str, dict[str, Any]] = {}


def shared(reported: dict[str, Any]) -> dict[str, Any]:
    """Return the same object for all workers that report the same versions."""
    return _distinct.setdefault(repr(reported), reported)


def compare_distinct_versions() -> None:
    if works(Patch.SHARED_VERSIONS):
        patches.for_schedulers.apply(_distinct_comparison)


def _distinct_comparison() -> AbstractContextManager[None]:
    compare: Any = versions.error_message

    def error_message(scheduler: Any, workers: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        distinct = dict(zip(map(id, workers.values()), workers.values(), strict=True))
        return compare(scheduler, distinct, *args, **kwargs)

    return patches.replaced(versions, "error_message", error_message)

"""Dask compares each newcomer's packages with those of every worker, one by one."""

from __future__ import annotations

import functools
from typing import Any

from distributed import versions

from elastic_mpi.engine.compat.probe import works
from elastic_mpi.engine.compat.uses import Patch

_distinct: dict[str, dict[str, Any]] = {}


def shared(reported: dict[str, Any]) -> dict[str, Any]:
    """One object for all workers that report the same."""
    return _distinct.setdefault(repr(reported), reported)


@functools.cache
def compare_distinct_versions() -> None:
    """The warning stays the same, and a join no longer takes longer the larger the pool is."""
    if not works(Patch.SHARED_VERSIONS):
        return
    compare: Any = versions.error_message

    def error_message(scheduler: Any, workers: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        distinct = dict(zip(map(id, workers.values()), workers.values(), strict=True))
        return compare(scheduler, distinct, *args, **kwargs)

    versions.error_message = error_message

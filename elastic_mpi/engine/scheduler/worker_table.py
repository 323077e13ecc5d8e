"""Spares Dask its walks over all workers as one joins or leaves.

For 5,600 joins and 2,800 losses they would take 40 million steps. No hook lies between them and the
rest of those methods, so the table of workers answers them, and only them, with less.
"""

from __future__ import annotations

import inspect
import itertools
import sys
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

from distributed import Scheduler

from elastic_mpi.engine.compat.probe import works
from elastic_mpi.engine.compat.uses import Patch

VERSIONS_COMPARED = 200


def spare_walks_over_workers(scheduler: Scheduler) -> None:
    joining = _code_of(Scheduler.add_worker) if works(Patch.SHARED_VERSIONS) else None
    leaving = _code_of(Scheduler.remove_worker) if works(Patch.BATCHED_DEPARTURES) else None

    class Workers(type(scheduler.workers)):  # type: ignore[misc]
        def __iter__(self) -> Iterator[str]:
            """`PeerNews` tells the others, and forgets the bandwidth to each."""
            return iter(()) if sys._getframe(1).f_code is leaving else super().__iter__()

        def items(self) -> Any:
            """A new worker's packages are compared with the scheduler's, and with these ones'."""
            items = super().items()
            is_for_versions = sys._getframe(1).f_code is joining
            return itertools.islice(items, VERSIONS_COMPARED) if is_for_versions else items

    scheduler.workers.__class__ = Workers


def _code_of(method: Callable[..., Any]) -> CodeType:
    code: CodeType = inspect.unwrap(method).__code__
    return code

"""Probes the installed Dask at start-up, to refuse it, warn of it or do without a patch.

A signature cannot show that Dask still calls a method. `elastic-mpi doctor --dask` shows that, for
all overrides but those of `ElasticCluster`.
"""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Sequence

from elastic_mpi.engine.compat.fit import misfits
from elastic_mpi.engine.compat.releases import NEWEST, OLDEST
from elastic_mpi.engine.compat.uses import ESSENTIAL, FOR_CLUSTER, PATCHES, Patch
from elastic_mpi.errors import ElasticMPIError

FIX = (
    "Upgrade elastic-mpi, or install the newest Dask that it was tested on: "
    f"pip install dask=={NEWEST} distributed=={NEWEST}"
)
CHECK = "Run 'elastic-mpi doctor --dask' to see that it behaves as the pool expects."
# This variable names patches to turn off, so that a benchmark can measure what each one buys.
WITHOUT_VARIABLE = "ELASTIC_MPI_WITHOUT"
MISFITS_SHOWN = 4


def installed() -> str:
    import distributed

    return str(distributed.__version__)


def is_tested() -> bool:
    return _numbers(OLDEST) <= _numbers(installed()) <= _numbers(NEWEST)


def _numbers(version: str) -> list[int]:
    """Return a version's numbers. A development build has more, and so counts as newer."""
    return [int(number) for number in re.findall(r"\d+", version)]


def what_dask_lacks(*, for_cluster: bool = False) -> str | None:
    version = installed()
    if found := misfits(ESSENTIAL) + (misfits(FOR_CLUSTER) if for_cluster else []):
        return f"This elastic-mpi cannot run on distributed {version}, in which {_listed(found)}."
    return None


def require_dask(*, for_cluster: bool = False) -> None:
    """Refuse a Dask that does not fit. Call this before importing the scheduler or worker."""
    if lack := what_dask_lacks(for_cluster=for_cluster):
        raise ElasticMPIError(f"{lack} {FIX}")


def is_turned_off(patch: Patch) -> bool:
    return patch in os.environ.get(WITHOUT_VARIABLE, "").split(",")


@functools.cache
def works(patch: Patch) -> bool:
    """Return whether a patch is turned on and fits the installed Dask."""
    return not is_turned_off(patch) and not misfits(PATCHES[patch])


def dask_warning() -> str | None:
    return f"{text} {CHECK}" if (text := caveat()) else None


def caveat() -> str | None:
    """Return what the user should know of a Dask that `require_dask` accepts."""
    unfit = {patch: found for patch in Patch if (found := misfits(PATCHES[patch]))}
    if is_tested() and not unfit:
        return None
    text = f"distributed {installed()} has all that a pool needs"
    if not is_tested():
        text += f", but this elastic-mpi was tested only on {OLDEST} to {NEWEST}"
    if unfit:
        reasons = ", ".join(f"{patch} ({found[0]})" for patch, found in unfit.items())
        text += f". These optimisations are off, so it may be slower: {reasons}"
    return f"{text}."


def _listed(items: Sequence[str]) -> str:
    more = len(items) - MISFITS_SHOWN
    return ", ".join(items[:MISFITS_SHOWN]) + (f" and {more} more" if more > 0 else "")

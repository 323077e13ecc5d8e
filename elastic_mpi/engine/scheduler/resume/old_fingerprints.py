"""Computes fingerprints as earlier releases did, to find the results that they have kept."""

from __future__ import annotations

import hashlib
import sys
from collections.abc import Callable
from typing import NamedTuple

from distributed.scheduler import TaskState

from elastic_mpi.engine import named_files
from elastic_mpi.engine.packing import pack_task
from elastic_mpi.engine.scheduler.resume import canonical, writers
from elastic_mpi.engine.scheduler.state.barriers import is_barrier

LENGTH = 32
MAX_NAMES = 10_000
_KNOWN_PACKAGES = sys.stdlib_module_names | {"__main__", "dask", "distributed", "elastic_mpi"}


class OldPrint(NamedTuple):
    """An old fingerprint, with what it leaves out about the task and all of its inputs."""

    fingerprint: str
    names: frozenset[bytes] = frozenset()  # These may be the names of files.
    # The functions come from these packages. A script's own packages were not stamped.
    packages: frozenset[str] = frozenset()
    is_ambiguous: bool = False  # The fingerprint does not say which scattered input is which.


def old_print(ts: TaskState, known: Callable[[TaskState], OldPrint | None]) -> OldPrint | None:
    """Return a task's old fingerprint, or None if it must not be reused."""
    inputs = [found for dts in ts.dependencies if (found := known(dts))]
    if ts.run_spec is None or len(inputs) < len(ts.dependencies) or ts.actor or is_barrier(ts):
        return None
    try:
        digest = pack_task(ts.run_spec).digest()
        if writers.are_named_in(canonical.bytes_of(ts.run_spec)):
            return None
    except Exception:  # The task fails with the same error when it is sent.
        return None
    names: set[bytes] = set().union(*(found.names for found in inputs))
    named_files.search([ts.run_spec], lambda name: names.add(name) or True)  # type: ignore[func-returns-value]
    if digest is None or len(names) > MAX_NAMES:
        return None
    text = repr((ts.key, sorted(found.fingerprint for found in inputs)))
    module = getattr(getattr(ts.run_spec, "func", None), "__module__", None) or "__main__"
    packages = {module.partition(".")[0]}.union(*(found.packages for found in inputs))
    scattered = [dts for dts in ts.dependencies if dts.run_spec is None]
    return OldPrint(
        hashlib.sha256(digest + text.encode(errors="backslashreplace")).hexdigest()[:LENGTH],
        frozenset(names),
        frozenset(packages - _KNOWN_PACKAGES),
        len(scattered) > 1 or any(found.is_ambiguous for found in inputs),
    )

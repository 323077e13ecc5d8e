"""The fingerprints of earlier releases, for the results that those have kept."""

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
    """With what it leaves out, for the task and all that it is computed from."""

    fingerprint: str
    names: frozenset[bytes] = frozenset()  # which may be those of files
    packages: frozenset[str] = frozenset()  # of the functions: a script's own were not stamped
    is_ambiguous: bool = False  # it does not say which scattered input is which


def old_print(ts: TaskState, known: Callable[[TaskState], OldPrint | None]) -> OldPrint | None:
    inputs = [found for dts in ts.dependencies if (found := known(dts))]
    if ts.run_spec is None or len(inputs) < len(ts.dependencies) or ts.actor or is_barrier(ts):
        return None
    try:
        digest = pack_task(ts.run_spec).digest()
        if writers.are_named_in(canonical.bytes_of(ts.run_spec)):
            return None
    except Exception:  # the task fails of that when it is sent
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

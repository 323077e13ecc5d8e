"""Has Dask's threads wait for a package before they import a module of it.

Before 3.15, Python lets one thread begin `package.module` while another is still in `package`. The
two can then meet half-made modules, and fail. Each new worker and coordinator runs that risk.
"""

from __future__ import annotations

import contextlib
import importlib
import itertools
import sys
import threading
from typing import Any

_machinery: Any = importlib.import_module("importlib._bootstrap")
_lock: Any = getattr(_machinery, "_ModuleLockManager", None)  # A later Python need not have it.
_this_thread = threading.local()


def lock_packages_first() -> None:
    """Replace Python's import lock for good. Only the pool's own processes may call this."""
    if sys.version_info < (3, 15):
        _machinery._ModuleLockManager = _locks_for


def register_loop_thread() -> None:
    """Count the calling thread, which runs an event loop, among Dask's threads."""
    _this_thread.runs_the_loop = True


def _locks_for(module: str) -> contextlib.ExitStack:
    """Take the locks of a module's unfinished packages, and then its own."""
    with contextlib.ExitStack() as held:
        for package in itertools.accumulate(module.split(".")[:-1], "{}.{}".format):
            if _is_unfinished(package) and _is_dask_thread():
                # Packages that import each other see one half-made, as they always do.
                with contextlib.suppress(_machinery._DeadlockError):
                    held.enter_context(_lock(package))
        held.enter_context(_lock(module))
        return held.pop_all()


def _is_unfinished(package: str) -> bool:
    spec = getattr(sys.modules.get(package), "__spec__", None)
    return package not in sys.modules or getattr(spec, "_initializing", False)


def _is_dask_thread() -> bool:
    """Return whether this is one of Dask's threads.

    Any other thread may be one that the package has started and waits for, and so must not wait for
    the package.
    """
    return hasattr(_this_thread, "runs_the_loop") or "Dask-" in threading.current_thread().name

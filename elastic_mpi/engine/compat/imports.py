"""Imports Dask once for a rank and all the workers that it will fork.

A worker then starts in milliseconds, shares the rank's pages, and costs a shared file system
nothing. This import is lighter than the usual one, so a rank must not import Dask in any other way
first.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import importlib.util
import sys
import traceback
from collections.abc import Iterator
from typing import Any

from elastic_mpi.engine.compat.probe import is_turned_off, works
from elastic_mpi.engine.compat.uses import Patch

_BUFFERS = "distributed.protocol.utils"
_MIN_NUMPY_BYTES = 2**20


def import_dask() -> None:
    """Import Dask without NumPy.

    NumPy starts its BLAS threads as it is imported. A rank must limit their number first, and must
    have none when it forks.
    """
    if "distributed" in sys.modules:
        return
    with lasting_imports():
        if not is_turned_off(Patch.LATE_NUMPY):
            _import_without_numpy()
        importlib.import_module("distributed")


def import_dask_config() -> None:
    """Import the part of Dask that settings are read from, which a rank needs before the rest."""
    with contextlib.suppress(ValueError), lasting_imports():  # The settings report a bad file.
        importlib.import_module("dask.config")


@contextlib.contextmanager
def lasting_imports() -> Iterator[None]:
    """Hide what is imported here from the garbage collector, so that forks share its pages."""
    collecting = gc.isenabled()
    gc.disable()  # An import makes little garbage, and looking for it takes a tenth of the time.
    try:
        yield
    finally:
        gc.freeze()
        if collecting:
            gc.enable()


def _import_without_numpy() -> None:
    blocker = _NumpyBlocker()
    sys.meta_path.insert(0, blocker)
    try:
        importlib.import_module("distributed")
    except ImportError:
        return  # Either this Dask needs NumPy, or the caller's import will say what is wrong.
    finally:
        sys.meta_path.remove(blocker)
    if "numpy" not in sys.modules and importlib.util.find_spec("numpy") and works(Patch.LATE_NUMPY):
        zeroing = sys.modules[_BUFFERS].host_array
        for name, module in list(sys.modules.items()):
            if name.startswith("distributed.") and vars(module).get("host_array") is zeroing:
                module.host_array = _host_array  # type: ignore[attr-defined]


class _NumpyBlocker:
    """An import finder that refuses NumPy to the one module of Dask that imports it eagerly."""

    def find_spec(self, name: str, *_: Any) -> None:
        if name == "numpy":
            importers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
            if _BUFFERS in importers:
                raise ImportError("NumPy is imported on first use")


def _host_array(n: int) -> memoryview:
    """Allocate a buffer as Dask does, but import NumPy only for a large one."""
    if n < _MIN_NUMPY_BYTES:
        return memoryview(bytearray(n))
    import numpy

    return numpy.empty((n,), dtype="u1").data

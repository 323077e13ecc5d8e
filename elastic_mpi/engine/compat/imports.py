"""Imports Dask once for a rank and all the workers that it will fork."""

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
_WORTH_NUMPY = 2**20


def import_dask() -> None:
    """Without NumPy, whose threads must not be forked and should first be told their number."""
    if "distributed" in sys.modules:
        return
    with lasting_imports():
        if not is_turned_off(Patch.LATE_NUMPY):
            _import_without_numpy()
        importlib.import_module("distributed")


def import_dask_config() -> None:
    """The part of Dask that settings are read from, which a rank needs before the rest."""
    with contextlib.suppress(ValueError), lasting_imports():  # the settings report a bad file
        importlib.import_module("dask.config")


@contextlib.contextmanager
def lasting_imports() -> Iterator[None]:
    """The collector never visits what these make, so its pages stay shared with a fork."""
    collecting = gc.isenabled()
    gc.disable()  # an import makes little garbage, and looking for it takes a tenth of the time
    try:
        yield
    finally:
        gc.freeze()
        if collecting:
            gc.enable()


def _import_without_numpy() -> None:
    veto = _NumpyVeto()
    sys.meta_path.insert(0, veto)
    try:
        importlib.import_module("distributed")
    except ImportError:
        return  # this Dask insists on NumPy, or the caller's own import will say what is wrong
    finally:
        sys.meta_path.remove(veto)
    if "numpy" not in sys.modules and importlib.util.find_spec("numpy") and works(Patch.LATE_NUMPY):
        zeroing = sys.modules[_BUFFERS].host_array
        for name, module in list(sys.modules.items()):
            if name.startswith("distributed.") and vars(module).get("host_array") is zeroing:
                module.host_array = _host_array  # type: ignore[attr-defined]


class _NumpyVeto:
    """Refuses NumPy to the one module of Dask that imports it eagerly, to allocate buffers."""

    def find_spec(self, name: str, *_: Any) -> None:
        if name == "numpy":
            importers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
            if _BUFFERS in importers:
                raise ImportError("NumPy is imported on first use")


def _host_array(n: int) -> memoryview:
    if n < _WORTH_NUMPY:
        return memoryview(bytearray(n))
    import numpy

    return numpy.empty((n,), dtype="u1").data

"""Imports Dask once for a rank and all the workers that it will fork."""

from __future__ import annotations

import gc
import importlib
import importlib.util
import sys
from typing import Any

_BUFFERS = "distributed.protocol.utils"
_WORTH_NUMPY = 2**20


def import_dask() -> None:
    """Without NumPy, whose threads must not be forked and should first be told their number."""
    if "distributed" in sys.modules:
        return
    finder = _NumpyVeto()
    sys.meta_path.insert(0, finder)
    collecting = gc.isenabled()
    gc.disable()  # an import makes little garbage, and looking for it takes a tenth of the time
    try:
        importlib.import_module("distributed")
    finally:
        sys.meta_path.remove(finder)
        gc.freeze()
        if collecting:
            gc.enable()
    if "numpy" not in sys.modules and importlib.util.find_spec("numpy"):
        zeroing = sys.modules[_BUFFERS].host_array
        for name, module in list(sys.modules.items()):
            if name.startswith("distributed.") and vars(module).get("host_array") is zeroing:
                module.host_array = _host_array  # type: ignore[attr-defined]


class _NumpyVeto:
    """Refuses NumPy to the one module of Dask that imports it eagerly, to allocate buffers."""

    def find_spec(self, name: str, *_: Any) -> None:
        buffers = sys.modules.get(_BUFFERS)
        if name == "numpy" and buffers and not hasattr(buffers, "host_array"):
            raise ImportError("NumPy is imported on first use")


def _host_array(n: int) -> memoryview:
    if n < _WORTH_NUMPY:
        return memoryview(bytearray(n))
    import numpy

    return numpy.empty((n,), dtype="u1").data

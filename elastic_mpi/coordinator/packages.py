"""Lets the preferred standby import the coordinator's packages while it has time.

To read a graph of dataframes, a successor would otherwise spend a second or more on imports, with
every worker waiting. The user's own modules are left out, as they may yet be edited.
"""

from __future__ import annotations

import functools
import importlib
import logging
import sys
import time
from collections.abc import Iterable

from elastic_mpi.code.stamps import file_of, is_installed

logger = logging.getLogger(__name__)

_tried: set[str] = set()


def loaded() -> list[str]:
    return _loaded(len(sys.modules))


@functools.lru_cache(1)
def _loaded(_count: int) -> list[str]:
    """List the top-level packages, and Dask's collections, which `dask` does not import.

    The number of modules serves as the key of the cache.
    """
    return [
        name
        for name, module in sys.modules.copy().items()
        if name.removeprefix("dask.").isidentifier() and not name.startswith("_")
        if is_installed(file_of(module) or "")
    ]


def load_some(names: Iterable[str], seconds: float) -> None:
    """Import those of the packages that are new, but begin no import after `seconds`."""
    deadline = time.monotonic() + seconds
    for name in names:
        if name not in _tried and time.monotonic() < deadline:
            _tried.add(name)
            try:
                importlib.import_module(name)
            except Exception as error:  # A graph that needs the package will report this.
                logger.debug("This standby cannot import %s: %r", name, error)

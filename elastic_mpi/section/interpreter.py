"""Settings that Python reads only as it starts, and that forked workers therefore inherit."""

import os
import sys

# The values that Dask's Nanny gives its workers. Bags group by hash(), so one seed must
# hold across the pool, stock workers included.
_AT_START = {"PYTHONHASHSEED": "6640", "MALLOC_TRIM_THRESHOLD_": "65536"}


def restart_if_needed() -> None:
    """Replace this process with one that has the settings. The user's own values win."""
    missing = {name: value for name, value in _AT_START.items() if name not in os.environ}
    if missing:
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | missing)

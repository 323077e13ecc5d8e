"""Settings of the Python process that a Nanny would give, and that forked workers inherit."""

import contextlib
import ctypes
import os
import site
import sys

# The Nanny's value. Bags group by hash(), so one seed must hold across the pool.
HASH_SEED = "6640"
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def restart_if_needed() -> None:
    """Python reads its hash seed only as it starts. The user's own value wins."""
    if "PYTHONHASHSEED" not in os.environ:
        environment = os.environ | {"PYTHONHASHSEED": HASH_SEED}
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)


def import_from_start_folder() -> None:
    """As a script there would, but so that a stray `random.py` does not hide Python's own."""
    if sys.flags.safe_path:
        return
    with contextlib.suppress(FileNotFoundError):  # it has been removed
        if (folder := os.getcwd()) not in sys.path:
            installed = {*site.getsitepackages(), site.getusersitepackages()}
            places = (place for place, entry in enumerate(sys.path) if entry in installed)
            sys.path.insert(next(places, len(sys.path)), folder)


def tune_malloc() -> None:
    """Give freed memory back to the system, but not the 256 KiB that msgpack takes per message.

    Under the Nanny's lower thresholds each message maps and unmaps that buffer.
    """
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)  # glibc's
    if mallopt and not any(
        name.startswith("MALLOC_") and name.endswith("_") for name in os.environ
    ):
        mallopt(_M_MMAP_THRESHOLD, 320 * 1024)
        mallopt(_M_TRIM_THRESHOLD, 1024 * 1024)

"""Sets up the Python process as a Nanny would, extends its path, and flushes its open files."""

import contextlib
import ctypes
import gc
import io
import os
import site
import sys

from elastic_mpi.site.processes import linux

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def import_from_start_folder() -> None:
    """Put the working folder on `sys.path`, where a stray `random.py` cannot hide Python's own."""
    if sys.flags.safe_path:
        return
    with contextlib.suppress(FileNotFoundError):  # The folder has been removed.
        folder = os.getcwd()
        if folder not in sys.path:
            installed = {*site.getsitepackages(), site.getusersitepackages()}
            places = (place for place, entry in enumerate(sys.path) if entry in installed)
            sys.path.insert(next(places, len(sys.path)), folder)


def tune_malloc() -> None:
    """Give freed memory back to the system, but not the 256 KiB that msgpack takes per message.

    Under the Nanny's lower thresholds each message maps and unmaps that buffer.
    """
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)  # Only glibc has it.
    is_chosen = any(name.startswith("MALLOC_") and name.endswith("_") for name in os.environ)
    if mallopt and not is_chosen:
        mallopt(_M_MMAP_THRESHOLD, 320 * 1024)
        mallopt(_M_TRIM_THRESHOLD, 1024 * 1024)


def flush_files() -> None:
    """Flush all open files, in Python and in C."""
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, io.IOBase)}
    files = [file for file in objects if type(file) in kinds]
    for file in files:
        try:
            if not file.closed and file.writable():
                file.flush()
        except OSError as error:
            print(f"elastic-mpi: A closing worker cannot flush {file!r}: {error}", file=sys.stderr)
        except Exception:  # It is detached, or only half made.
            continue
    ctypes.CDLL(None).fflush(None)
    linux.flush_output()  # This comes last, as the log may be stalled.

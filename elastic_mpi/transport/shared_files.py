"""Opens and dates files that another host has made."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import BinaryIO

from elastic_mpi.runtime.atomic import file_time_beside


def age_of(path: Path) -> float:
    """Return the seconds since a file was written, by the clock of its file system."""
    with open_afresh(path) as file:  # Opening makes NFS ask for the present attributes.
        written_at = os.fstat(file.fileno()).st_mtime
    return max(0.0, file_time_beside(path) - written_at)


def open_afresh(path: Path) -> BinaryIO:
    """Open a file for reading, past the cache of missing names.

    NFS remembers for up to a minute that a name was missing, unless its folder is opened.
    """
    try:
        return path.open("rb")
    except FileNotFoundError:
        for folder in path.parents:  # The missing name may be a folder's.
            with contextlib.suppress(OSError):
                os.close(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
                break
    return path.open("rb")

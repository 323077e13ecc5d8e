"""Opens a file that another host may just have made."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import BinaryIO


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

"""Carries a rank's failure to `launch` past a launcher that would hide it.

Open MPI 4 exits with 0, whatever its ranks did, once it is told to let them outlive each other.
"""

from __future__ import annotations

import contextlib
import os

VARIABLE = "ELASTIC_MPI_EXIT_FILE"


def note_exit(code: int) -> None:
    """Record a rank's exit code, if it is a failure and `launch` has asked for it."""
    if code and (path := os.environ.get(VARIABLE)):
        # The file is on the launcher's node. A rank on another has nowhere to write.
        with contextlib.suppress(OSError), open(path, "r+") as file:
            file.write(f"{code:3}")

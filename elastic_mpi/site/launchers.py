"""Telling MPI launchers apart. They share names, but few flags."""

from __future__ import annotations

import os
import re
import subprocess
from enum import Enum, auto


class Launcher(Enum):
    OPEN_MPI_4 = auto()
    OPEN_MPI_5 = auto()
    HYDRA = auto()  # MPICH and its descendants
    SRUN = auto()
    UNKNOWN = auto()


def identify(program: str) -> Launcher:
    name = os.path.basename(program)
    if name == "srun":
        return Launcher.SRUN
    if not name.startswith(("mpirun", "mpiexec", "orterun", "prterun")):
        return Launcher.UNKNOWN  # a site's wrapper might take --version for a program to launch
    answer = version_of(program)
    if match := re.search(r"\((?:Open MPI|OpenRTE)\) (\d+)", answer):
        return Launcher.OPEN_MPI_5 if int(match[1]) >= 5 else Launcher.OPEN_MPI_4
    if "PRRTE" in answer:
        return Launcher.OPEN_MPI_5
    return Launcher.HYDRA if re.search(r"HYDRA|Intel\(R\) MPI", answer) else Launcher.UNKNOWN


def version_of(program: str) -> str:
    """All that it prints for --version, or nothing if it cannot be asked."""
    try:
        done = subprocess.run(
            [program, "--version"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=60,
        )
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return done.stdout + done.stderr

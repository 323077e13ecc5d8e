"""Tells MPI launchers apart. They share names, but few flags."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
from enum import Enum, auto
from pathlib import Path

from elastic_mpi.errors import ElasticMPIError

# In a step of fewer nodes than the site's TreeWidth, Slurm's usual PMIx barrier does not wait for
# the other nodes. A rank of Open MPI 5 then crashes if a message reaches it inside MPI_Init.
SRUN_DEFAULTS = {"SLURM_PMIX_FENCE": "ring"}


class Launcher(Enum):
    """The kinds of launcher that need different flags."""

    OPEN_MPI_4 = auto()
    OPEN_MPI_5 = auto()
    HYDRA = auto()  # This is the launcher of MPICH and its descendants.
    SRUN = auto()
    UNKNOWN = auto()


def find_mpirun() -> str:
    """Find mpirun. The one beside this Python comes first, as mpi4py's library came with it."""
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])
    if found := shutil.which("mpirun", path=path) or shutil.which("mpiexec", path=path):
        return found
    if _is_a_cray():
        raise ElasticMPIError(
            "mpirun is not on the PATH, as a Cray starts ranks only in a job, with srun or the "
            "mpiexec of the module cray-pals. Give --sbatch a job script."
        )
    raise ElasticMPIError(f"mpirun is not on the PATH. {how_to_get_mpi()}")


def how_to_get_mpi() -> str:
    if _is_a_cray():  # There, pip's MPI would load, and then fail under the site's launcher.
        return (
            "On a Cray, run `module load cray-mpich-abi`, and put $CRAY_LD_LIBRARY_PATH in front "
            "of LD_LIBRARY_PATH."
        )
    return "Load your site's MPI module. On a machine with no MPI, run `pip install mpich`."


def _is_a_cray() -> bool:
    return bool({"CRAY_MPICH_DIR", "CRAYPE_VERSION"} & os.environ.keys())


def shielded_daemons(kind: Launcher) -> dict[str, str]:
    """Return the variables that keep Slurm's warnings from Open MPI's daemons.

    The daemons are a job step, and would kill their ranks at the first warning.
    """
    project, daemon = ("PRTE", "prted") if kind is Launcher.OPEN_MPI_5 else ("OMPI", "orted")
    shield = [sys.executable, "-IS", str(Path(__file__).with_name("shield.py"))]
    if any(" " in word for word in shield):  # Open MPI splits at spaces, and knows no quotes.
        shield = ["env", "--block-signal=TERM,USR1,USR2"]
    return {f"{project}_MCA_{daemon.removesuffix('d')}_launch_agent": " ".join([*shield, daemon])}


def identify(program: str) -> Launcher:
    name = os.path.basename(program)
    if name == "srun":
        return Launcher.SRUN
    if not name.startswith(("mpirun", "mpiexec", "orterun", "prterun")):
        return Launcher.UNKNOWN  # A site's wrapper might take --version for a program to launch.
    answer = version_of(program)
    if match := re.search(r"\((?:Open MPI|OpenRTE)\) (\d+)", answer):
        return Launcher.OPEN_MPI_5 if int(match[1]) >= 5 else Launcher.OPEN_MPI_4
    if "PRRTE" in answer:
        return Launcher.OPEN_MPI_5
    return Launcher.HYDRA if re.search(r"HYDRA|Intel\(R\) MPI", answer) else Launcher.UNKNOWN


def version_of(program: str) -> str:
    """Return all that a program prints for --version, or nothing if it cannot be asked."""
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

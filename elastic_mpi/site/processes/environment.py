"""Decides which environment variables tasks and nested launchers see."""

from __future__ import annotations

import re
from collections.abc import Mapping

# With this, `doctor --sbatch` names its own scheduler file, which wins over a section's flags.
TRIAL_FILE = "ELASTIC_MPI_TRIAL_FILE"
# The section notes the file that it was given in this one.
TRIAL_INSTEAD_OF = "ELASTIC_MPI_TRIAL_INSTEAD_OF"

LOCAL_RANK = "ELASTIC_MPI_LOCAL_RANK"
# These are the launchers' names for it. Those of mpirun come first, as in a Slurm job its ranks
# inherit Slurm's too.
LOCAL_RANKS = (
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",
    "PALS_LOCAL_RANKID",
    "FLUX_TASK_LOCAL_ID",
    "SLURM_LOCALID",
)

# These say how to reach Slurm. Its other variables describe one job.
SLURM_SETTINGS = (
    "SLURM_CONF",
    "SLURM_CONF_SERVER",
    "SLURM_CLUSTERS",
    "SLURM_JWT",
)

# With these, a task that imports mpi4py or calls mpirun would take itself for the rank.
_STEP_PREFIXES = ("PMI", "PALS_", "FLUX_JOB_", "FLUX_TASK", "FLUX_PMI", "FLUX_KVS_NAMESPACE")
_MPIRUN_PREFIXES = ("OMPI_", "ORTE_", "PRTE_", "HYDI_", "HYDRA_", "MPI_LOCAL", "I_MPI_HYDRA")
_HARMLESS = re.compile(
    r"""
    OMPI_ALLOW_RUN_AS_ROOT.* | OMPI_(MPI)?(CC|CXX|FC|F77|F90|[A-Z]*FLAGS|LIBS)
    | OMPI_MCA_(btl|pml|btl_sm_backing_directory|plm_rsh_agent) | .*if_include
    | HYDRA_(IFACE|LAUNCHER|LAUNCHER_EXEC) | FLUX_JOB_TMPDIR
    | SLURM_(ARRAY_.*|SUBMIT_.*|CLUSTER_NAME|CPUS_PER_TASK|RESTART_COUNT|TMPDIR|TIME_FORMAT)
    | SLURM_JOB_(ID|ACCOUNT|NAME|PARTITION|QOS|RESERVATION|USER|START_TIME|END_TIME)
    | SLURM_(GPUS_ON_NODE|JOB_GPUS|STEP_GPUS|PMIX_FENCE)
    """,
    re.VERBOSE,
)
_OF_A_JOB = re.compile(
    r"""
    (SLURMD?|SRUN|PBS|LSB|LSF|SGE|FLUX|COBALT|_CONDOR|PALS|PMIX?|OMPI|HYDRA|ELASTIC_MPI|DASK
        |SSH|XDG|DBUS|BASH)_.*
    | MPI_LOCAL.* | JOB_(ID|NAME|SCRIPT) | NSLOTS | NCPUS | PE_HOSTFILE | .*_VISIBLE_DEVICES
    | .*TMPDIR | TMP | (OLD)?PWD | HOST(NAME)? | DISPLAY | TERM | TMUX.* | STY | SHLVL
    | COLUMNS | LINES | KRB5CCNAME | _
    """,
    re.VERBOSE,
)
THREAD_COUNTS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


def is_job_variable(name: str) -> bool:
    """Return whether a variable describes a job or a login, and so differs in every run."""
    return _OF_A_JOB.fullmatch(name) is not None


def launcher_variables(environ: Mapping[str, str]) -> list[str]:
    """Return the names of the variables that describe this rank to its launcher and to MPI."""
    return _named(environ, (*_STEP_PREFIXES, *_MPIRUN_PREFIXES, "SLURM_"))


def outer_launcher_variables(environ: Mapping[str, str]) -> list[str]:
    """Return the variables that would stop a new mpirun. Even a shell's job step may have some."""
    if is_under_mpirun(environ):
        return _named(environ, (*_STEP_PREFIXES, *_MPIRUN_PREFIXES))
    is_a_rank = {"PMI_RANK", "PMIX_RANK", "FLUX_TASK_RANK"} & environ.keys()
    named = _named(environ, _STEP_PREFIXES) if is_a_rank else []
    return [name for name in named if not name.startswith("PMIX_MCA_")]


def _named(environ: Mapping[str, str], prefixes: tuple[str, ...]) -> list[str]:
    found = (name for name in environ if name.startswith(prefixes))
    kept = (*LOCAL_RANKS, *SLURM_SETTINGS)
    return [name for name in found if name not in kept and not _HARMLESS.fullmatch(name)]


def is_under_mpirun(environ: Mapping[str, str]) -> bool:
    return "OMPI_COMM_WORLD_RANK" in environ or "MPI_LOCALRANKID" in environ


def srun_mpi(environ: Mapping[str, str]) -> str | None:
    """Return how srun has connected this rank to the others, or None if srun did not start it."""
    if is_under_mpirun(environ) or "SLURM_STEP_ID" not in environ:
        return None
    return "pmix" if "PMIX_RANK" in environ else "pmi2" if "PMI_FD" in environ else ""


def chosen_threads(environ: Mapping[str, str]) -> str | None:
    """Return the user's OMP_NUM_THREADS. PBS sets it to NCPUS in every job, which is no choice."""
    count = environ.get("OMP_NUM_THREADS") or None
    return None if "PBS_JOBID" in environ and count == environ.get("NCPUS") else count


def blas_threads(environ: Mapping[str, str], *, cpus: int, nthreads: int) -> dict[str, str]:
    """Give each of the worker's threads an equal part of its CPUs, unless the user has chosen."""
    chosen = chosen_threads(environ)
    count = chosen or str(max(1, cpus // nthreads))
    unset = (name for name in THREAD_COUNTS if name not in environ)
    return dict.fromkeys([*unset, "OMP_NUM_THREADS"], count)

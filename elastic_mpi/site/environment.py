"""The environment variables that tasks see."""

from __future__ import annotations

from collections.abc import Mapping

LOCAL_RANK = "ELASTIC_MPI_LOCAL_RANK"
# What launchers call it. mpirun's come first, as in a Slurm job its ranks inherit Slurm's too.
LOCAL_RANKS = (
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",
    "PALS_LOCAL_RANKID",
    "SLURM_LOCALID",
)

# With these, a task that imports mpi4py or calls mpirun would take itself for the rank.
_LAUNCHERS = (
    "PMI",
    "OMPI_",
    "ORTE_",
    "PRTE_",
    "HYDI_",
    "HYDRA_",
    "MPI_LOCAL",
    "SLURM_",
    "I_MPI_HYDRA",
)
_HARMLESS = frozenset(
    {"OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "SLURM_CONF"}
    | {"SLURM_ARRAY_JOB_ID", "SLURM_ARRAY_TASK_ID", "SLURM_CLUSTER_NAME", "SLURM_CPUS_PER_TASK"}
    | {"SLURM_JOB_ACCOUNT", "SLURM_JOB_NAME", "SLURM_JOB_PARTITION"}
    | {"SLURM_JOB_ID", "SLURM_RESTART_COUNT", "SLURM_SUBMIT_DIR", "SLURM_TMPDIR"}
    | {"OMPI_MCA_btl", "OMPI_MCA_pml", "OMPI_MCA_btl_sm_backing_directory"}
    | {"HYDRA_IFACE", "HYDRA_LAUNCHER", "HYDRA_LAUNCHER_EXEC", "OMPI_MCA_plm_rsh_agent"}
    | {*LOCAL_RANKS}
)
THREAD_COUNTS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


def of_the_launcher(environ: Mapping[str, str]) -> list[str]:
    return [
        name
        for name in environ
        if name.startswith(_LAUNCHERS) and name not in _HARMLESS and not name.endswith("if_include")
    ]


def is_under_mpirun(environ: Mapping[str, str]) -> bool:
    return "OMPI_COMM_WORLD_RANK" in environ or "MPI_LOCALRANKID" in environ


def srun_mpi(environ: Mapping[str, str]) -> str | None:
    """How srun has connected this rank to the others. None if it is not srun's."""
    if is_under_mpirun(environ) or "SLURM_STEP_ID" not in environ:
        return None
    return "pmix" if "PMIX_RANK" in environ else "pmi2" if "PMI_FD" in environ else ""


def blas_threads(environ: Mapping[str, str], *, cpus: int, nthreads: int) -> dict[str, str]:
    """Each of the worker's threads gets an equal part of its CPUs, unless the user has chosen."""
    count = environ.get("OMP_NUM_THREADS") or str(max(1, cpus // nthreads))
    return {name: count for name in THREAD_COUNTS if name not in environ}

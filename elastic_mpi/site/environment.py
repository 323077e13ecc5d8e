"""The environment variables that tasks see."""

from __future__ import annotations

from collections.abc import Mapping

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
    | {"SLURM_JOB_ACCOUNT", "SLURM_JOB_NAME", "SLURM_JOB_PARTITION", "SLURM_LOCALID"}
    | {"SLURM_JOB_ID", "SLURM_RESTART_COUNT", "SLURM_SUBMIT_DIR", "SLURM_TMPDIR"}
    | {"OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_MCA_btl", "OMPI_MCA_pml"}
    | {"OMPI_MCA_btl_sm_backing_directory"}
)
_BLAS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


def of_the_launcher(environ: Mapping[str, str]) -> list[str]:
    return [
        name
        for name in environ
        if name.startswith(_LAUNCHERS) and name not in _HARMLESS and not name.endswith("if_include")
    ]


def blas_threads(environ: Mapping[str, str], *, cpus: int, nthreads: int) -> dict[str, str]:
    """Each of the worker's threads gets an equal part of its CPUs, unless the user has chosen."""
    count = environ.get("OMP_NUM_THREADS") or str(max(1, cpus // nthreads))
    return {name: count for name in _BLAS if name not in environ}

"""What a new section inherits from the coordinator that starts it, and what it must not."""

from __future__ import annotations

from collections.abc import Mapping

from elastic_mpi.config.settings import DEFINITIONS, For, Settings, settings_for
from elastic_mpi.site.environment import LOCAL_RANK, LOCAL_RANKS, of_the_launcher

# These say how to reach Slurm. The other SLURM_ variables of a job describe that job.
_SLURM_SETTINGS = (
    "SLURM_CONF",
    "SLURM_CONF_SERVER",
    "SLURM_CLUSTERS",
    "SLURM_JWT",
    "SLURM_MPI_TYPE",
)
_RANKS = {"PMI_RANK", "PMIX_RANK"}
_JOB_VARIABLES = ("SLURM_", "SLURMD_", "SRUN_CPUS_PER_TASK", "TMPDIR")


def without_own_job(environment: Mapping[str, str]) -> dict[str, str]:
    """Inherited, a job's memory, binding and task counts break the srun of another job."""
    of_a_job = _JOB_VARIABLES if "SLURM_JOB_ID" in environment else ()
    dropped = ("ELASTIC_MPI_LAUNCHED", LOCAL_RANK, *LOCAL_RANKS, *of_a_job)
    # A coordinator that was a standby has a rank's variables, with which mpirun would not start.
    of_a_rank = of_the_launcher(environment) if _RANKS & environment.keys() else ()
    return {
        name: value
        for name, value in environment.items()
        if name in _SLURM_SETTINGS or not (name.startswith(dropped) or name in of_a_rank)
    }


def section_variables(settings: Settings) -> dict[str, str]:
    """The settings as defaults for a job script, over which its own flags win."""
    variables = {"DASK_ELASTIC_MPI__SCHEDULER": "False"}
    for name in settings_for(For.WORKER):
        value, definition = getattr(settings, name), DEFINITIONS[name]
        if value != definition.default:
            written = list(value) if name == "preload" else definition.kind.write(value)
            variables[f"DASK_ELASTIC_MPI__{name.upper()}"] = repr(written)  # Dask evaluates it
    return variables


def client_variables(settings: Settings, address: str) -> dict[str, str]:
    """With these a bare `Client()`, and any elastic-mpi command, finds the pool."""
    values = {
        "DASK_SCHEDULER_ADDRESS": address,
        "DASK_ELASTIC_MPI__SCHEDULER_FILE": settings.scheduler_file,
        "DASK_DISTRIBUTED__COMM__TLS__CA_FILE": settings.tls_ca_file,
        "DASK_DISTRIBUTED__COMM__TLS__CLIENT__CERT": settings.tls_cert,
        "DASK_DISTRIBUTED__COMM__TLS__CLIENT__KEY": settings.tls_key,
    }
    return {name: str(value) for name, value in values.items() if value}

"""Chooses the environment variables that a coordinator passes to its sections and scripts."""

from __future__ import annotations

from collections.abc import Mapping

from elastic_mpi.config.settings import DEFINITIONS, For, Settings, settings_for
from elastic_mpi.config.values import as_text
from elastic_mpi.site.processes.environment import (
    LOCAL_RANK,
    LOCAL_RANKS,
    SLURM_SETTINGS,
    outer_launcher_variables,
)

_JOB_VARIABLES = ("SLURM_", "SLURMD_", "SRUN_CPUS_PER_TASK", "TMPDIR")
OUR_VARIABLES = ("ELASTIC_MPI_", "DASK_ELASTIC_MPI__")


def without_own_job(environment: Mapping[str, str]) -> dict[str, str]:
    """Remove the variables that describe this process's own job and launcher.

    One job's memory, binding and task counts would break the srun of another.
    """
    of_a_job = _JOB_VARIABLES if "SLURM_JOB_ID" in environment else ()
    dropped = ("ELASTIC_MPI_LAUNCHED", LOCAL_RANK, *LOCAL_RANKS, *of_a_job)
    of_a_rank = outer_launcher_variables(environment)
    # srun exports a step's MPI plugin. That suits new sections only if the step is a section.
    is_a_guess = "SLURM_STEP_ID" in environment and "ELASTIC_MPI_LAUNCHED" not in environment
    keeps_plugin = not is_a_guess and environment.get("SLURM_MPI_TYPE") != "none"
    kept = (*SLURM_SETTINGS, *["SLURM_MPI_TYPE"] * keeps_plugin)
    return {
        name: value
        for name, value in environment.items()
        if name in kept or not (name.startswith(dropped) or name in of_a_rank)
    }


def section_variables(settings: Settings) -> dict[str, str]:
    """Turn the settings into defaults for a job script. The script's own flags override them."""
    variables = {"DASK_ELASTIC_MPI__SCHEDULER": "False"}
    for name in settings_for(For.WORKER):
        value = getattr(settings, name)
        definition = DEFINITIONS[name]
        if value != definition.default:
            written = as_text(definition.kind, value)
            variables[f"DASK_ELASTIC_MPI__{name.upper()}"] = repr(written)  # Dask evaluates it.
    return variables


def client_variables(settings: Settings, address: str) -> dict[str, str]:
    """Return the variables that lead a bare `Client()` or an elastic-mpi command to the pool."""
    values = {
        "DASK_SCHEDULER_ADDRESS": address,
        "DASK_ELASTIC_MPI__SCHEDULER_FILE": settings.scheduler_file,
        "DASK_DISTRIBUTED__COMM__TLS__CA_FILE": settings.tls_ca_file,
        "DASK_DISTRIBUTED__COMM__TLS__CLIENT__CERT": settings.tls_cert,
        "DASK_DISTRIBUTED__COMM__TLS__CLIENT__KEY": settings.tls_key,
    }
    return {name: str(value) for name, value in values.items() if value}

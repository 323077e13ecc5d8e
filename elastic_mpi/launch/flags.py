"""Adapts a launcher's command and environment for `launch`. The user's own choices win."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import pairwise

from elastic_mpi.site.mpi.launchers import SRUN_DEFAULTS, Launcher, shielded_daemons
from elastic_mpi.site.processes.environment import outer_launcher_variables

Additions = tuple[list[str], dict[str, str]]

_OPEN_MPI_BINDING = ("bind-to", "cpu-set", "cpu-list", "rankfile", "rf", "cpus-per-")
_OPEN_MPI_BINDING_SETTINGS = ("binding_policy", "default_binding", ":pe=", ":pe-list=")


def adapt(
    kind: Launcher, command: Sequence[str], environment: Mapping[str, str]
) -> tuple[list[str], dict[str, str]]:
    """Return the command and the environment with which to run the launcher."""
    flags: list[str] = []
    defaults: dict[str, str] = {}
    if kind in (Launcher.OPEN_MPI_4, Launcher.OPEN_MPI_5):
        flags, defaults = _open_mpi(kind, command, environment)
    elif kind is Launcher.SRUN:
        flags, defaults = _srun(command, environment)
    if kind is not Launcher.SRUN and "SLURM_JOB_ID" in environment:
        defaults["SLURM_OVERLAP"] = "1"  # The launcher's own srun must not wait for the sentinel.
    adapted = {**defaults, **environment, "ELASTIC_MPI_LAUNCHED": "1"}
    for name in outer_launcher_variables(environment):
        del adapted[name]
    if kind is Launcher.HYDRA and "SLURM_JOB_ID" in environment:
        adapted["SLURM_MPI_TYPE"] = "none"  # Its own srun must not give the ranks a second PMI.
    # Otherwise sbatch's --export would also strip what the script has set.
    if "SLURM_EXPORT_ENV" in adapted:
        adapted["SLURM_EXPORT_ENV"] = "ALL"
    return [command[0], *flags, *command[1:]], adapted


def _open_mpi(kind: Launcher, command: Sequence[str], environment: Mapping[str, str]) -> Additions:
    flags = []
    defaults = {}
    said = " ".join([*command, *environment]).lower()
    # Bound to one core, as by default, a rank would have one core's worth of threads.
    if not _has(command, *_OPEN_MPI_BINDING) and not any(
        setting in said for setting in _OPEN_MPI_BINDING_SETTINGS
    ):
        flags += ["--bind-to", "none"]
    # With this flag, one rank's death spares the rest. MPICH's launcher has no such flag.
    if not _has(command, "runtime-options", "enable-recovery"):
        recent = kind is Launcher.OPEN_MPI_5
        flags += ["--runtime-options", "recoverable"] if recent else ["--enable-recovery"]
    if "SLURM_JOB_ID" in environment:
        defaults = shielded_daemons(kind)
    return flags, defaults


def _srun(command: Sequence[str], environment: Mapping[str, str]) -> Additions:
    defaults = {"SLURM_KILL_BAD_EXIT": "0", "SLURM_WAIT": "0"}  # A site may have other defaults.
    defaults |= SRUN_DEFAULTS
    cpus = environment.get("SLURM_CPUS_PER_TASK")
    if cpus:
        defaults["SRUN_CPUS_PER_TASK"] = cpus  # Slurm 22.05 stopped passing it on.
    placed = cpus or "SLURM_CPU_BIND" in environment or _has(command, "cpu-bind", "cpus-per-task")
    placed = placed or any(word.startswith("-c") for word in command)
    return ["--cpu-bind=none"] if _is_multithreaded(command) and not placed else [], defaults


def _is_multithreaded(command: Sequence[str]) -> bool:
    words = [part for word in command for part in word.split("=", 1)]
    return any(flag == "--nthreads" and value != "1" for flag, value in pairwise(words))


def _has(command: Sequence[str], *flags: str) -> bool:
    return any(word.startswith("-") and word.lstrip("-").startswith(flags) for word in command)

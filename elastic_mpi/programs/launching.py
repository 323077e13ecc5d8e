"""Builds the launcher's command that starts a program on the ranks of a task, and no others."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence

import psutil

from elastic_mpi.core.pool.slots import Slot
from elastic_mpi.engine.worker import subprocesses
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.site.mpi.launchers import (
    SRUN_DEFAULTS,
    Launcher,
    find_mpirun,
    identify,
    shielded_daemons,
)
from elastic_mpi.site.processes import environment, linux

_OPEN_MPI = (Launcher.OPEN_MPI_4, Launcher.OPEN_MPI_5)


@functools.cache
def choose(named: str | None, started_by_srun: bool) -> tuple[str, Launcher]:
    """Return the launcher and its kind. The default is the section's own, which works here."""
    program = named or ("srun" if started_by_srun else find_mpirun())
    with subprocesses.uncounted():
        return program, identify(program)


def node_of(slot: Slot, kind: Launcher) -> str:
    """Return the name by which this kind of launcher knows the slot's node."""
    return slot.node if kind is Launcher.SRUN else slot.host


def launch(
    program: str, kind: Launcher, slots: Sequence[Slot], given: Mapping[str, str]
) -> tuple[list[str], dict[str, str]]:
    """Return the launcher's command and environment. `given` is the program's environment."""
    # A rank of the program must not find the local rank of the task's worker.
    dropped = {*environment.launcher_variables(os.environ), *environment.LOCAL_RANKS}
    variables = {name: value for name, value in given.items() if name not in dropped}
    variables.pop("SLURM_CPUS_PER_TASK", None)  # An srun would keep its step to that many.
    nodes = Counter(node_of(slot, kind) for slot in slots)
    job = os.environ.get("SLURM_JOB_ID")
    if kind is Launcher.SRUN:
        return [program, *_srun_flags(slots, nodes, job)], SRUN_DEFAULTS | variables
    if len(nodes) == 1:
        flags = _local_flags(kind, len(slots))
    else:
        variables = _launcher_network_settings() | variables
        if job:  # The launcher sees an allocation of just these nodes, and reaches them by srun.
            nodes = Counter({node.partition(".")[0]: count for node, count in nodes.items()})
            variables |= _allocation(job, nodes)
            variables |= shielded_daemons(kind) if kind in _OPEN_MPI else {}
        flags = _spread_flags(program, kind, nodes, variables)
    if kind in _OPEN_MPI:
        flags += ["--bind-to", "none", *["--allow-run-as-root"] * (os.geteuid() == 0)]
    return [program, *flags, "-n", str(len(slots))], variables


def _launcher_network_settings() -> dict[str, str]:
    """Read the user's network settings from the launcher, as Open MPI 5 keeps them from ranks."""
    own: Mapping[str, str] = {}
    launcher = linux.find_launcher()
    if launcher:
        with contextlib.suppress(psutil.Error):
            own = launcher.environ()
    wanted = re.compile(r"PRTE_MCA_(plm_[rs]sh_\w+|\w+_if_(in|ex)clude)")
    return {name: value for name, value in own.items() if wanted.fullmatch(name)}


def _srun_flags(slots: Sequence[Slot], nodes: Mapping[str, int], job: str | None) -> list[str]:
    if not job:
        raise ElasticMPIError("srun cannot start the program, as its section is not a Slurm job.")
    listed = ",".join(node for node, count in nodes.items() for _ in range(count))
    return [
        *(f"--jobid={job}", "--overlap", "--whole", "--mem=0", "--cpu-bind=none"),
        *(f"--ntasks={len(slots)}", f"--nodelist={listed}", "--distribution=arbitrary"),
        *("--export=ALL", "--input=0", "--kill-on-bad-exit=0", "--wait=0"),
        *([f"--mpi={slots[0].srun_mpi}"] if slots[0].srun_mpi else []),
    ]


def _local_flags(kind: Launcher, ranks: int) -> list[str]:
    if kind is Launcher.HYDRA:
        return ["-launcher", "fork", "-hosts", "127.0.0.1", "-localhost", "127.0.0.1"]
    return ["--host", f"localhost:{ranks}"] if kind in _OPEN_MPI else []


def _spread_flags(
    program: str, kind: Launcher, nodes: Mapping[str, int], variables: Mapping[str, str]
) -> list[str]:
    hosts = ",".join(f"{node}:{count}" for node, count in nodes.items())
    if kind is Launcher.HYDRA:
        return ["-hosts", hosts]
    if kind not in _OPEN_MPI:
        raise ElasticMPIError(
            f"The task's ranks are on {len(nodes)} nodes, and {program} is not a launcher that can "
            "be told which. Name the mpirun of Open MPI, MPICH or Intel MPI, or srun."
        )
    exported = (word for name in variables if name.isidentifier() for word in ("-x", name))
    return ["--host", hosts, *exported]


def _allocation(job: str, nodes: Mapping[str, int]) -> dict[str, str]:
    names = ",".join(nodes)
    counts = ",".join(map(str, nodes.values()))
    return {
        **dict.fromkeys(("SLURM_JOB_ID", "SLURM_JOBID"), job),
        **dict.fromkeys(("SLURM_JOB_NODELIST", "SLURM_NODELIST"), names),
        **dict.fromkeys(("SLURM_JOB_NUM_NODES", "SLURM_NNODES"), str(len(nodes))),
        **dict.fromkeys(("SLURM_JOB_CPUS_PER_NODE", "SLURM_TASKS_PER_NODE"), counts),
        **dict.fromkeys(("SLURM_OVERLAP", "SLURM_WHOLE"), "1"),
        **dict.fromkeys(("SLURM_CPU_BIND", "SLURM_MPI_TYPE"), "none"),
    }

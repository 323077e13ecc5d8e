"""Works out a rank's share of its job's CPUs and memory on this node."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import psutil

from elastic_mpi.config.settings import Settings
from elastic_mpi.site.jobs import batch
from elastic_mpi.site.jobs.node_grants import Grant

_V1_COUNTED = ("total_rss", "total_shmem")


@dataclass(frozen=True)
class Share:
    """The threads and memory of one rank's worker."""

    nthreads: int
    memory: int  # This is the worker's `memory_limit` in Dask, and 0 for none.
    job_memory: int  # All ranks on this node may use this much together.
    hard_limit: int | None  # The user has said that this worker may not pass this.


@dataclass(frozen=True)
class Allowance:
    """The memory and CPUs that the job may use on this node."""

    memory: int
    cpus: float | None = None
    cpus_per_rank: int | None = None
    # Where no limit is known, this is its CPUs' part of the node's memory.
    fair_memory: int | None = None


def share_of(
    settings: Settings,
    *,
    local_affinities: Sequence[frozenset[int]],
    own: frozenset[int],
    allowance: Allowance,
) -> Share:
    """Split the node among the section's ranks on it, each given by its CPU affinity."""
    ranks = len(local_affinities)

    # A CPU counts for less the more ranks may run on it.
    cpus = [float(sum(Fraction(1, sum(cpu in a for a in local_affinities)) for cpu in own))]
    if allowance.cpus:
        cpus.append(allowance.cpus / ranks)
    if allowance.cpus_per_rank:
        cpus.append(allowance.cpus_per_rank)
    nthreads = settings.nthreads or max(1, int(min(cpus)))

    limit = settings.memory_limit
    if limit is None:
        shared = allowance.fair_memory or allowance.memory
        return Share(nthreads, shared // ranks, allowance.memory, None)
    if isinstance(limit, float):
        limit = int(limit * allowance.memory)
    return Share(nthreads, limit, allowance.memory, limit or None)


def within(allowance: Allowance, grant: Grant, node_memory: int, node_cpus: int) -> Allowance:
    """Narrow an allowance to a grant.

    Its CPUs' part of the memory is only a fair share and no limit, as it may have asked for more.
    """
    memory = min(allowance.memory, grant.memory or allowance.memory)
    cpus = min(filter(None, [allowance.cpus, grant.cpus]), default=None)
    is_unlimited = grant.cpus and memory == node_memory and not grant.memory
    fair = min(memory, node_memory * grant.cpus // node_cpus) if is_unlimited else None
    return Allowance(memory, cpus, allowance.cpus_per_rank, fair)


def granted_allowance(grant: Grant, local_affinities: Sequence[frozenset[int]]) -> Allowance:
    job = batch.current_job()
    if job and job.system == "flux":  # Flux binds a job to its cores, and says nothing more.
        grant = Grant(len(frozenset().union(*local_affinities)))
    return within(read_allowance(), grant, psutil.virtual_memory().total, os.cpu_count() or 1)


def read_allowance(
    environ: Mapping[str, str] = os.environ, proc: Path = Path("/proc/self")
) -> Allowance:
    """Return the tightest of what the host, the process's cgroups and Slurm allow."""

    def slurm(name: str) -> int:
        value = environ.get(f"SLURM_{name}", "")
        return int(value) if value.isdecimal() else 0

    memory = [
        psutil.virtual_memory().total,
        slurm("MEM_PER_NODE") * 2**20,
        slurm("MEM_PER_CPU") * slurm("CPUS_ON_NODE") * 2**20,
    ]
    for folder in cgroup_folders("memory", proc):
        memory += _numbers(folder / "memory.max") + _numbers(folder / "memory.limit_in_bytes")

    cpus: list[float] = [slurm("CPUS_ON_NODE")]
    for folder in cgroup_folders("cpu", proc):
        names = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        match [number for name in names for number in _numbers(folder / name)]:
            case [quota, period]:
                cpus.append(quota / period)

    return Allowance(
        memory=min(filter(None, memory)),
        cpus=min(filter(None, cpus), default=None),
        cpus_per_rank=slurm("CPUS_PER_TASK") or None,
    )


def job_memory_in_use(limit: int, proc: Path = Path("/proc/self")) -> int:
    """Return the memory of processes and tmpfs files in the cgroup with this limit, or 0."""
    for folder in cgroup_folders("memory", proc):
        if limit in _numbers(folder / "memory.max") + _numbers(folder / "memory.limit_in_bytes"):
            rows = (line.split() for line in _read(folder / "memory.stat").splitlines())
            counted = ("anon", "shmem") if (folder / "memory.max").exists() else _V1_COUNTED
            return sum(int(amount) for name, amount in rows if name in counted)
    return 0


def cgroup_folders(controller: str, proc: Path = Path("/proc/self")) -> list[Path]:
    """Return the process's cgroup and its visible ancestors, innermost first, in v1 and v2.

    Slurm puts the limit on the job's cgroup, which is a few levels above the process's.
    """
    own = {}
    for line in _read(proc / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            own["cgroup2"] = Path(path)
        elif controller in controllers.split(","):
            own["cgroup"] = Path(path)

    folders = []
    for line in _read(proc / "mountinfo").splitlines():
        words = line.split(" ")
        root = words[3]
        mount = words[4]
        kind = words[-3]
        options = words[-1]
        if kind not in own or (kind == "cgroup" and controller not in options.split(",")):
            continue
        if own[kind].is_relative_to(root):  # A container mounts only its own branch.
            inner = own[kind].relative_to(root)
            folders += [Path(mount, level) for level in (inner, *inner.parents)]
    return folders


def _numbers(path: Path) -> list[int]:
    """Return the limits in a cgroup file. "max" and -1, which mean none, are left out."""
    return [int(word) for word in _read(path).split() if word.isdecimal()]


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:  # Which files exist depends on the cgroup version and the site.
        return ""

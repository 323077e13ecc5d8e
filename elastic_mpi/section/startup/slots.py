"""Finds a rank's slot, from the devices that the workers on its node can each use."""

from __future__ import annotations

import os
import secrets
import socket
from collections.abc import Sequence
from typing import NamedTuple

from elastic_mpi.config.settings import Settings
from elastic_mpi.core.pool.slots import GPU_VARIABLES, Gpus, Slot, own_cpus
from elastic_mpi.site.jobs import gpus
from elastic_mpi.site.processes import environment, linux


class UsableDevices(NamedTuple):
    """The CPUs and GPUs that a rank may use. Ranks that have the same ones must split them."""

    cpus: frozenset[int]
    gpus: tuple[str | None, ...]


def own_usable_devices() -> UsableDevices:
    named = tuple(map(os.environ.get, GPU_VARIABLES))
    owner = (secrets.token_hex(),) if gpus.has_per_rank_gpus() else ()
    return UsableDevices(frozenset(os.sched_getaffinity(0)), named + owner)


class FoundSlot(NamedTuple):
    """A rank's slot, with any problem or warning about its GPUs."""

    slot: Slot
    problem: str | None
    warning: str | None


def find_slot(
    settings: Settings, workers: Sequence[UsableDevices], local_rank: int, node: str, cores: int
) -> FoundSlot:
    """Return the slot of worker `local_rank`, given the devices of all workers on its node."""
    own = workers[local_rank]
    earlier = workers[:local_rank]
    cpus = own_cpus(
        linux.by_core(own.cpus),
        position=sum(other.cpus == own.cpus for other in earlier),
        sharers=sum(other.cpus == own.cpus for other in workers),
    )
    sharers = sum(other.gpus == own.gpus for other in workers)
    share = Gpus()
    problem = None
    warning = None
    each = settings.gpus_per_worker
    if each:
        visible = gpus.visible_gpus()
        problem = gpus.shortage(visible, each, sharers, node)
        if not problem:
            share = visible.of_workers([sum(other.gpus == own.gpus for other in earlier)], each)
    elif settings.resources.get(gpus.RESOURCE) and sharers > 1:
        warning = gpus.sharing_warning(sharers, node)
    sets_threads = environment.chosen_threads(os.environ) is None
    host = socket.gethostname()
    srun_mpi = environment.srun_mpi(os.environ)
    slot = Slot(host, node, local_rank, cpus, cores, share, sets_threads, srun_mpi)
    return FoundSlot(slot, problem, warning)

"""Finds a rank's slot, from what the workers on its node can each use."""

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
    """Ranks that have the same must split it."""

    cpus: frozenset[int]
    gpus: tuple[str | None, ...]


def own_reach() -> UsableDevices:
    named = tuple(map(os.environ.get, GPU_VARIABLES))
    owner = (secrets.token_hex(),) if gpus.are_bound_to_the_rank() else ()
    return UsableDevices(frozenset(os.sched_getaffinity(0)), named + owner)


class FoundSlot(NamedTuple):
    slot: Slot
    problem: str | None
    warning: str | None


def find_slot(
    settings: Settings, workers: Sequence[UsableDevices], local_rank: int, node: str, cores: int
) -> FoundSlot:
    own, earlier = workers[local_rank], workers[:local_rank]
    cpus = own_cpus(
        linux.by_core(own.cpus),
        position=sum(other.cpus == own.cpus for other in earlier),
        sharers=sum(other.cpus == own.cpus for other in workers),
    )
    sharers = sum(other.gpus == own.gpus for other in workers)
    share, problem, warning = Gpus(), None, None
    if each := settings.gpus_per_worker:
        visible = gpus.visible_gpus()
        if not (problem := gpus.shortage(visible, each, sharers, node)):
            share = visible.of_workers([sum(other.gpus == own.gpus for other in earlier)], each)
    elif settings.resources.get(gpus.RESOURCE) and sharers > 1:
        warning = gpus.sharing_warning(sharers, node)
    sets_threads = environment.chosen_threads(os.environ) is None
    host, srun_mpi = socket.gethostname(), environment.srun_mpi(os.environ)
    slot = Slot(host, node, local_rank, cpus, cores, share, sets_threads, srun_mpi)
    return FoundSlot(slot, problem, warning)

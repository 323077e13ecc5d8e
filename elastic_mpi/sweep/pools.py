"""The pool that a sweep runs on: the one that is live, or else one of its own."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import os
import pickle
import time
from collections.abc import Iterator
from typing import Any

from distributed import Client
from distributed.comm import CommClosedError

from elastic_mpi.cluster import ElasticCluster
from elastic_mpi.config.settings import DEFINITIONS, For, Settings, flag_of, settings_for
from elastic_mpi.coordinator.leader_lease import bequeathed
from elastic_mpi.core.failover.standby import RENEW_EVERY, successor_is_due_within
from elastic_mpi.core.progress.stalls import TOO_WIDE
from elastic_mpi.engine.comm.network import security_for
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.site.jobs import gpus
from elastic_mpi.site.jobs.shares import read_allowance
from elastic_mpi.transport.epochs import Epochs
from elastic_mpi.transport.remote import our_contact
from elastic_mpi.transport.scheduler_file import NotReady, is_listening

logger = logging.getLogger(__name__)

ENDED = "The pool has ended. Run the command again to do the rest."


class SweepPool:
    def __init__(self, client: Client, own: ElasticCluster | None, scripts: int) -> None:
        self.client, self._own, self._scripts = client, own, scripts
        self._has_worked = False
        self._hopeless: str | None = None
        client.subscribe_topic("warn", self._warned)

    def threads(self) -> int:
        return int(self.client.scheduler_info(n_workers=0)["total_threads"])

    def check(self) -> None:
        """Raises if waiting is of no use."""
        if self.client.status != "running":
            raise ElasticMPIError(ENDED)
        if self._hopeless:
            raise ElasticMPIError(self._hopeless)
        if self._own and not self._has_worked:
            with contextlib.suppress(TimeoutError):
                self._own.wait_for_workers(1, timeout=0.01)  # which raises if none can start
                self._has_worked = True

    def _warned(self, event: tuple[float, dict[str, Any]]) -> None:
        text = str(pickle.loads(event[1]["message"])).removeprefix("elastic-mpi: ")
        if self._own is None:  # else its coordinator has said so here
            logger.warning("%s", text)
        elif text.startswith(TOO_WIDE) and self._scripts < 2:  # another's jobs may be wider
            self._hopeless = "--task-ranks is more than a job of --sbatch has. Change one of them."


@contextlib.contextmanager
def pool_for(settings: Settings, task_ranks: int | None) -> Iterator[SweepPool]:
    with contextlib.ExitStack() as stack:
        if _is_live(settings) or _gets_a_successor(settings):
            _say_what_is_unused(settings)
            path, own = str(settings.scheduler_file), None
            client = Client(scheduler_file=path, security=security_for(settings))
        else:
            settings = settings if settings.sbatch else _for_this_machine(settings, task_ranks)
            own = stack.enter_context(ElasticCluster(**_chosen(settings)))
            client = Client(own)
        try:
            yield SweepPool(stack.enter_context(client), own, len(settings.scripts))
        except Exception as error:
            if isinstance(error, CommClosedError) or client.status != "running":
                raise ElasticMPIError(ENDED) from error
            raise


def _is_live(settings: Settings) -> bool:
    assert settings.scheduler_file is not None
    try:
        return is_listening(our_contact(settings.scheduler_file))
    except NotReady:
        return False


def _gets_a_successor(settings: Settings) -> bool:
    """A pool of its own would take the place of a standby, and end with the sweep."""
    assert settings.scheduler_file is not None
    epochs = Epochs(settings.scheduler_file)
    first, deadline = epochs.highest(), time.monotonic() + settings.death_timeout
    if _may_get_one(epochs, first):
        logger.info("Waiting for a standby to take over the pool of %s.", settings.scheduler_file)
    while time.monotonic() < deadline and _may_get_one(epochs, first):
        time.sleep(RENEW_EVERY)
        if _is_live(settings):
            return True
    return False


def _may_get_one(epochs: Epochs, first: int) -> bool:
    epoch = epochs.highest()
    claim, lease = epochs.read(epoch), epochs.lease(epoch)
    lost_after = bequeathed(Settings(), claim, lease).lost_after
    is_starting = epoch > first or claim.generation > 0
    within = successor_is_due_within(lease, is_starting=is_starting, lost_after=lost_after)
    renewed_at = epochs.renewed_at(epoch) or (time.time() if epoch > first else 0.0)
    return max(0.0, time.time() - renewed_at) < within


def _chosen(settings: Settings) -> dict[str, Any]:
    values = {name: getattr(settings, name) for name in DEFINITIONS}
    return {name: value for name, value in values.items() if value != DEFINITIONS[name].default}


def _say_what_is_unused(settings: Settings) -> None:
    of_a_new_pool = {*settings_for(For.FLEET | For.LOCAL_FLEET), "nthreads", "memory_limit"}
    flags = ", ".join(flag_of(name) for name in _chosen(settings) if name in of_a_new_pool)
    unused = f" It stays as it is, in spite of {flags}." if flags else ""
    logger.info("Using the pool of %s.%s", settings.scheduler_file, unused)


def _for_this_machine(settings: Settings, task_ranks: int | None) -> Settings:
    """Unless the user has shaped the pool, one section has the whole machine."""
    if not _chosen(settings).keys() & {"sections", "ranks", "preempt_every"}:
        cores = len(os.sched_getaffinity(0))
        cores = max(1, int(min(cores, read_allowance().cpus or cores)))
        ranks, threads = 1, settings.nthreads or cores
        if each := settings.gpus_per_worker:
            ranks, threads = max(1, gpus.visible_gpus().enough_for(each)), settings.nthreads or 1
        elif task_ranks:
            threads = settings.nthreads or 1
            ranks = max(1, cores // threads, min(task_ranks, settings.ranks))
        settings = dataclasses.replace(settings, sections=((1, 1),), ranks=ranks, nthreads=threads)
    if task_ranks and task_ranks > settings.ranks:
        raise ElasticMPIError(
            f"--task-ranks {task_ranks} is wider than a section on this machine, which has "
            f"{settings.ranks}. Use --sbatch, or add --ranks {task_ranks} to start that many here."
        )
    return settings

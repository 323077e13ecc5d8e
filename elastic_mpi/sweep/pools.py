"""Provides the pool that a sweep runs on: the one that is live, or else one of its own."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import os
import pickle
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from distributed import Client
from distributed.comm import CommClosedError

from elastic_mpi.cluster import ElasticCluster
from elastic_mpi.config.settings import DEFINITIONS, For, Settings, flag_of, settings_for
from elastic_mpi.coordinator.leader_lease import inherit_settings
from elastic_mpi.core.failover.standby import RENEW_EVERY, Lease, successor_is_due_within
from elastic_mpi.engine.comm.network import security_for
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.site.jobs import gpus
from elastic_mpi.site.jobs.shares import read_allowance
from elastic_mpi.transport.epochs import Epochs
from elastic_mpi.transport.remote import read_pool_contact
from elastic_mpi.transport.scheduler_file import NotReady, is_listening

logger = logging.getLogger(__name__)

ENDED = "The pool has ended. Run the command again to do the rest."


class SweepPool:
    """A client of the sweep's pool. `own` is the cluster, if the sweep has started it."""

    def __init__(self, client: Client, own: ElasticCluster | None, scripts: int) -> None:
        self.client = client
        self._own = own
        self._scripts = scripts
        self._has_worked = False
        self._fatal_problem: str | None = None
        client.subscribe_topic("warn", self._on_warning)

    def threads(self) -> int:
        return int(self.client.scheduler_info(n_workers=0)["total_threads"])

    def check(self) -> None:
        """Raise if the pool has ended, or will never be able to run the rows."""
        if self.client.status != "running":
            raise ElasticMPIError(ENDED)
        if self._fatal_problem:
            raise ElasticMPIError(self._fatal_problem)
        if self._own and not self._has_worked:
            with contextlib.suppress(TimeoutError):
                self._own.wait_for_workers(1, timeout=0.01)  # This raises if none can start.
                self._has_worked = True

    def _on_warning(self, event: tuple[float, dict[str, Any]]) -> None:
        text = str(pickle.loads(event[1]["message"])).removeprefix("elastic-mpi: ")
        if self._own is None:  # The coordinator of our own pool logs to this process already.
            logger.warning("%s", text)
        # With several job scripts, the jobs of another one may be wide enough.
        elif event[1].get("too_wide") and self._scripts < 2:
            self._fatal_problem = (
                "--task-ranks is more than a job of --sbatch has. Change one of them."
            )


@contextlib.contextmanager
def pool_for(settings: Settings, task_ranks: int | None) -> Iterator[SweepPool]:
    """Connect to the live pool, or start one that ends with the block."""
    with contextlib.ExitStack() as stack:
        if _is_live(settings) or _wait_for_successor(settings):
            _log_unused_flags(settings)
            own = None
            path = str(settings.scheduler_file)
            client = Client(scheduler_file=path, security=security_for(settings))
        else:
            settings = settings if settings.sbatch else _size_for_this_machine(settings, task_ranks)
            own = stack.enter_context(ElasticCluster(**_non_default(settings)))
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
        return is_listening(read_pool_contact(settings.scheduler_file))
    except NotReady:
        return False


def _wait_for_successor(settings: Settings) -> bool:
    """Wait while a standby may still take the pool over, and return whether one has.

    A pool of the sweep's own would take that standby's place, and would end with the sweep. The
    lease was dated by another host's clock, so its age counts from when it was first seen here.
    """
    assert settings.scheduler_file is not None
    epochs = Epochs(settings.scheduler_file)
    first = epochs.highest()
    seen = _read_succession(epochs, first)
    began = time.monotonic()
    due = began + seen.within
    if seen.within:
        logger.info("Waiting for a standby to take over the pool of %s.", settings.scheduler_file)
    while time.monotonic() < min(due, began + settings.death_timeout):
        time.sleep(RENEW_EVERY)
        if _is_live(settings):
            return True
        latest = _read_succession(epochs, first)
        if latest != seen:
            seen = latest
            due = time.monotonic() + seen.within
    return False


class _Succession(NamedTuple):
    epoch: int
    lease: Lease
    within: float  # A successor may appear for so long after the lease's last renewal.


def _read_succession(epochs: Epochs, first: int) -> _Succession:
    epoch = epochs.highest()
    claim = epochs.read(epoch)
    lease = epochs.lease(epoch)
    lost_after = inherit_settings(Settings(), claim, lease).lost_after
    is_starting = epoch > first or claim.generation > 0
    within = successor_is_due_within(lease, is_starting=is_starting, lost_after=lost_after)
    return _Succession(epoch, lease, within)


def _non_default(settings: Settings) -> dict[str, Any]:
    values = {name: getattr(settings, name) for name in DEFINITIONS}
    return {name: value for name, value in values.items() if value != DEFINITIONS[name].default}


def _log_unused_flags(settings: Settings) -> None:
    for_new_pools = {*settings_for(For.FLEET | For.LOCAL_FLEET), "nthreads", "memory_limit"}
    flags = ", ".join(flag_of(name) for name in _non_default(settings) if name in for_new_pools)
    unused = f" It stays as it is, in spite of {flags}." if flags else ""
    logger.info("Using the pool of %s.%s", settings.scheduler_file, unused)


def _size_for_this_machine(settings: Settings, task_ranks: int | None) -> Settings:
    """Give one section the whole machine, unless the user has chosen the pool's shape."""
    if not _non_default(settings).keys() & {"sections", "ranks", "preempt_every"}:
        cores = len(os.sched_getaffinity(0))
        cores = max(1, int(min(cores, read_allowance().cpus or cores)))
        if settings.gpus_per_worker:
            threads = settings.nthreads or 1
            ranks = max(1, gpus.visible_gpus().enough_for(settings.gpus_per_worker))
        elif task_ranks:
            threads = settings.nthreads or 1
            ranks = max(1, cores // threads, min(task_ranks, settings.ranks))
        else:
            threads = settings.nthreads or cores
            ranks = 1
        settings = dataclasses.replace(settings, sections=((1, 1),), ranks=ranks, nthreads=threads)
    if task_ranks and task_ranks > settings.ranks:
        raise ElasticMPIError(
            f"--task-ranks {task_ranks} is wider than a section on this machine, which has "
            f"{settings.ranks}. Use --sbatch, or add --ranks {task_ranks} to start that many here."
        )
    return settings

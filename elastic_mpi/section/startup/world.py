"""Makes a section of the ranks of one `mpirun`. This is all that a section uses MPI for."""

from __future__ import annotations

import dataclasses
import functools
import os
import secrets
import socket
import time
from collections.abc import Collection
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

from elastic_mpi.config.settings import Settings
from elastic_mpi.core.clock import clock_offset
from elastic_mpi.core.failover.handover import Process
from elastic_mpi.core.pool.messages import SectionSpec
from elastic_mpi.core.pool.slots import Slot
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.section.startup import preflight
from elastic_mpi.section.startup.slots import UsableDevices, find_slot, own_usable_devices
from elastic_mpi.site.checks.refusal import refuse
from elastic_mpi.site.jobs import batch
from elastic_mpi.site.jobs.node_grants import Grants, grant_on, read_grants
from elastic_mpi.site.jobs.shares import Share, granted_allowance, read_allowance, share_of
from elastic_mpi.site.mpi.child import MPIChild, start_mpi
from elastic_mpi.site.processes import environment, interpreter, linux
from elastic_mpi.transport.scheduler_file import read_stop_marker


@dataclass(frozen=True)
class World:
    """One rank's view of its section."""

    rank: int
    size: int
    leads: bool  # It runs the coordinator.
    stands_by: bool  # It runs a standby.
    works: bool  # It runs a worker.
    speaks: bool  # It logs what is the same for all ranks.
    first_on_host: bool
    host: str
    spec: SectionSpec
    share: Share
    cpus: int
    slot: Slot | None  # Only a rank that works has one.
    gpu_warning: str | None
    # These are the pids of the section's ranks on this node, or None for those out of sight.
    neighbours: tuple[int | None, ...]
    began_at: float  # This is in seconds since the epoch.
    # This is earlier than `began_at` if the job is known to have waited in a queue.
    queued_at: float
    refused: bool  # A rank has found a problem and reported it, so the section must not start.

    @property
    def allocated_at(self) -> float:
        allocation = batch.current_allocation()
        return allocation.began_at if allocation and allocation.began_at else self.began_at

    @property
    def cores_per_thread(self) -> float:
        """Return the number of billed cores that one running task stands for."""
        if batch.current_job() is None:
            return 1.0
        nthreads = self.share.nthreads
        return min(self.cpus, read_allowance().cpus_per_rank or nthreads) / nthreads


@dataclass(frozen=True)
class _RankInfo:
    """The facts that each rank tells all the others."""

    host: str
    process: Process
    devices: UsableDevices
    began_at: float
    grants: Grants | None = None  # Only the first rank reads them.


def _own_info() -> _RankInfo:
    began_at = time.time() - linux.process_age()
    return _RankInfo(socket.gethostname(), linux.own_process(), own_usable_devices(), began_at)


def meet(comm: Any, settings: Settings, *, passive: Collection[int] = ()) -> World:
    """Meet the other ranks, in a collective call.

    The `passive` ranks run neither a coordinator nor a worker.
    """
    return _meet(comm, settings, passive, _own_info())


def _meet(comm: Any, settings: Settings, passive: Collection[int], me: _RankInfo) -> World:
    rank = comm.Get_rank()
    size = comm.Get_size()
    everyone = comm.allgather(me if rank else dataclasses.replace(me, grants=read_grants()))
    leader = settings.scheduler_rank if settings.scheduler else None
    stands_by = settings.standby and rank == settings.scheduler_rank
    idle = {*passive, leader} if settings.exclusive_workers else {*passive}
    workers = [number for number in range(size) if number not in idle]
    here = [number for number, other in enumerate(everyone) if other and other.host == me.host]
    workers_here = [number for number in here if number not in idle]

    affinities = [everyone[number].devices.cpus for number in here]
    grant = grant_on(me.host, everyone[0].grants if everyone[0] else {})
    share_by = functools.partial(
        share_of,
        local_affinities=affinities,
        own=me.devices.cpus,
        allowance=granted_allowance(grant, affinities),
    )
    share = share_by(settings)
    cpus = share_by(dataclasses.replace(settings, nthreads=None)).nthreads
    slot = None
    shortage = None
    gpu_warning = None
    if rank in workers_here:
        devices = [everyone[n].devices for n in workers_here]
        local_rank = workers_here.index(rank)
        slot, shortage, gpu_warning = find_slot(settings, devices, local_rank, _node_name(), cpus)

    refused = None in everyone  # That rank failed earlier, and has said why.
    spec = SectionSpec("", settings.name, len(workers))
    queued_at = me.began_at
    if not refused:
        problems = preflight.problems(
            settings,
            rank=rank,
            size=size,
            leads=rank == leader or stands_by,
            local_workers=len(workers_here),
        )
        problems += [shortage] if shortage else []
        cores = len(workers) * share.nthreads + size - len(workers)
        facts = _find_facts(settings, len(workers), cores, me.began_at) if rank == 0 else None
        findings = comm.allgather((problems, facts))
        spec, queued_at = findings[0][1]
        queued_at -= clock_offset(everyone[0].began_at, 0.0, me.began_at)  # Ranks start together.
        refused = any(problems for problems, _ in findings)
        if refused:
            _refuse_together(comm, [problem for found, _ in findings for problem in found])

    return World(
        rank=rank,
        size=size,
        leads=rank == leader,
        stands_by=stands_by,
        works=rank in workers,
        speaks=[rank] == workers[:1],
        first_on_host=[rank] == workers_here[:1],
        host=_node_name(),
        spec=spec,
        share=share,
        cpus=cpus,
        slot=slot,
        gpu_warning=gpu_warning,
        neighbours=tuple(_pid_of(everyone[number].process, me.process) for number in here),
        began_at=min(other.began_at for other in everyone if other and other.host == me.host),
        queued_at=queued_at,
        refused=refused,
    )


def _pid_of(other: Process, own: Process) -> int | None:
    """Return another rank's pid, or None if a container gives each rank its own pids."""
    return other.pid if other.machine == own.machine else None


def _refuse_together(comm: Any, problems: list[str]) -> None:
    if comm.Get_rank() == 0:
        # Many nodes may each have the same problem, in words that differ only by their name.
        for problem in list(dict.fromkeys(problems))[:5]:
            refuse(problem)
    comm.Barrier()  # A launcher kills all ranks when one fails, so none may fail before this.


def _find_facts(
    settings: Settings, size: int, cores: int, began_at: float
) -> tuple[SectionSpec, float]:
    """Return the section's spec, and when its job was queued.

    `cores` are those that its ranks use, which count where the batch system does not say.
    """
    job = batch.current_job()
    allocation = batch.current_allocation()
    spec = SectionSpec(
        id=secrets.token_hex(8),
        name=settings.name,
        size=size,
        job=job.id if job else None,
        batch_system=job.system if job else None,
        ticket=os.environ.get("ELASTIC_MPI_TICKET"),
        log=linux.find_log(),
        allocation=allocation.id if allocation and allocation.cores else None,
        cores=(allocation and allocation.cores) or cores,
        usual_suspension=batch.usual_suspension(job) if job else 0.0,
    )
    return spec, began_at if settings.scheduler else time_of_queueing(settings, began_at)


def time_of_queueing(settings: Settings, began_at: float) -> float:
    """Return when the job was queued, or else `began_at`.

    The time matters only if there is a stop marker, so only then is the batch system asked.
    """
    job = batch.current_job()
    path = settings.scheduler_file
    submitted_at = batch.submitted_at(job) if job and path and read_stop_marker(path) else None
    # Slurm rounds down to the second, and the job may be the next pool's.
    return began_at if submitted_at is None else min(began_at, submitted_at + 1)


def _node_name() -> str:
    """Return the batch system's name for this node.

    Its variable is of no use under mpirun, which passes on the first node's.
    """
    job = batch.current_job()
    under_mpirun = environment.is_under_mpirun(os.environ)
    return job.node if job and job.node and not under_mpirun else socket.gethostname()


class ChildMeeting:
    """Has a child meet the other ranks on this one's behalf, so that the rank never loads MPI.

    The rank can import Dask in the meantime.
    """

    def __init__(self, settings: Settings) -> None:
        self._child = MPIChild(functools.partial(_meet_and_tell, settings, _own_info()))

    def world(self) -> World:
        """Wait for the child's answer."""
        try:
            found: World | ElasticMPIError = self._child.answer()
        except EOFError:
            raise ElasticMPIError(
                "MPI could not start; its own message is above. 'elastic-mpi doctor', run under "
                "the same launcher, looks for the cause."
            ) from None
        finally:
            self._child.end()
        if isinstance(found, ElasticMPIError):
            raise found
        return found


def _meet_and_tell(settings: Settings, me: _RankInfo, rank: Connection) -> None:
    try:
        mpi = start_mpi()
        # The rank will do the same, and the check of --preload must agree with it.
        interpreter.import_from_start_folder()
        world = _meet(mpi.COMM_WORLD, settings, (), me)
        mpi.Finalize()
        rank.send(world)
    except ElasticMPIError as error:
        rank.send(error)

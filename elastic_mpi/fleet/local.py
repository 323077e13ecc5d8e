"""The local back end, in which each job is an mpirun on this machine, on loopback."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import os
import shutil
import site
import subprocess
import sys
import tempfile
import time
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import psutil

from elastic_mpi.config.settings import DEFINITIONS, For, Settings, settings_for
from elastic_mpi.core.fleet.jobs import Listing, Phase
from elastic_mpi.core.pool.sections import Cause
from elastic_mpi.fleet.backend import TICKET_VARIABLE, BackendError, Tempo
from elastic_mpi.fleet.inheritance import without_own_job
from elastic_mpi.runtime.disk_threads import in_thread
from elastic_mpi.site.jobs import gpus
from elastic_mpi.site.mpi.launchers import Launcher, find_mpirun, identify

DEFAULT_SECTIONS = 2
DEATH_TIMEOUT = 30.0  # Nobody resumes a local pool, so its sections need not wait long.
KILL_TIMEOUT = 10.0

_OPEN_MPI_FLAGS = (
    *("--allow-run-as-root", "--oversubscribe", "--bind-to", "none"),
    *("--mca", "pml", "ob1", "--mca", "btl", "self,sm"),
)
LOOPBACK_FLAGS = {
    Launcher.HYDRA: ("-launcher", "fork", "-iface", "lo", "-hosts", "127.0.0.1"),
    Launcher.OPEN_MPI_4: (*_OPEN_MPI_FLAGS[:-1], "self,vader"),
    Launcher.OPEN_MPI_5: _OPEN_MPI_FLAGS,
}
# A launcher that sees an allocation spreads over its nodes, and a rank would pass for its job.
_BATCH_VARIABLES = ("SLURM_", "SLURMD_", "PBS_", "LSB_", "SGE_", "PE_HOSTFILE", "NSLOTS")


@dataclass
class _LocalJob:
    process: subprocess.Popen[bytes]
    scratch: str
    log: Path
    place: int  # Its place among the running jobs decides its GPUs.
    cause: Cause | None = None


class Local:
    """Runs sections on this machine. A job's id is its ticket."""

    tempo = Tempo(
        query_fastest=0.2,
        query_sustained=0.2,
        query_slowest=1,
        first_backoff=0.5,
        rise_after=0.5,
        fall_after=5,
    )

    def __init__(self, settings: Settings, logs: Path | None) -> None:
        self._settings = _for_local_sections(settings)
        self._logs = logs
        self._mpirun = find_mpirun()
        self._gpus = gpus.visible_gpus() if settings.gpus_per_worker else None
        self._launcher: Launcher | None = None
        self._jobs: dict[str, _LocalJob] = {}

    async def submit(
        self, script: Path | None, ticket: str, excluded_hosts: Collection[str]
    ) -> str:
        if os.uname().nodename in excluded_hosts:
            raise BackendError("this machine is banned, as tasks keep failing on it")
        taken = {job.place for job in self._jobs.values() if job.process.poll() is None}
        place = min(set(range(len(taken) + 1)) - taken)
        self._jobs[ticket] = await in_thread(lambda: self._launch(ticket, place))
        return ticket

    def _launch(self, ticket: str, place: int) -> _LocalJob:
        self._launcher = self._launcher or identify(self._mpirun)
        name = f"local-{ticket.rpartition('.')[2]}"
        argv = [
            self._mpirun,
            *LOOPBACK_FLAGS.get(self._launcher, ()),
            "-n",
            str(self._settings.ranks),
        ]
        argv += [sys.executable, "-P", "-m", "elastic_mpi", "--no-scheduler", "--name", name]
        argv += self._settings.as_flags(*settings_for(For.WORKER), "interface", "host")
        # A killed Open MPI leaves files behind that stop a later one with the same pid.
        scratch = tempfile.mkdtemp(prefix="elastic-mpi-")
        log = Path(self._logs or scratch, f"{name}.log")
        try:
            log.parent.mkdir(mode=0o700, exist_ok=True)
            with log.open("ab") as output:
                process = subprocess.Popen(
                    argv,
                    env=_environment(ticket, scratch) | self._gpus_at(place),
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,  # Ctrl-C is for the user's script.
                )
        except OSError as error:
            shutil.rmtree(scratch, ignore_errors=True)
            raise BackendError(f"{self._mpirun} cannot be started: {error}") from None
        return _LocalJob(process, scratch, log, place)

    async def query(self, expected: Collection[str]) -> list[Listing]:
        listings = []
        for ticket, job in list(self._jobs.items()):
            code = job.process.poll()
            listing = Listing(ticket, Phase.RUNNING, ticket, job.cause, log=str(job.log))
            if code is not None:
                how = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
                listing = dataclasses.replace(listing, phase=Phase.ENDED, detail=how)
                if ticket not in expected:  # The fleet has heard of its end, and read its log.
                    await self._remove(ticket)
            listings.append(listing)
        return listings

    async def cancel(self, ids: Collection[str]) -> None:
        for ticket in ids:
            if job := self._jobs.get(ticket):
                await asyncio.to_thread(_kill_all, ticket, job)

    def preempt(self, ticket: str) -> None:
        """Kill a section without warning, as the harshest batch system would."""
        if job := self._jobs.get(ticket):
            job.cause = Cause.PREEMPTED
            _kill(_descendants(job))

    async def close(self, timeout: float, leaving: Collection[str]) -> None:
        """End everything. The jobs in `leaving` get some time to do that themselves."""
        deadline = time.monotonic() + timeout
        awaited = [job.process for ticket, job in self._jobs.items() if ticket in leaving]
        while time.monotonic() < deadline and any(process.poll() is None for process in awaited):
            await asyncio.sleep(0.02)
        for ticket in list(self._jobs):
            await self._remove(ticket)

    def _gpus_at(self, place: int) -> dict[str, str]:
        ranks = self._settings.ranks
        each = self._settings.gpus_per_worker
        if not (each and self._gpus and self._gpus.ids):
            return {}
        return self._gpus.of_workers(range(place * ranks, (place + 1) * ranks), each).variables()

    async def _remove(self, ticket: str) -> None:
        job = self._jobs[ticket]
        await asyncio.to_thread(_kill_all, ticket, job)
        await in_thread(lambda: shutil.rmtree(job.scratch, ignore_errors=True))
        del self._jobs[ticket]


def _for_local_sections(settings: Settings) -> Settings:
    """Share out the cores, since each section believes that it has the machine to itself."""
    sections = max(settings.bounds_of(0, 0)[1], DEFAULT_SECTIONS)
    threads = max(1, len(os.sched_getaffinity(0)) // (sections * settings.ranks))
    has_own_timeout = settings.death_timeout != DEFINITIONS["death_timeout"].default
    return dataclasses.replace(
        settings,
        nthreads=settings.nthreads or threads,
        death_timeout=settings.death_timeout if has_own_timeout else DEATH_TIMEOUT,
    )


def _environment(ticket: str, scratch: str) -> dict[str, str]:
    inherited = without_own_job(os.environ)
    inherited = {k: v for k, v in inherited.items() if not k.startswith(_BATCH_VARIABLES)}
    on_loopback = {"FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo", "UCX_TLS": "self,sm"}
    on_loopback["I_MPI_FABRICS"] = "shm"
    own = {"TMPDIR": scratch, "OMPI_MCA_btl_sm_backing_directory": scratch}
    return on_loopback | inherited | own | {TICKET_VARIABLE: ticket, "PYTHONPATH": _import_path()}


def _import_path() -> str:
    """Build a path from which workers import what this process can, as in a `LocalCluster`."""
    standard = (os.path.dirname(os.__file__), *site.getsitepackages(), site.getusersitepackages())
    folders = (os.path.abspath(entry) for entry in sys.path)
    return os.pathsep.join(f for f in folders if os.path.isdir(f) and not f.startswith(standard))


def _descendants(job: _LocalJob) -> list[psutil.Process]:
    if job.process.poll() is None:
        with contextlib.suppress(psutil.Error):
            launcher = psutil.Process(job.process.pid)
            return [launcher, *launcher.children(recursive=True)]
    return []


def _orphans(ticket: str) -> list[psutil.Process]:
    """Find a job's processes by the ticket that they inherited, even if the launcher has died."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get(TICKET_VARIABLE) == ticket:
                found.append(process)
    return found


def _kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def _kill_all(ticket: str, job: _LocalJob) -> None:
    deadline = time.monotonic() + KILL_TIMEOUT
    while family := _descendants(job) + _orphans(ticket):
        if time.monotonic() > deadline:
            pids = ", ".join(str(process.pid) for process in family)
            raise BackendError(f"the processes {pids} of a local section survive SIGKILL")
        _kill(family)
        time.sleep(0.02)

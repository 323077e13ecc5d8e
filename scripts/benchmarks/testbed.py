"""A fresh pool of either system, on default settings, in a folder of its own."""

import contextlib
import io
import os
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
from distributed import Client, SchedulerPlugin
from harness.pool import mpirun
from harness.processes import Processes
from harness.waiting import wait_until

TIMEOUT = 300
_DASHBOARD = "--dashboard-address", "127.0.0.1:0"
_RANK_VARIABLES = {"PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK"}


@dataclass(frozen=True)
class System:
    name: str
    scheduler: tuple[str, ...] = ()
    section: tuple[str, ...] = ()
    leading: tuple[str, ...] = ()  # the flags of a section that may hold the scheduler
    scheduler_ranks: int = 0  # the ranks that such a section needs beyond its workers


OURS = System("elastic-mpi", ("elastic-mpi", "coordinator"), ("elastic-mpi",), ("--standby",))
DASK_MPI = System(
    "dask-mpi", ("dask", "scheduler", "--port", "0"), ("dask-mpi",), ("--scheduler-port", "0"), 1
)
BARE_DASK_MPI = System(
    "dask-mpi without its Nanny",
    DASK_MPI.scheduler,
    ("dask-mpi", "--worker-class", "distributed.Worker"),
)


class Arrivals(SchedulerPlugin):
    """Notes when each worker joins, by this machine's monotonic clock, for any coordinator."""

    name = "arrivals"

    def __init__(self, path):
        self.path = path

    def add_worker(self, scheduler, worker):
        with open(self.path, "a") as file:
            file.write(f"{scheduler.workers[worker].name} {time.monotonic()}\n")


class Pool:
    def __init__(self, system, processes, flags, name="scheduler", workers=0, env=None):
        """With `workers`, the scheduler is in the job of a section that has so many."""
        self.system, self.processes, self.folder = system, processes, processes.folder
        self.scheduler_file = self.folder / f"{name}.json"
        self._where = ["--scheduler-file", self.scheduler_file, "--interface", "lo"]
        self._arrivals = self.folder / f"{name}.arrivals"
        self._arrivals.touch()
        if workers:
            self.scheduler = self.leading_section(name, workers, *flags, env=env)
        else:
            argv = [*system.scheduler, *self._where, *_DASHBOARD, *flags]
            self.scheduler = processes.start(name, argv, env)
        wait_until(self._published, "the scheduler file", TIMEOUT)
        self.client = Client(scheduler_file=str(self.scheduler_file), timeout=TIMEOUT)
        self.client.register_plugin(Arrivals(str(self._arrivals)))

    def _published(self):
        if not self.scheduler.running:
            raise RuntimeError(f"the scheduler of {self.system.name} ended at once")
        with contextlib.suppress(FileNotFoundError):
            return self.scheduler_file.read_text().rstrip().endswith("}")

    def section(self, name, ranks, *flags, env=None):
        """Start an mpirun of one-thread workers."""
        return self._mpirun(name, ranks, ["--no-scheduler", *flags], env)

    def leading_section(self, name, workers, *flags, env=None):
        """A section whose job may hold the scheduler too."""
        flags = [*self.system.leading, *_DASHBOARD, *flags]
        return self._mpirun(name, workers + self.system.scheduler_ranks, flags, env)

    def _mpirun(self, name, ranks, flags, env):
        flags = [*self._where, "--nthreads", "1", "--name", name, *flags]
        return self.processes.start(name, [*mpirun(ranks), *self.system.section, *flags], env)

    def wait_for_workers(self, count):
        self.client.wait_for_workers(count, timeout=TIMEOUT)

    def arrivals(self, section):
        """When each of its workers first joined."""
        firsts = dict(map(str.split, reversed(self._arrivals.read_text().splitlines())))
        return [float(at) for name, at in firsts.items() if name.startswith(f"{section}-")]

    def family(self):
        return [member for process in self.processes.started for member in process.family()]


@contextlib.contextmanager
def owned_processes():
    """Ends all that was started, and shows their logs if the experiment failed."""
    with tempfile.TemporaryDirectory(prefix="benchmark-") as folder:
        for name in [name for name in os.environ if name.startswith(("SLURM_", "PBS_"))]:
            del os.environ[name]  # or the sections would act on the job that runs the benchmark
        os.environ.update(
            ELASTIC_MPI_KEY_FILE=f"{folder}/key",
            FI_PROVIDER="tcp",
            FI_TCP_IFACE="lo",
            UCX_TLS="self,sm",
        )
        processes, logs = Processes(Path(folder)), sys.stderr
        try:
            yield processes
            logs = io.StringIO()
        finally:
            with contextlib.redirect_stdout(logs):
                processes.close()


@contextlib.contextmanager
def fresh_pool(system, *flags):
    with owned_processes() as processes:
        pool = Pool(system, processes, flags)
        with pool.client:
            yield pool


def ranks_of(section):
    """The processes that mpirun started, without their children."""
    inside = {}
    for process in section.family():
        with contextlib.suppress(psutil.NoSuchProcess):
            if _RANK_VARIABLES & process.environ().keys():
                inside[process] = process.parent()
    return [process for process, parent in inside.items() if parent not in inside]


def megabytes_of(processes):
    """Their proportional set size, in which a page that they share counts once."""
    total = 0
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss
    return total / 1e6


def check(condition, complaint):
    """A figure from a run that went wrong is worse than none."""
    if not condition:
        raise RuntimeError(complaint)

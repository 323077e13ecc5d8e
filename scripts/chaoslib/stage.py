"""The processes of one round, and each step of a plan as a method.

A fault's method returns whether it has reached a live target.
"""

import contextlib
import random
import shutil
import signal
import sys
import time
from pathlib import Path

import psutil
from harness.pool import ELASTIC_MPI, Pool
from harness.processes import Processes, send
from harness.waiting import wait_until

from chaoslib import disk, ledger
from chaoslib.plan import COORDINATOR, LOST_AFTER, RESET, Kind
from elastic_mpi.transport.scheduler_file import NotReady, read_contact

MAX_KILL_GAP = 0.1
START_TIMEOUT = 10
# One more in a workload could make an innocent task fail, and rightly: it is `allowed-failures`.
MAX_CRASHES = 3
HELP = ("add", "add_standby", "await_workers", "await_coordinator", "resume", "thaw", "mend_disk")
COORDINATORS_FLAGS = ("--resume", "--lost-after", LOST_AFTER)


class Stage:
    def __init__(self, seed, folder):
        self.kind, self.folder = Kind(seed), folder
        self.scratch = folder / "scratch"
        self.processes = Processes(folder)
        self.pool = Pool(self.processes)
        self.ledger = ledger.Reader()
        self.cast = {}  # the sections, by name
        self.coordinators = []  # those that are no section's
        self.client = None
        self.must_exit_cleanly = []
        self.drains = []
        self._emptied = set()
        self._frozen = []  # of the coordinator
        self._has_standbys = self.kind.sections_stand_by
        self._needs_coordinator = not self._has_standbys

    def apply(self, step):
        began, action, target = time.time(), step.action, step.target
        family = self.cast[target].family() if target in self.cast else []
        leads = target == COORDINATOR or any(each in family for each in self._coordinator())
        reached = getattr(self, action)(target)
        self._empty_local_disks()
        if action in HELP or reached:
            event = "help" if action in HELP else "fault"
            ledger.write(event, action=action, target=target, began=began, leads=leads)

    def _empty_local_disks(self):
        """Do as a site does when a job has ended."""
        for name in self.cast.keys() - self._emptied:
            if not (self.cast[name].running or self.cast[name].family()):
                shutil.rmtree(self.cast[name].temporary)
                self._emptied.add(name)

    # Help

    def resume(self, name):
        """Replace whichever of the coordinator and the client has been ended."""
        if self._needs_coordinator and self._has_standbys:
            self.add_standby(name)
        elif self._needs_coordinator:
            argv = [ELASTIC_MPI, "coordinator", *self.pool.flags, *COORDINATORS_FLAGS]
            argv += ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
            self.coordinators.append(self.processes.start("coordinator", argv))
        self._needs_coordinator = False
        if self.client is None:
            argv = [sys.executable, "-m", "chaoslib.client", self.kind.seed, self.folder]
            self.client = self.processes.start("client", argv, {"ELASTIC_MPI_CAMPAIGN": "chaos"})

    def add_standby(self, name):
        self._has_standbys = True
        self.coordinators.append(self.pool.lone_standby(*COORDINATORS_FLAGS))

    def add(self, name):
        flags = ["--local-directory", self.scratch, "--preload", "chaoslib.ledger"]
        flags += ["--nthreads", self._random(name).choice((1, 1, 2))]
        flags += COORDINATORS_FLAGS if self.kind.sections_stand_by else ()
        start = self.pool.standby if self.kind.sections_stand_by else self.pool.section
        self.cast[name] = start(name, self._size(name), *flags, env={ledger.SECTION: name})

    def await_workers(self, name):
        """Not for long: the help that it needs may be further down the plan."""
        with contextlib.suppress(AssertionError):
            wait_until(lambda: self.is_complete(name), name, START_TIMEOUT)

    def await_coordinator(self, name):
        with contextlib.suppress(AssertionError):  # likewise
            wait_until(self._coordinator, name, START_TIMEOUT)

    def thaw(self, name):
        send(self._frozen if name == COORDINATOR else self.cast[name].family(), signal.SIGCONT)

    def mend_disk(self, name):
        disk.mend()

    # Faults of a section

    def kill_at_once(self, name):
        lives = self.cast[name].running
        self.cast[name].kill_all()
        return lives

    def kill_one_by_one(self, name):
        chance, family = self._random(name), self.cast[name].family()
        for process in chance.sample(family, len(family)):
            send([process], signal.SIGKILL)
            time.sleep(chance.uniform(0, MAX_KILL_GAP))
        self.cast[name].kill_all()
        return bool(family)

    def kill_launcher(self, name):
        return _signal(self.cast[name], signal.SIGKILL)

    def kill_rank(self, name):
        """The launcher then ends the others."""
        if ranks := [process for process in self.cast[name].family() if _is_rank(process)]:
            return _send([self._random(name).choice(ranks)], signal.SIGKILL)
        return self.kill_at_once(name)

    def terminate_all(self, name):
        return _send(self.cast[name].family(), signal.SIGTERM)

    def terminate_launcher(self, name):
        return _signal(self.cast[name], signal.SIGTERM)

    def warn(self, name):
        # Before a rank has its handlers, the signal simply kills it.
        if self.is_complete(name):
            self.must_exit_cleanly.append(self.cast[name])
        return _signal(self.cast[name], signal.SIGUSR1)

    def drain(self, name):
        """It is refused if the pool does not know the section yet, which then stays to the end."""
        argv = [ELASTIC_MPI, "drain", "--scheduler-file", self.pool.scheduler_file, name]
        self.drains.append(self.processes.start("drain", argv))
        return True

    def freeze(self, name):
        if name == COORDINATOR:
            self._frozen = self._coordinator()
        family = self._frozen if name == COORDINATOR else self.cast[name].family()
        return _send(family, signal.SIGSTOP)

    def crash_worker(self, name):
        crashes = 0
        for entry in self.ledger.read("done", "fault"):
            crashes = 0 if entry["event"] == "done" else crashes + _is_crash(entry)
        if crashes >= MAX_CRASHES or not (workers := self._workers(name)):
            return False
        chance = self._random(f"{name} {crashes}")
        return _send([chance.choice(workers)], chance.choice((signal.SIGSEGV, signal.SIGKILL)))

    # Faults of the coordinator, the client and the disk

    def kill_coordinator(self, name):
        return self._end_coordinator(signal.SIGKILL)

    def terminate_coordinator(self, name):
        return self._end_coordinator(signal.SIGTERM)

    def kill_client_and_coordinator(self, name):
        if reached := self._end_coordinator(signal.SIGKILL):
            self.client.kill_all()
            self.client = None
        return reached

    def reset_client(self, name):
        began = {entry["pid"] for entry in self.ledger.read("began")}
        return self.client and self.client.pid in began and _signal(self.client, RESET)

    def slow_disk(self, name):
        disk.spoil("slow")
        return True

    def fill_disk(self, name):
        disk.spoil("full")
        return True

    def fill_whole_disk(self, name):
        disk.spoil("full-everywhere")
        return True

    def fail_disk(self, name):
        disk.spoil("faulty")
        return True

    def delete_scheduler_file(self, name):
        """As `rm -f scheduler.json*` does, which leaves folders alone."""
        files = [path for path in self.folder.glob("scheduler.json*") if path.is_file()]
        for path in files:
            path.unlink(missing_ok=True)
        return self.pool.scheduler_file in files

    def hang_disk(self, name):
        disk.spoil("hung")
        return True

    def is_complete(self, name):
        return len(self._workers(name)) == self._size(name)

    def is_computing(self):
        """Whether any thread of the round has a core, or waits for one."""
        running = (process for process in self.processes.started if process.running)
        return any(_is_runnable(each.pid) for process in running for each in process.family())

    def _size(self, name):
        return 2 if self.kind.has_wide_tasks else self._random(f"{name} size").choice((1, 1, 2))

    def _workers(self, name):
        pids = {entry["pid"] for entry in self.ledger.read("worker") if entry["section"] == name}
        family = self.cast[name].family() if pids else []
        return [process for process in family if process.pid in pids]

    def _coordinator(self):
        """A list of the one that the scheduler file names, if that lives."""
        with contextlib.suppress(NotReady, psutil.Error):
            process = psutil.Process(read_contact(self.pool.scheduler_file).pid)
            if process.environ().get(ledger.LEDGER, "").startswith(f"{self.folder}/"):
                return [process]
        return []

    def _end_coordinator(self, number):
        reached = _send(found := self._coordinator(), number)
        # A section has one standby. Without a new one, a few such faults would leave none.
        self._needs_coordinator |= bool(found)
        for process in list(self.coordinators):
            if process.pid in [each.pid for each in found]:
                self.coordinators.remove(process)
                process.wait()
        return reached

    def _random(self, name):
        return random.Random(f"{self.kind.seed} {name}")


def _signal(process, number):
    if lives := process.running:
        process.signal(number)
    return lives


def _send(processes, number):
    send(processes, number)
    return bool(processes)


def _is_runnable(pid):
    with contextlib.suppress(OSError):  # it has just ended
        stats = (path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/stat"))
        return any(stat.rpartition(") ")[2].startswith("R") for stat in stats)
    return False


def _is_crash(entry):
    return entry["action"] == "crash_worker"


def _is_rank(process):
    def inside(process):
        return bool(process.environ().keys() & {"PMI_RANK", "OMPI_COMM_WORLD_RANK"})

    with contextlib.suppress(psutil.Error):
        is_a_tasks = ledger.WORKER in process.environ()
        return inside(process) and not inside(process.parent()) and not is_a_tasks
    return False

"""The processes of one round, and each fault as a method."""

import contextlib
import random
import signal
import sys
import time

import psutil
from harness.pool import ELASTIC_MPI, Pool
from harness.processes import Processes, send

from chaoslib import ledger
from chaoslib.plan import COORDINATOR, LOST_AFTER, RESET, sections_stand_by
from elastic_mpi.transport.scheduler_file import NotReady, read_contact

MAX_KILL_GAP = 0.1
WORK_PATIENCE = 20
HELP = ("add", "add_standby", "await_work", "resume", "thaw")
COORDINATORS_FLAGS = ("--resume", "--lost-after", LOST_AFTER)


class Stage:
    def __init__(self, seed, folder):
        self.seed, self.folder = seed, folder
        self.scratch = folder / "scratch"
        self.processes = Processes(folder)
        self.pool = Pool(self.processes)
        self.cast = {}  # the newest process of each name
        self.coordinators = []  # those that are no section's
        self.client = None
        self.must_exit_cleanly = []
        self._frozen = []  # of the coordinator
        self._has_standbys = sections_stand_by(seed)

    def apply(self, fault):
        began = time.time()
        family = self.cast[fault.target].family() if fault.target in self.cast else []
        leads = fault.target == COORDINATOR or any(each in family for each in self._coordinator())
        getattr(self, fault.action)(fault.target)
        event = "help" if fault.action in HELP else "fault"
        ledger.write(event, action=fault.action, target=fault.target, began=began, leads=leads)

    def resume(self, name):
        """The client is started again only if it was killed."""
        if self._has_standbys and self.processes.started:
            self.add_standby(name)
        else:
            self.coordinators.append(self.pool.coordinator(*COORDINATORS_FLAGS))
        if self.client is None:
            assert self.pool.cli("wait").code == 0, "no coordinator has taken over"
            argv = [sys.executable, "-m", "chaoslib.workloads", self.seed, self.folder]
            self.client = self.processes.start("client", argv)

    def add_standby(self, name):
        self._has_standbys = True
        self.coordinators.append(self.pool.lone_standby(*COORDINATORS_FLAGS))

    def add(self, name):
        flags = ["--local-directory", self.scratch, "--preload", "chaoslib.ledger"]
        flags += ["--nthreads", self._random(name).choice((1, 1, 2))]
        start = self.pool.standby if sections_stand_by(self.seed) else self.pool.section
        self.cast[name] = start(name, 2, *flags, env={ledger.SECTION: name})

    def await_work(self, name):
        """Not for long: the pool may have no task for it."""
        deadline = time.monotonic() + WORK_PATIENCE
        while time.monotonic() < deadline:
            if any(entry["section"] == name for entry in ledger.read("start")):
                return
            time.sleep(0.25)

    def kill_at_once(self, name):
        self.cast[name].kill_all()

    def kill_one_by_one(self, name):
        chance, family = self._random(name), self.cast[name].family()
        for process in chance.sample(family, len(family)):
            send([process], signal.SIGKILL)
            time.sleep(chance.uniform(0, MAX_KILL_GAP))
        self.cast[name].kill_all()

    def kill_launcher(self, name):
        self.cast[name].signal(signal.SIGKILL)

    def kill_rank(self, name):
        """The launcher then ends the others."""
        ranks = [process for process in self.cast[name].family() if _is_rank(process)]
        if ranks:
            send([self._random(name).choice(ranks)], signal.SIGKILL)
        else:
            self.kill_at_once(name)

    def terminate_all(self, name):
        self.cast[name].signal_all(signal.SIGTERM)

    def terminate_launcher(self, name):
        self.cast[name].signal(signal.SIGTERM)

    def warn(self, name):
        # Before a rank has its handlers, the signal simply kills it.
        if len(self.workers(name)) == 2:
            self.must_exit_cleanly.append(self.cast[name])
        self.cast[name].signal(signal.SIGUSR1)

    def drain(self, name):
        """It is refused if the pool does not know the section yet, which then stays to the end."""
        argv = [ELASTIC_MPI, "drain", "--scheduler-file", self.pool.scheduler_file, name]
        self.processes.start("drain", argv)

    def freeze(self, name):
        if name == COORDINATOR:
            self._frozen = self._coordinator()
        send(self._frozen if name == COORDINATOR else self.cast[name].family(), signal.SIGSTOP)

    def thaw(self, name):
        send(self._frozen if name == COORDINATOR else self.cast[name].family(), signal.SIGCONT)

    def crash_worker(self, name):
        chance = self._random(name)
        if workers := self.workers(name):
            send([chance.choice(workers)], chance.choice((signal.SIGSEGV, signal.SIGKILL)))

    def kill_coordinator(self, name):
        self._end_coordinator(signal.SIGKILL)

    def terminate_coordinator(self, name):
        self._end_coordinator(signal.SIGTERM)

    def kill_client_and_coordinator(self, name):
        self._end_coordinator(signal.SIGKILL)
        self.client.kill_all()
        self.client = None

    def reset_client(self, name):
        if self.client and any(entry["pid"] == self.client.pid for entry in ledger.read("began")):
            self.client.signal(RESET)

    def workers(self, name):
        pids = {entry["pid"] for entry in ledger.read("worker") if entry["section"] == name}
        return [process for process in self.cast[name].family() if process.pid in pids]

    def _coordinator(self):
        """A list of the one that the scheduler file names, if that lives."""
        with contextlib.suppress(NotReady):
            pid = read_contact(self.pool.scheduler_file).pid
            running = (process for process in self.processes.started if process.running)
            return [each for process in running for each in process.family() if each.pid == pid]
        return []

    def _end_coordinator(self, number):
        send(found := self._coordinator(), number)
        for process in list(self.coordinators):
            if process.pid in [each.pid for each in found]:
                self.coordinators.remove(process)
                process.wait()

    def _random(self, name):
        return random.Random(f"{self.seed} {name}")


def _is_rank(process):
    def inside(process):
        return bool(process.environ().keys() & {"PMI_RANK", "OMPI_COMM_WORLD_RANK"})

    with contextlib.suppress(psutil.Error):
        return inside(process) and not inside(process.parent())
    return False

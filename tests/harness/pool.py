"""A pool of real processes on loopback, started the way that users start one."""

import contextlib
import functools
import json
import sys
from pathlib import Path

from elastic_mpi.fleet.local import LOOPBACK_FLAGS
from elastic_mpi.site.mpi.launchers import find_mpirun, identify
from harness.waiting import TIMEOUT, wait_until

BIN = Path(sys.executable).parent
ELASTIC_MPI = BIN / "elastic-mpi"


@functools.cache
def _launcher():
    path = find_mpirun()
    return [path, *LOOPBACK_FLAGS[identify(path)]]


def mpirun(ranks):
    return [*_launcher(), "-np", str(ranks)]


class Pool:
    def __init__(self, processes):
        self.processes = processes
        self.folder = processes.folder
        self.scheduler_file = self.folder / "scheduler.json"
        self.flags = ["--scheduler-file", self.scheduler_file, "--interface", "lo"]
        self._clients = []

    def coordinator(self, *flags, env=None):
        """Start a coordinator alone, and wait until it has written the scheduler file."""
        argv = [ELASTIC_MPI, "coordinator", *self.flags, "--no-dashboard"]
        argv += ["--dashboard-address", "127.0.0.1:0", *flags]
        process = self.processes.start("coordinator", argv, env)

        def published():
            assert process.running, process.output
            try:
                return f'"pid": {process.pid},' in self.scheduler_file.read_text()
            except FileNotFoundError:
                return False

        wait_until(published, "the scheduler file")
        return process

    def section(self, name, ranks=2, *flags, env=None, leads=False):
        """Start an mpirun of one-thread workers. With `leads`, rank 0 is the coordinator."""
        role = ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        argv = [*mpirun(ranks), ELASTIC_MPI, *self.flags, *(role if leads else ["--no-scheduler"])]
        argv += ["--nthreads", "1", *(["--name", name] if name else []), *flags]
        return self.processes.start(name or "section", argv, env)

    def standby(self, name, ranks=1, *flags, env=None):
        """A section of which any may hold the coordinator."""
        role = ["--standby", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        return self.section(name, ranks, *role, *flags, env=env)

    def lone_standby(self, *flags, env=None):
        argv = [ELASTIC_MPI, "coordinator", "--standby", *self.flags, "--no-dashboard"]
        argv += ["--dashboard-address", "127.0.0.1:0", *flags]
        return self.processes.start("standby", argv, env)

    def contact(self, after=None):
        """The scheduler file's, once it names a coordinator that is later than `after`."""
        from elastic_mpi.transport.scheduler_file import NotReady, read_contact

        def published():
            with contextlib.suppress(NotReady):
                contact = read_contact(self.scheduler_file)
                return contact if after is None or contact.epoch > after.epoch else None

        return wait_until(published, "a new coordinator")

    def wait_for_standbys(self, count):
        from elastic_mpi.transport.control import request

        def ready():
            return request(self.contact(), "status")["present"]["standbys"] == count

        wait_until(ready, f"{count} standbys")

    def client(self, workers=0):
        """A stock client, once the pool has that many workers."""
        from distributed import Client

        client = Client(scheduler_file=str(self.scheduler_file), timeout=TIMEOUT)
        self._clients.append(client)
        if workers:
            client.wait_for_workers(workers, timeout=TIMEOUT)
        return client

    def cli(self, verb, *arguments, env=None, timeout=TIMEOUT):
        """Run a command against this pool. The result has `.code` and `.output`."""
        argv = [ELASTIC_MPI, verb, "--scheduler-file", self.scheduler_file, *arguments]
        return self.processes.run(verb, argv, env, timeout=timeout)

    def json(self, verb, *arguments):
        done = self.cli(verb, "--json", *arguments)
        assert done.code == 0, done.output
        return json.loads(done.output)

    def history(self):
        """The live coordinator's `History`."""
        from elastic_mpi.core.history.fold import History
        from elastic_mpi.transport.control import request
        from elastic_mpi.transport.scheduler_file import read_contact

        reply = request(read_contact(self.scheduler_file), "status", timeout=TIMEOUT)
        return History.from_dict(reply["history"])

    def wait_for_state(self, section, *states):
        def reached():
            record = self.history().sections.get(section)
            return record if record and record.state in states else None

        return wait_until(reached, f"section {section} to be {' or '.join(states)}")

    def close(self):
        for client in self._clients:
            client.close(timeout=10)

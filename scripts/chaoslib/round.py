"""One round: a fresh pool, the planned faults, a calm, a clean stop, and the checks."""

import contextlib
import os
import resource
import shutil
import signal
import subprocess
import time

from harness.pool import BIN
from harness.waiting import wait_until

import elastic_mpi
from chaoslib import checks, ledger
from chaoslib.plan import COORDINATOR
from chaoslib.stage import Stage

FINISH_WITHIN = 120  # after the last fault
LEAVE_WITHIN = 30


class Round:
    def __init__(self, seed, plan, folder):
        self.plan, self.folder = plan, folder
        _isolate(folder)
        self.stage = Stage(seed, folder)

    def play(self):
        """Returns a summary, and the promises that were broken."""
        began, problems = time.monotonic(), []
        try:
            self._storm()
            self._calm()
            problems += self._stop()
        except AssertionError as error:
            problems.append(str(error))
            self._preserve_evidence()
        finally:
            # The harness prints each process's last lines as it ends them.
            with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
                for process in self.stage.processes.started:
                    process.kill_all()
                self.stage.processes.close()
        entries, histories = ledger.read(), list(self._histories())
        problems += checks.recomputed(entries)
        problems += checks.blamed(histories, entries)
        problems += checks.own_tracebacks(self.stage.processes.started)
        summary = (
            f"{len(ledger.read('fault'))} faults, {len(ledger.read('done'))} workloads, "
            f"{sum(history['tasks']['finished'] for history in histories)} tasks, "
            f"{sum(history['tasks']['interrupted'] for history in histories)} interrupted, "
            f"{sum(len(history['takeovers']) for history in histories)} takeovers, "
            f"{time.monotonic() - began:.0f} s"
        )
        return summary, problems

    def _storm(self):
        self.stage.resume(COORDINATOR)
        now = 0.0
        for fault in self.plan:
            time.sleep(fault.at - now)  # a slow fault delays the rest, and keeps their spacing
            now = fault.at
            self._require_health()
            self.stage.apply(fault)

    def _require_health(self):
        if client := self.stage.client:  # else it is down on purpose
            assert client.running, _last_words(client)
        for process in self.stage.coordinators:
            assert process.running or "took over" in process.output, _last_words(process)

    def _calm(self):
        stage = self.stage
        stage.add("calm")
        (self.folder / "calm").touch()
        wait_until(lambda: not stage.client.running, "the client: the pool hangs", FINISH_WITHIN)
        assert stage.client.wait() == 0, _last_words(stage.client)
        wait_until(lambda: len(stage.workers("calm")) == 2, "the last section's workers")

    def _stop(self):
        stage = self.stage
        ended = {fault.target for fault in self.plan if _ends_its_target(fault)}
        survivors = [process for name, process in stage.cast.items() if name not in ended]
        stop = stage.pool.cli("stop")
        assert stop.code == 0, _last_words(stop)
        for process in survivors + stage.coordinators + stage.must_exit_cleanly:
            if process.wait(LEAVE_WITHIN) != 0:
                yield _last_words(process)
        started = stage.processes.started
        with contextlib.suppress(AssertionError):  # the check after it names them
            wait_until(lambda: not any(checks.leftovers(started)), "leftovers", LEAVE_WITHIN)
        yield from checks.leftovers(started)
        yield from checks.scratch_left(stage.scratch)

    def _histories(self):
        """One, as each coordinator goes on with that of the last."""
        with contextlib.suppress(elastic_mpi.ElasticMPIError):  # it died before its journal
            yield elastic_mpi.read_history(self.stage.pool.scheduler_file)

    def _preserve_evidence(self):
        """Where every process is, since a hang leaves nothing in the logs."""
        if not (spy := shutil.which("py-spy")):
            return
        with (self.folder / "stacks.txt").open("w") as stacks:
            for process in self.stage.processes.started:
                for member in process.family():
                    print(f"--- {process.log.name}", file=stacks, flush=True)
                    command = [spy, "dump", "--nonblocking", "--pid", str(member.pid)]
                    subprocess.run(command, stdout=stacks, stderr=stacks, timeout=60)


def _ends_its_target(fault):
    return fault.action.startswith(("kill", "terminate", "warn"))


def _last_words(process):
    code = process.popen.returncode
    how = f"exited with {code}" if code >= 0 else f"died of {signal.Signals(-code).name}"
    last = process.output.strip().rpartition("\n")[2]
    return f"{process.log.name} {how}: {last:.300}"


def _isolate(folder):
    """Keep the round on loopback, and away from the user's key, settings and batch job."""
    for name in list(os.environ):
        if name.startswith(("DASK_", "SLURM_", "PBS_", "ELASTIC_MPI_")):
            del os.environ[name]
    (folder / "ledger.jsonl").touch()
    os.environ.update(
        {
            ledger.LEDGER: str(folder / "ledger.jsonl"),
            "ELASTIC_MPI_KEY_FILE": str(folder / "key"),
            "DASK_CONFIG": str(folder / "dask"),
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH'].removeprefix(f'{BIN}{os.pathsep}')}",
            "FI_PROVIDER": "tcp",
            "FI_TCP_IFACE": "lo",
            "UCX_TLS": "self,sm",
        }
    )
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

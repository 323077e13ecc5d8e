"""One round: a fresh pool, the planned faults, a calm, a clean stop, and the checks."""

import contextlib
import os
import resource
import shutil
import signal
import subprocess
import time
from pathlib import Path

from harness.pool import BIN
from harness.waiting import wait_until

import elastic_mpi
from chaoslib import checks, disk, ledger
from chaoslib.plan import COORDINATOR, Kind
from chaoslib.stage import Stage
from chaoslib.tally import Tally
from elastic_mpi.transport.epochs import Epochs

FINISH_WITHIN = 120  # after the last fault
LEAVE_WITHIN = 30
HOLD_BACK_AFTER = 5.0  # seconds in which no task has begun or ended
RECOVER_WITHIN = 20
POLL_INTERVAL = 0.25


class Round:
    def __init__(self, seed, plan, folder):
        self.plan, self.folder = plan, folder
        _isolate(folder, Kind(seed))
        self.stage = Stage(seed, folder)
        self._now = 0.0  # in the plan

    def play(self):
        """Returns a tally, and the promises that were broken."""
        problems = []
        try:
            self._storm()
            self._calm()
            problems += self._stop()
        except AssertionError as error:
            problems.append(str(error))
            self._preserve_evidence()
        finally:
            refused = sum(drain.popen.poll() != 0 for drain in self.stage.drains)
            self._clear_up()
        entries, histories = self.stage.ledger.read(), list(self._histories())
        problems += checks.recomputed(entries)
        problems += checks.repeated(entries)
        problems += checks.standstills(entries)
        problems += checks.shared_locks(entries)
        problems += checks.overlapping(entries)
        problems += checks.changed_files(entries)
        problems += checks.stopped_needlessly(entries)
        problems += checks.blamed(histories, entries)
        problems += checks.own_tracebacks(self.stage.processes.started)
        return Tally.of_round(entries, refused, self._changes_of_coordinator()), problems

    def _storm(self):
        self.stage.resume(COORDINATOR)
        steps, begun = list(self.plan), 0
        while steps:
            if steps[0].incident > begun and self._is_silent():
                # The next fault could free a pool that hangs, and so hide that it did.
                for step in [step for step in steps if step.incident <= begun]:
                    steps.remove(step)
                    self._take(step)
                self._await_recovery()
                self._now = steps[0].at
            begun = max(begun, steps[0].incident)
            self._take(steps.pop(0))

    def _take(self, step):
        time.sleep(max(0, step.at - self._now))  # a slow step delays the rest, and keeps their gaps
        self._now = step.at
        self._require_health()
        self.stage.apply(step)

    def _is_silent(self):
        signs = self.stage.ledger.read("start", "end", "done")
        return not signs or time.time() - signs[-1]["at"] > HOLD_BACK_AFTER

    def _await_recovery(self):
        """On a loaded machine an import alone can take long, so only idle time counts."""
        idle, deadline = 0.0, time.monotonic() + FINISH_WITHIN
        while self._is_silent():
            self._require_health()
            assert idle < RECOVER_WITHIN, f"no task began in {idle:.0f} idle s: the pool hangs"
            assert time.monotonic() < deadline, (
                f"no task began in {FINISH_WITHIN} s: the pool spins"
            )
            time.sleep(POLL_INTERVAL)
            idle += 0 if self.stage.is_computing() else POLL_INTERVAL

    def _require_health(self):
        if client := self.stage.client:  # else it is down on purpose
            assert client.running, _last_words(client)
        for process in self.stage.coordinators:
            assert process.running or "took over" in process.output, _last_words(process)

    def _calm(self):
        stage = self.stage
        stage.add("calm")  # it clears away the scratch folders of those that were killed
        (self.folder / "calm").touch()
        wait_until(lambda: not stage.client.running, "the client: the pool hangs", FINISH_WITHIN)
        assert stage.client.wait() == 0, _last_words(stage.client)
        wait_until(lambda: stage.is_complete("calm"), "the last section's workers")

    def _stop(self):
        stage = self.stage
        ended = {step.target for step in self.plan if _ends_its_target(step)}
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

    def _clear_up(self):
        # The harness prints each process's last lines as it ends them.
        with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
            for process in self.stage.processes.started:
                process.kill_all()
            self.stage.processes.close()

    def _changes_of_coordinator(self):
        return max(0, Epochs(self.stage.pool.scheduler_file).highest() - 1)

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


def _ends_its_target(step):
    return step.action.startswith(("kill", "terminate", "warn"))


def _last_words(process):
    code = process.popen.returncode
    how = f"exited with {code}" if code >= 0 else f"died of {signal.Signals(-code).name}"
    last = process.output.strip().rpartition("\n")[2]
    return f"{process.log.name} {how}: {last:.300}"


def _isolate(folder, kind):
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
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or every rank compiles the package again
    if kind.has_disk_faults:
        os.environ[disk.FOLDER] = str(folder / "scheduler.json.state")
        if kind.link_error:
            os.environ[disk.LINK_ERROR] = str(kind.link_error)
        os.environ["PYTHONPATH"] += f"{os.pathsep}{Path(__file__).with_name('startup')}"
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

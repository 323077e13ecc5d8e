"""The one owner of every process that a test starts."""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
import uuid

import psutil

from harness.waiting import TIMEOUT, wait_until

# Inherited through any number of forks and sessions, so even an orphan can be traced.
MARK = "TEST_PROCESS_MARK"


def marked(prefix):
    """The live processes whose mark starts with `prefix`."""
    found, wanted = [], f"\0{MARK}={prefix}".encode()
    for pid in psutil.pids():
        # As bytes: to parse every environment takes several times as long.
        with contextlib.suppress(OSError, psutil.Error), open(f"/proc/{pid}/environ", "rb") as file:
            if wanted in b"\0" + file.read():
                found.append(psutil.Process(pid))
    return found


def send(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


class Process:
    def __init__(self, name, argv, env, cwd, log, mark):
        self.name, self.log, self._mark = name, log, mark
        with log.open("wb") as output:
            self.popen = subprocess.Popen(
                [str(word) for word in argv],
                env={**env, MARK: mark},
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        self.pid = self.popen.pid

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    @property
    def running(self):
        return self.popen.poll() is None

    def family(self):
        """It and all that it started, orphans too."""
        return marked(self._mark)

    def signal(self, number):
        self.popen.send_signal(number)

    def signal_all(self, number):
        send(self.family(), number)

    def kill_all(self):
        """As at one instant: none of them gets to see the end of another, and to report it."""

        def gone():
            family = sorted(self.family(), key=lambda process: (process.create_time(), process.pid))
            send(family, signal.SIGSTOP)
            # Parents last, as the kernel wakes a stopped group that has lost its parent.
            send(reversed(family), signal.SIGKILL)
            return not family

        wait_until(gone, f"the end of {self.name}")
        self.popen.wait()

    def wait(self, timeout=TIMEOUT):
        wait_until(lambda: not self.running, f"{self.name} to exit", timeout)
        return self.popen.returncode

    def wait_for_output(self, text, timeout=TIMEOUT):
        wait_until(lambda: text in self.output, f"{text!r} from {self.name}", timeout)


class Processes:
    def __init__(self, folder):
        self.folder = folder
        self.started = []
        self._mark = uuid.uuid4().hex
        # Short, as MPI puts sockets there, and private, as a killed mpirun leaves files behind.
        self._temporary = tempfile.mkdtemp(prefix="em-")

    def start(self, name, argv, env=None, cwd=None):
        """Start a process in a session of its own. `env` adds to the test's environment."""
        number = len(self.started)
        temporary = os.path.join(self._temporary, str(number))
        os.mkdir(temporary)
        own = {"TMPDIR": temporary, "OMPI_MCA_btl_sm_backing_directory": temporary}
        process = Process(
            name,
            argv,
            {**os.environ, **own, **(env or {})},
            cwd or self.folder,
            self.folder / f"{number}-{name}.log",
            f"{self._mark}-{number}-",
        )
        process.temporary = temporary
        self.started.append(process)
        return process

    def run(self, name, argv, env=None, cwd=None, timeout=TIMEOUT):
        """Run a process to its end. The result has `.code` and `.output`."""
        process = self.start(name, argv, env, cwd)
        process.code = process.wait(timeout)
        return process

    def close(self):
        """End what still runs. Fail if anything has outlived the process that started it."""
        try:
            ended = [process for process in self.started if not process.running]
            for process in self.started:
                if process not in ended:
                    process.kill_all()
            try:
                wait_until(lambda: not marked(self._mark), "leftovers to end", timeout=15)
            except AssertionError:
                leaked = [process.as_dict(["pid", "cmdline"]) for process in marked(self._mark)]
                raise AssertionError(f"leaked processes: {leaked}") from None
        finally:
            for process in self.started:
                process.kill_all()
                print(f"--- {process.name} ---\n{process.output[-8000:]}")
            shutil.rmtree(self._temporary, ignore_errors=True)

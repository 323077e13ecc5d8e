"""Tasks that leave a trace of each start, and end when the test says so."""

import ctypes
import os
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import NamedTuple

from distributed import Worker, get_worker

from harness.stopwatch import declare
from harness.waiting import wait_until

LONGEST = 150  # so that no task outlasts a test that has failed
SLOW = 0.1  # long enough for a result of a few MB to be worth a copy


class Start(NamedTuple):
    task: str
    worker: str
    pid: int

    @property
    def section(self):
        return self.worker.rpartition("-")[0]


class Gate:
    """Its methods are the tasks. They return their argument."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.folder.mkdir(exist_ok=True)

    def starts(self, task=None):
        log = self.folder / "starts"
        rows = [line.split() for line in log.read_text().splitlines()] if log.exists() else []
        starts = [Start(name, worker, int(pid)) for name, worker, pid in rows]
        return [start for start in starts if task is None or start.task == str(task)]

    def wait_for_starts(self, count, task=None):
        wait_until(lambda: len(self.starts(task)) >= count, f"{count} starts")
        return self.starts(task)

    def open(self, task="all"):
        (self.folder / f"open-{task}").touch()

    def is_open(self, task):
        return (self.folder / "open-all").exists() or (self.folder / f"open-{task}").exists()

    def note(self, task, *inputs):
        with (self.folder / "starts").open("a") as log:
            log.write(f"{task} {get_worker().name} {os.getpid()}\n")
        return task

    def hold(self, task, *inputs):
        declare(0 if self.is_open(task) else SLOW)
        self.note(task)
        wait_until(lambda: self.is_open(task), "the gate", LONGEST)
        return task

    def hold_by_attempt(self, task):
        """Each attempt has a gate of its own, TASK-1 and so on, and returns its number."""
        attempt = len(self.starts(self.note(task)))
        wait_until(lambda: self.is_open(f"{task}-{attempt}"), "the gate", LONGEST)
        return attempt

    def hold_the_gil(self, task):
        """One call of C that keeps the GIL throughout."""
        self.note(task)
        ctypes.PyDLL(None).system(self._waiting_command(task).encode())
        return task

    def hold_in_subprocess(self, task, check):
        child = subprocess.Popen(["sh", "-c", self._waiting_command(task)])
        (self.folder / f"child-{child.pid}").touch()
        self.note(task)
        if child.wait() and check:
            raise RuntimeError(f"the subprocess ended with {child.returncode}")
        return task if self.is_open(task) else "cut short"

    def children(self):
        return [int(path.name.partition("-")[2]) for path in self.folder.glob("child-*")]

    def _waiting_command(self, task):
        opened = f"[ -e '{self.folder}/open-all' -o -e '{self.folder}/open-{task}' ]"
        return f"i=0; until {opened} || [ $i -gt {LONGEST * 10} ]; do sleep 0.1; i=$((i+1)); done"

    def slow(self, task, result):
        time.sleep(SLOW)
        declare(SLOW)
        self.note(task)
        return result

    def big(self, task, nbytes):
        self.note(task)
        return bytes([task % 256]) * nbytes

    def fail_until(self, task, start):
        self.note(task)
        if len(self.starts(task)) < start:
            raise ValueError(f"start {len(self.starts(task))}")
        return task

    def crash(self, task, how):
        self.note(task)
        crash(how)

    def crash_in_company(self, task, company):
        self.note(task)
        if len(self.starts(task)) == 1:
            self.wait_for_starts(company + 1)
        crash("segfault")


def crash(how):
    if how == "segfault":
        ctypes.string_at(0)
    elif how == "exit":
        os._exit(7)
    elif how == "sys.exit":
        sys.exit(3)
    elif how == "kill":
        os.kill(os.getpid(), 9)
    elif how == "memory":
        hoard = []
        for _ in range(100):
            hoard.append(b"x" * 10**7)
            time.sleep(0.005)
        time.sleep(LONGEST)


def _on_a_worker():
    """The process of the tests can have closed ones, from tests/engine."""
    return any(worker.status.name == "running" for worker in Worker._instances)


class Mine:
    """Crashes any worker that unpickles it."""

    def __reduce__(self):
        return _step_on, ()


def _step_on():
    if _on_a_worker():
        crash("segfault")
    return Mine()


class Witness:
    """A worker unpickles it as the name of the thread that does so."""

    def __init__(self, fails=False):
        self.fails = fails

    def __reduce__(self):
        return _testify, (self.fails,)


def _testify(fails):
    if _on_a_worker() and fails:
        raise ImportError("only on workers")
    return threading.current_thread().name if _on_a_worker() else Witness(fails)

"""The guard of one rank of a task's MPI program. The launcher starts it in the rank's place.

The guard puts the rank on its cores and GPUs, and keeps a connection to the task: it passes on
the signals that come through that, reports the rank's end, and kills the rank when it closes.
It also keeps asking the task for a lease, so that the rank cannot outlive a cut or a suspension.
Launchers do these things each in its own way, and leave ranks behind when they are killed.
"""

from __future__ import annotations

import base64
import contextlib
import ctypes
import json
import math
import os
import select
import signal
import socket
import sys
import time
import zlib
from typing import Any, NoReturn

if __name__ == "__main__":  # It starts without site-packages, which is far quicker.
    sys.path.append(os.path.abspath(f"{__file__}/../../.."))

from elastic_mpi.site.processes import process_tree
from elastic_mpi.site.processes.fence import Fence

PLAN = "ELASTIC_MPI_PLAN"
CONNECT_SECONDS = 60.0
WATCH_EVERY = 0.2
RENEW_EVERY = 2.0
# Some orphans, such as a compressor, end by themselves once their input has closed.
ORPHANS_GRACE = 1.0
_FORWARDED = {signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def pack(plan: dict[str, Any]) -> str:
    """Compress a plan for a variable, which may have 128 kB. A large plan repeats itself."""
    return base64.b64encode(zlib.compress(json.dumps(plan).encode())).decode()


def main() -> int:
    """Run the rank that the plan in the environment describes, and return its exit code."""
    signal.pthread_sigmask(signal.SIG_SETMASK, _FORWARDED)
    plan = json.loads(zlib.decompress(base64.b64decode(os.environ.pop(PLAN))))
    launchers_child, alive = os.pipe()
    if guard := os.fork():  # This process stays for the launcher to kill, and the guard tidies up.
        return _shell_exit_code(os.waitstatus_to_exitcode(os.waitpid(guard, 0)[1]))
    os.close(alive)
    os.setsid()
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
    with socket.create_connection(tuple(plan["task"]), CONNECT_SECONDS) as task:
        task.sendall(f"{plan['token']}\n".encode())
        try:
            rank = _GuardedRank(plan, task)
            code = rank.watch(launchers_child)
            _tell(task, ["ended", time.time(), code, rank.fence.has_fired, rank.may_hear])
            if code is not None:
                _wait_for_orphans()
        finally:
            _kill_all()
    return _shell_exit_code(-signal.SIGKILL if code is None else code)


def _start(plan: dict[str, Any]) -> int:
    if pid := os.fork():
        with contextlib.suppress(OSError):  # Whichever of the two comes first does it.
            os.setpgid(pid, pid)
        return pid
    try:
        os.setpgid(0, 0)
        _exec_rank(plan)
    except Exception as error:
        where = f"{plan['executable']} on {socket.gethostname()}"
        print(f"elastic-mpi: {where} cannot start: {error!r}", file=sys.stderr)
    os._exit(127)


def _exec_rank(plan: dict[str, Any]) -> NoReturn:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    ranks = plan["ranks"]
    if len({rank["node"] for rank in ranks}) > 1:
        node = os.environ["SLURMD_NODENAME"] if plan["by_srun"] else socket.gethostname()
        ranks = [rank for rank in ranks if rank["node"] == node]
    own = ranks[int(next(os.environ[name] for name in plan["local_ranks"] if name in os.environ))]
    os.sched_setaffinity(0, own["cpus"])
    shut_out, ordinary = plan["shield"]
    for number in shut_out:
        signal.signal(number, signal.SIG_IGN)
    for number in (*ordinary, signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores those two.
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, shut_out)
    os.execvpe(plan["executable"], plan["argv"], os.environ | own["variables"])


class _GuardedRank:
    """The guarded rank. It starts when the task has granted the first lease."""

    def __init__(self, plan: dict[str, Any], task: socket.socket) -> None:
        self._plan = plan
        self._task = task
        self._pid = 0
        self._heard = b""
        self._ask_at = 0.0
        self.fence = Fence(-math.inf)
        self.may_hear = False  # It may notice one of the signals that it was to be shielded from.

    def watch(self, launchers_child: int) -> int | None:
        """Return the rank's exit code, or None if it is to be killed."""
        wake, waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        while not self.fence.has_fired:
            if self._pid:
                has_ended, status = os.waitpid(self._pid, os.WNOHANG)
                if has_ended:
                    return os.waitstatus_to_exitcode(status)
            now = time.monotonic()
            if now >= self._ask_at:
                self._ask_at = math.inf
                _tell(self._task, ["lease", now])
            sources = [wake, self._task.fileno(), launchers_child]
            ready, _, _ = select.select(sources, [], [], WATCH_EVERY)
            if wake in ready:
                os.read(wake, 4096)
            elif launchers_child in ready or (ready and not self._receive()):
                break
            family = process_tree.with_descendants([os.getpid()])[1:]
            self.fence.set_targets({-group for group in process_tree.groups_of(family)})
            if not ready:  # Before that, the rank may not have its signals yet.
                self.may_hear |= process_tree.any_receives(family, self._plan["shield"][0])
        return None

    def _receive(self) -> bool:
        """Act on the task's messages, and return whether the task is still there."""
        try:
            data = self._task.recv(4096)
        except OSError:
            return False
        *lines, self._heard = (self._heard + data).split(b"\n")
        for kind, value in map(json.loads, lines):
            if kind == "lease":
                self.fence.postpone(value)
                now = time.monotonic()
                self._ask_at = now + min(RENEW_EVERY, (value - now) / 8)
            self._pid = self._pid or _start(self._plan)
            if kind == "signal":
                os.kill(self._pid, value)
        return bool(data)


def _tell(task: socket.socket, message: list[Any]) -> None:
    with contextlib.suppress(OSError):  # The task has gone.
        task.sendall(f"{json.dumps(message)}\n".encode())


def _wait_for_orphans() -> None:
    deadline = time.monotonic() + ORPHANS_GRACE
    with contextlib.suppress(ChildProcessError):
        while time.monotonic() < deadline:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                time.sleep(0.01)


def _kill_all() -> None:
    """Kill and reap all descendants. The children of those that die become the guard's own."""
    with contextlib.suppress(ChildProcessError):
        while True:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                process_tree.signal_all(process_tree.children(os.getpid()), signal.SIGKILL)
                time.sleep(0.005)


def _shell_exit_code(code: int) -> int:
    return 128 - code if code < 0 else code


if __name__ == "__main__":
    try:
        sys.exit(main())
    except OSError as error:
        sys.exit(f"elastic-mpi: A rank on {socket.gethostname()} cannot reach its task: {error}")

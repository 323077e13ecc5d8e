"""One rank of a task's MPI program, as its launcher starts it on each node.

The guard puts the rank on its cores and GPUs, and keeps a connection to the task: it passes on
the signals that come through that, reports the rank's end, and kills the rank when it closes.
Launchers do these things each in its own way, and leave ranks behind when they are killed.
"""

from __future__ import annotations

import base64
import contextlib
import ctypes
import json
import os
import select
import signal
import socket
import sys
import time
import zlib
from typing import Any, NoReturn

PLAN = "ELASTIC_MPI_PLAN"
CONNECT_SECONDS = 60.0
PROBE_EVERY = 10  # Linux gives up on a silent node after nine probes
ORPHANS_GRACE = 1.0  # for those that end with their input: a compressor, for one
_FORWARDED = {signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def pack(plan: dict[str, Any]) -> str:
    """A variable may have 128 kB, and a plan for thousands of ranks repeats itself."""
    return base64.b64encode(zlib.compress(json.dumps(plan).encode())).decode()


def main() -> int:
    signal.pthread_sigmask(signal.SIG_SETMASK, _FORWARDED)
    plan = json.loads(zlib.decompress(base64.b64decode(os.environ.pop(PLAN))))
    launchers_child, alive = os.pipe()
    if guard := os.fork():  # this process stays for the launcher to kill, and the guard tidies up
        return _as_a_shell_would(os.waitstatus_to_exitcode(os.waitpid(guard, 0)[1]))
    os.close(alive)
    os.setsid()
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
    with socket.create_connection(tuple(plan["task"]), CONNECT_SECONDS) as task:
        task.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
            task.setsockopt(socket.IPPROTO_TCP, option, PROBE_EVERY)
        task.sendall(plan["token"].encode())
        try:
            code = _watch(_start(plan), task, launchers_child)
            with contextlib.suppress(OSError):  # the task has gone
                task.sendall(f"{json.dumps([time.time(), code])}\n".encode())
            if code is not None:
                _wait_for_orphans()
        finally:
            _kill_all()
    return _as_a_shell_would(-signal.SIGKILL if code is None else code)


def _start(plan: dict[str, Any]) -> int:
    if pid := os.fork():
        return pid
    try:
        _become_the_rank(plan)
    except Exception as error:
        where = f"{plan['executable']} on {socket.gethostname()}"
        print(f"elastic-mpi: {where} cannot start: {error!r}", file=sys.stderr)
    os._exit(127)


def _become_the_rank(plan: dict[str, Any]) -> NoReturn:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    ranks = plan["ranks"]
    if len({rank["node"] for rank in ranks}) > 1:
        node = os.environ["SLURMD_NODENAME"] if plan["by_srun"] else socket.gethostname()
        ranks = [rank for rank in ranks if rank["node"] == node]
    own = ranks[int(next(os.environ[name] for name in plan["local_ranks"] if name in os.environ))]
    os.sched_setaffinity(0, own["cpus"])
    ignored, blocked, ordinary = plan["shield"]
    for number in ignored:
        signal.signal(number, signal.SIG_IGN)
    for number in (*ordinary, signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores those two
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
    os.execvpe(plan["executable"], plan["argv"], os.environ | own["variables"])


def _watch(rank: int, task: socket.socket, launchers_child: int) -> int | None:
    """The rank's exit code, or None if it is to be killed."""
    wake, waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    while not (ended := os.waitpid(rank, os.WNOHANG))[0]:
        ready, _, _ = select.select([wake, task.fileno(), launchers_child], [], [])
        if wake in ready:
            os.read(wake, 4096)
            continue
        numbers = b""
        with contextlib.suppress(OSError):  # the task's node has gone
            numbers = task.recv(16) if task.fileno() in ready else b""
        if not numbers:
            return None
        for number in numbers:
            os.kill(rank, number)
    return os.waitstatus_to_exitcode(ended[1])


def _wait_for_orphans() -> None:
    deadline = time.monotonic() + ORPHANS_GRACE
    with contextlib.suppress(ChildProcessError):
        while time.monotonic() < deadline:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                time.sleep(0.01)


def _kill_all() -> None:
    """The children of those that die become the guard's own."""
    with contextlib.suppress(ChildProcessError):
        while True:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                for pid in filter(_is_a_child, filter(str.isdecimal, os.listdir("/proc"))):
                    os.kill(int(pid), signal.SIGKILL)
                time.sleep(0.005)


def _is_a_child(pid: str) -> bool:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return file.read().rpartition(b")")[2].split()[1:2] == [b"%d" % os.getpid()]
    except OSError:  # it has just ended
        return False


def _as_a_shell_would(code: int) -> int:
    return 128 - code if code < 0 else code


if __name__ == "__main__":
    try:
        sys.exit(main())
    except OSError as error:
        sys.exit(f"elastic-mpi: A rank on {socket.gethostname()} cannot reach its task: {error}")

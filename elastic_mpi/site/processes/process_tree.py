"""Finds and kills the descendants of processes. It needs only Python's own modules."""

from __future__ import annotations

import contextlib
import os
import re
import signal
from collections.abc import Collection, Iterable

_LISTS_CHILDREN = os.path.exists("/proc/thread-self/children")


def read_proc(pid: int, name: str) -> bytes:
    """Read a file of a process in /proc. It is empty if the process has ended."""
    try:
        with open(f"/proc/{pid}/{name}", "rb") as file:
            return file.read()
    except OSError:
        return b""


def children_of_thread(pid: int, thread: int) -> list[int]:
    return list(map(int, read_proc(pid, f"task/{thread}/children").split()))


def children(pid: int) -> list[int]:
    if not _LISTS_CHILDREN:
        return [each for each in _everyone() if _parent_of(each) == pid]
    try:
        threads = os.listdir(f"/proc/{pid}/task")
    except OSError:  # It has just ended.
        return []
    return [child for thread in threads for child in children_of_thread(pid, int(thread))]


def _everyone() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdecimal()]


def _parent_of(pid: int) -> int | None:
    fields = read_proc(pid, "stat").rpartition(b")")[2].split()
    return int(fields[1]) if fields else None


def adopted(pid: int) -> list[int]:
    """List the children of a process's main thread, among which are the orphans that it adopts."""
    return children_of_thread(pid, pid) if _LISTS_CHILDREN else children(pid)


def with_descendants(pids: Iterable[int]) -> list[int]:
    family = list(pids)
    for pid in family:
        family += children(pid)
    return family


def with_variable(assignment: str) -> list[int]:
    """Find the processes that began with this `NAME=value` in their environment."""
    wanted = assignment.encode()
    return [pid for pid in _everyone() if wanted in read_proc(pid, "environ").split(b"\0")]


def groups_of(pids: Iterable[int]) -> set[int]:
    """Find the process groups of these processes, but for the caller's own."""
    groups = set()
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            groups.add(os.getpgid(pid))
    return groups - {os.getpgrp()}


def stop_with_descendants(pids: Iterable[int]) -> list[int]:
    """Stop each process before listing its children, so that none can start one that is missed."""
    family = list(pids)
    for pid in family:
        signal_all([pid], signal.SIGSTOP)
        family += children(pid)
    return family


def any_receives(pids: Iterable[int], numbers: Collection[int]) -> bool:
    """Return whether any of these processes neither ignores nor blocks one of these signals."""
    for pid in pids:
        if masks := re.search(rb"SigBlk:\s*(\w+)\sSigIgn:\s*(\w+)", read_proc(pid, "status")):
            unheard = int(masks[1], 16) | int(masks[2], 16)
            if any(not unheard >> (number - 1) & 1 for number in numbers):
                return True
    return False


def signal_all(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        # The process may have ended, or be setuid.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)

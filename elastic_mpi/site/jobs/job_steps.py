"""Cancels the Slurm steps of a killed `srun`, whose processes are not its descendants."""

from __future__ import annotations

import os
import re
import signal
import socket
import threading
from collections.abc import Collection, Iterable

from elastic_mpi.site.jobs.batch import output_of
from elastic_mpi.site.processes import process_tree

_STEP = re.compile(r"StepId=(\S+).*?SrunHost:Pid=([^\s:.]+)\S*:(\d+)", re.DOTALL)


def sruns_among(pids: Iterable[int]) -> set[int]:
    if "SLURM_JOB_ID" not in os.environ:
        return set()
    return {pid for pid in pids if process_tree.read_proc(pid, "comm") == b"srun\n"}


def cancel_steps_of(sruns: Collection[int]) -> None:
    """Cancel the steps that these processes of this node have started in this job."""
    if not sruns:
        return
    listing = output_of("scontrol", "show", "step", os.environ["SLURM_JOB_ID"]) or ""
    here = socket.gethostname().partition(".")[0]
    found = _STEP.findall(listing)
    if steps := [step for step, host, pid in found if host == here and int(pid) in sruns]:
        output_of("scancel", "--signal=KILL", *steps)


def cancel_in_the_background(sruns: Collection[int]) -> threading.Thread:
    """Call `cancel_steps_of` for a rank, which must not wait for Slurm."""
    thread = threading.Thread(target=cancel_steps_of, args=[sruns], daemon=True)
    thread.start()
    return thread


def kill_with_descendants(pids: Iterable[int]) -> set[int]:
    """Kill these processes and their descendants. Return the sruns, for `cancel_steps_of`."""
    family = process_tree.stop_with_descendants(pids)
    sruns = sruns_among(family)
    process_tree.signal_all(reversed(family), signal.SIGKILL)
    return sruns

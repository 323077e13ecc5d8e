"""Runs `elastic-mpi launch` in the batch shell's place, so that every warning reaches the ranks.

A launcher answers SIGTERM by killing its ranks within a second or two, but passes SIGUSR1 on. So
the launcher runs with SIGTERM blocked, and each warning reaches it as SIGUSR1.
"""

from __future__ import annotations

import contextlib
import math
import os
import signal
import sys
import tempfile
import time
from collections.abc import Sequence

from elastic_mpi.launch import exit_file
from elastic_mpi.launch.flags import adapt
from elastic_mpi.launch.launcher import RunningLauncher
from elastic_mpi.launch.sentinel import NoSentinel, Sentinel
from elastic_mpi.site.jobs.batch import BatchJob, current_job, job_fields, output_of
from elastic_mpi.site.mpi.launchers import Launcher, identify
from elastic_mpi.site.processes.signals import ENDINGS, WARNINGS

_AWAITED = ENDINGS | {signal.SIGCHLD}

STEP = 0.25
# A launcher drops a signal until it has started its ranks, so for this long it is told again.
STARTUP_TIME = 120.0
REPEAT_AFTER = 3.0
INTERRUPT_TIMEOUT = 5.0


def launch(command: Sequence[str]) -> int:
    """Run a launcher to its end, and return its exit code."""
    signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
    kind = identify(command[0])
    job = current_job()
    slurm_job = job if job and job.system == "slurm" else None
    argv, environment = adapt(kind, command, os.environ)
    with contextlib.ExitStack() as stack:
        exit_codes = None
        sentinel = None
        if kind is Launcher.OPEN_MPI_4:
            exit_codes = stack.enter_context(tempfile.NamedTemporaryFile(prefix="elastic-mpi-"))
            environment[exit_file.VARIABLE] = exit_codes.name
        launcher = RunningLauncher(argv, environment)
        # The ranks of srun are a step themselves, and hear of a preemption first hand.
        if slurm_job and kind is not Launcher.SRUN:
            try:
                sentinel = stack.enter_context(contextlib.closing(Sentinel()))
            except NoSentinel as error:
                _say_no_sentinel(error)
        code = _supervise(launcher, sentinel, kind)
        if exit_codes and not code:
            code = int(exit_codes.read() or 0)
    if slurm_job:
        _requeue_if_preempted(slurm_job)
    return 128 - code if code < 0 else code


def _supervise(launcher: RunningLauncher, sentinel: Sentinel | None, kind: Launcher) -> int:
    """Pass warnings on until the launcher ends, and return its exit code."""
    born_at = time.monotonic()
    warned = False
    warn_at = math.inf
    unheard = 0
    while (code := launcher.poll()) is None:
        received = signal.sigtimedwait(_AWAITED, STEP)
        now = time.monotonic()
        warning = None
        if received and received.si_signo in WARNINGS:
            warning = f"Got {signal.Signals(received.si_signo).name}"
        elif received and received.si_signo == signal.SIGINT:
            return _interrupt(launcher, kind)
        try:
            if sentinel and sentinel.was_signalled():
                warning = "Slurm signalled the job's steps"
                sentinel = None
        except NoSentinel as error:
            _say_no_sentinel(error)
            sentinel = None
        if warning and not warned:
            _say(f"{warning}, so the section drains.")
            warned = True
            warn_at = now
        if now >= warn_at:
            if launcher.warn():
                warn_at = now + REPEAT_AFTER if now - born_at < STARTUP_TIME else math.inf
            else:
                unheard += 1
                if unheard == REPEAT_AFTER // STEP:
                    _say("The launcher does not take SIGUSR1, so its ranks cannot be warned.")
    return code


def _interrupt(launcher: RunningLauncher, kind: Launcher) -> int:
    launcher.interrupt()
    if kind is Launcher.SRUN:  # It takes a lone SIGINT for a question.
        time.sleep(0.2)
        launcher.interrupt()
    deadline = time.monotonic() + INTERRUPT_TIMEOUT
    while launcher.poll() is None and time.monotonic() < deadline:
        time.sleep(0.02)
    launcher.kill()
    return -signal.SIGINT


def _requeue_if_preempted(job: BatchJob) -> None:
    """Requeue a preempted job that has drained, because Slurm would take it for finished."""
    # BatchFlag is a count of launches, and 0 for an interactive job.
    match job_fields(job, "State", "PreemptTime", "Requeue", "BatchFlag"):
        case ["RUNNING", preempted, "1", launches] if _is_set(preempted) and _is_set(launches):
            _say(f"Job {job.id} was preempted, and goes back into the queue.")
            if output_of("scontrol", "requeue", job.id) is None:
                _say(f"'scontrol requeue {job.id}' failed, so the job ends here.")
        case None:
            _say(f"squeue does not say whether job {job.id} was preempted, so it is not requeued.")


def _is_set(field: str) -> bool:
    return field.isdecimal() and int(field) > 0


def _say_no_sentinel(why: NoSentinel) -> None:
    _say(
        f"Cannot keep a job step to listen for preemption ({why}). The ranks may learn of it "
        "up to 30 s late."
    )


def _say(text: str) -> None:
    with contextlib.suppress(OSError):  # A full disk or a closed terminal must not stop the drain.
        print(f"elastic-mpi: {text}", file=sys.stderr, flush=True)

"""`elastic-mpi launch`: stands in for the batch shell, so that every warning reaches the ranks.

A launcher answers SIGTERM by killing its ranks within a second or two, but passes SIGUSR1 on. So
the launcher runs with SIGTERM blocked, and each warning reaches it as SIGUSR1.
"""

from __future__ import annotations

import contextlib
import ctypes
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence

from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.launch import exit_file
from elastic_mpi.launch.flags import adapt
from elastic_mpi.site.batch import Job, current_job, job_fields, output_of
from elastic_mpi.site.launchers import Launcher, identify
from elastic_mpi.site.signals import ENDINGS, WARNINGS

_AWAITED = ENDINGS | {signal.SIGCHLD}

# A launcher that has not yet started its ranks drops a signal, so a young one is told again.
YOUTH = 120.0
REPEAT_AFTER = 3.0
INTERRUPT_PATIENCE = 5.0
_PR_SET_PDEATHSIG = 1


def launch(command: Sequence[str]) -> int:
    """Run a launcher to its end, and return its exit code."""
    signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
    kind, job = identify(command[0]), current_job()
    slurm_job = job if job and job.system == "slurm" else None
    argv, environment = adapt(kind, command, os.environ)
    with contextlib.ExitStack() as stack:
        exit_codes = None
        if kind is Launcher.OPEN_MPI_4:
            exit_codes = stack.enter_context(tempfile.NamedTemporaryFile(prefix="elastic-mpi-"))
            environment[exit_file.VARIABLE] = exit_codes.name
        launcher = _start(argv, environment)
        # srun's ranks are a step themselves, and hear of preemption first hand.
        wanted = slurm_job is not None and kind is not Launcher.SRUN
        code = _supervise(launcher, stack.enter_context(_sentinel(wanted=wanted)), kind)
        if exit_codes and not code:
            code = int(exit_codes.read() or 0)
    if slurm_job:
        _requeue_if_preempted(slurm_job)
    return 128 - code if code < 0 else code


def _start(argv: list[str], environment: dict[str, str]) -> subprocess.Popen[bytes]:
    try:
        return subprocess.Popen(argv, env=environment, preexec_fn=_shield)
    except OSError as error:
        raise ElasticMPIError(
            f"Cannot run {argv[0]!r}: {error.strerror}. Load your MPI's module before this line."
        ) from None


def _shield() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, WARNINGS - {signal.SIGUSR1})
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


@contextlib.contextmanager
def _sentinel(*, wanted: bool) -> Iterator[subprocess.Popen[bytes] | None]:
    """When a preempted job's grace time begins, Slurm signals only its steps. So keep one."""
    argv = ["srun", "--overlap", "--nodes=1", "--ntasks=1", "--mem=0", "--mpi=none", "--quiet"]
    step = None
    if wanted:
        try:
            step = subprocess.Popen(
                [*argv, "--job-name=elastic-mpi-sentinel", "/bin/cat"],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                preexec_fn=_shield,
            )
        except OSError as error:
            _say_no_sentinel(f"srun: {error.strerror}")
    try:
        yield step
    finally:
        if step and step.poll() is None:
            try:
                step.communicate(timeout=2)  # closing its input ends it
            except subprocess.TimeoutExpired:
                step.kill()
                step.wait()


def _supervise(
    launcher: subprocess.Popen[bytes], sentinel: subprocess.Popen[bytes] | None, kind: Launcher
) -> int:
    born_at, warned, warn_at = time.monotonic(), False, math.inf
    while launcher.poll() is None:
        received = signal.sigtimedwait(_AWAITED, 1.0)
        now, warning = time.monotonic(), None
        if received and received.si_signo == signal.SIGINT:
            return _interrupt(launcher, kind)
        if received and received.si_signo in WARNINGS:
            warning = f"Got {signal.Signals(received.si_signo).name}"
        if sentinel and sentinel.poll() is not None:
            warning, sentinel = _warning_from(sentinel) or warning, None
        if warning and not warned:
            _say(f"{warning}, so the section drains.")
            warned, warn_at = True, now
        if now >= warn_at:
            launcher.send_signal(signal.SIGUSR1)
            warn_at = now + REPEAT_AFTER if now - born_at < YOUTH else math.inf
    return launcher.returncode


def _warning_from(sentinel: subprocess.Popen[bytes]) -> str | None:
    if sentinel.returncode > 128 or sentinel.returncode < 0:
        return "Slurm signalled the job's steps"
    lines = sentinel.communicate()[1].decode(errors="replace").strip().splitlines()
    _say_no_sentinel(lines[-1] if lines else f"srun exited with code {sentinel.returncode}")
    return None


def _interrupt(launcher: subprocess.Popen[bytes], kind: Launcher) -> int:
    launcher.send_signal(signal.SIGINT)
    if kind is Launcher.SRUN:  # which takes a lone SIGINT for a question
        time.sleep(0.2)
        launcher.send_signal(signal.SIGINT)
    try:
        launcher.wait(INTERRUPT_PATIENCE)
    except subprocess.TimeoutExpired:
        launcher.kill()
        launcher.wait()
    return -signal.SIGINT


def _requeue_if_preempted(job: Job) -> None:
    """Slurm requeues only a job that it has to kill, and takes one that drained for finished."""
    match job_fields(job, "State", "PreemptTime", "Requeue", "BatchFlag"):
        case ["RUNNING", preempted_at, "1", "1"] if preempted_at.isdecimal() and int(preempted_at):
            _say(f"Job {job.id} was preempted, and goes back into the queue.")
            if output_of("scontrol", "requeue", job.id) is None:
                _say(f"'scontrol requeue {job.id}' failed, so the job ends here.")
        case None:
            _say(f"squeue does not say whether job {job.id} was preempted, so it is not requeued.")


def _say_no_sentinel(why: str) -> None:
    _say(
        f"Cannot keep a job step to listen for preemption ({why}). The ranks may learn of it "
        "up to 30 s late."
    )


def _say(text: str) -> None:
    with contextlib.suppress(OSError):  # a full disk or closed terminal must not cost the drain
        print(f"elastic-mpi: {text}", file=sys.stderr, flush=True)

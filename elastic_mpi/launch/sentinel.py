"""Keeps an idle Slurm step, as only steps are signalled when a preemption's grace time begins."""

from __future__ import annotations

import contextlib
import os
import subprocess
from collections.abc import Mapping

from elastic_mpi.launch.launcher import shield
from elastic_mpi.site.processes.environment import SLURM_SETTINGS

_STEP = (
    *("srun", "--nodes=1", "--ntasks=1", "--cpus-per-task=1", "--mem=0", "--gres=none"),
    *("--mpi=none", "--cpu-bind=none", "--quiet", "--job-name=elastic-mpi-sentinel", "/bin/cat"),
)
_GREETING = b"the sentinel runs\n"
END_TIMEOUT = 2.0


class NoSentinel(Exception):
    """The step cannot start or has failed. The message says why."""


class Sentinel:
    """A job step that does nothing but end when Slurm signals it."""

    def __init__(self) -> None:
        pipe = subprocess.PIPE
        try:
            self._step = subprocess.Popen(
                _STEP,
                env=_environment(os.environ),
                stdin=pipe,
                stdout=pipe,
                stderr=pipe,
                preexec_fn=shield,
            )
        except OSError as error:
            raise NoSentinel(f"srun: {error.strerror}") from None
        assert self._step.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            os.write(self._step.stdin.fileno(), _GREETING)

    def was_signalled(self) -> bool:
        """Return whether a signal has ended the step. Raise `NoSentinel` for any other end."""
        code = self._step.poll()
        if code is None:
            return False
        echoed, said = self._step.communicate()
        # Errors of srun itself have such codes too, but then nothing has echoed the greeting.
        if _GREETING in echoed and (code > 128 or code < 0):
            return True
        lines = [line for line in said.decode(errors="replace").splitlines() if line.strip()]
        raise NoSentinel("; ".join(lines[:3]) or f"srun exited with code {code}")

    def close(self) -> None:
        if self._step.poll() is None:
            try:
                self._step.communicate(timeout=END_TIMEOUT)  # Closing its input ends it.
            except subprocess.TimeoutExpired:
                self._step.kill()
                self._step.wait()


def _environment(environ: Mapping[str, str]) -> dict[str, str]:
    """Leave out the job's variables that srun would take for requests, as of GPUs or a binding."""
    wanted = (*SLURM_SETTINGS, "SLURM_JOB_ID")
    kept = {
        k: v for k, v in environ.items() if k in wanted or not k.startswith(("SLURM_", "SRUN_"))
    }
    return kept | {"SLURM_OVERLAP": "1"}  # A Slurm before 20.11 would refuse this as a flag.

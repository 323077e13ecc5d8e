"""When a preempted job's grace time begins, Slurm signals only its steps. So `launch` keeps one."""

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
    """The text says why."""


class Sentinel:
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
        """Raises `NoSentinel` if it has ended in any other way."""
        if (code := self._step.poll()) is None:
            return False
        echoed, said = self._step.communicate()
        # srun's own errors have such codes too, but then nothing has run to echo the greeting.
        if _GREETING in echoed and (code > 128 or code < 0):
            return True
        lines = [line for line in said.decode(errors="replace").splitlines() if line.strip()]
        raise NoSentinel("; ".join(lines[:3]) or f"srun exited with code {code}")

    def close(self) -> None:
        if self._step.poll() is None:
            try:
                self._step.communicate(timeout=END_TIMEOUT)  # closing its input ends it
            except subprocess.TimeoutExpired:
                self._step.kill()
                self._step.wait()


def _environment(environ: Mapping[str, str]) -> dict[str, str]:
    """srun takes the job's other variables for requests, of GPUs or a binding among others."""
    wanted = (*SLURM_SETTINGS, "SLURM_JOB_ID")
    kept = {
        k: v for k, v in environ.items() if k in wanted or not k.startswith(("SLURM_", "SRUN_"))
    }
    return kept | {"SLURM_OVERLAP": "1"}  # as a flag, a Slurm before 20.11 would refuse it

"""Builds the command that starts a program out of reach of a batch system's warnings.

The signals are both ignored and blocked: a handler, such as MPICH's, undoes the one, and dash the
other. Python could set that up only after a fork, which is slow and unsafe with threads.

A child that such a program terminates gets SIGKILL a moment later. Below dash, or in an MPI job, it
may not end at all. A program that undoes the shield counts as one without.
"""

from __future__ import annotations

import functools
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from elastic_mpi.engine.worker import subprocesses
from elastic_mpi.site.jobs.batch import output_of
from elastic_mpi.site.processes.signals import JOB_WIDE_SIGNALS

WARNINGS = sorted(JOB_WIDE_SIGNALS)


class Shield(NamedTuple):
    """The warning signals that a program is kept from, and those that reach it as usual."""

    shut_out: list[int]
    ordinary: list[int]

    @classmethod
    def but_for(cls, *wanted: int | None) -> Shield:
        """Return a shield against all warnings but the `wanted` ones."""
        shut_out = [int(number) for number in WARNINGS if number not in wanted]
        return cls(shut_out, [int(number) for number in WARNINGS if number in wanted])

    def around(self, executable: str, argv: Sequence[str]) -> list[str]:
        """Return a command that sets up the shield and then becomes the program."""
        shut_out, ordinary = (",".join(map(str, numbers)) for numbers in self)
        # `env` starts in a tenth of Python's time, but would take "a=b" for a variable.
        env = _env()
        if env and executable == argv[0] and "=" not in executable:
            options = ("ignore", shut_out), ("block", shut_out), ("default", ordinary)
            return [
                env,
                *(f"--{verb}-signal={some}" for verb, some in options if some),
                "--",
                *argv,
            ]
        return [*script("exec_shielded"), shut_out, ordinary, executable, *argv]


def script(name: str) -> list[str]:
    """Return the command that runs a script of this package, without site-packages."""
    return [sys.executable, "-IS", str(Path(__file__).with_name(f"{name}.py"))]


@functools.cache
def _env() -> str | None:
    """Find an `env` that can set signals. It cannot before coreutils 8.31, as on RHEL 8."""
    path = shutil.which("env")
    with subprocesses.uncounted():
        return path if path and output_of(path, "--block-signal=TERM", "true") is not None else None

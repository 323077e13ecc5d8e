"""Reads the few `#SBATCH` lines of a user's script that the fleet must take into account."""

from __future__ import annotations

import os
import shlex
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from elastic_mpi.fleet.backend import BackendError
from elastic_mpi.runtime.retries import Retries

DISK_TIMEOUT = 5.0


@dataclass(frozen=True)
class Directives:
    """The script's options that the fleet extends, since its own flags would replace them."""

    comment: str | None = None
    exclude: str | None = None
    export: str | None = None


def read_directives(script: Path) -> Directives:
    """Read a script's options. Raise `BackendError` if the fleet could not follow its jobs."""
    words = _words(script)
    if _value(words, "--array", "-a") or os.environ.get("SBATCH_ARRAY_INX"):
        raise BackendError(
            f"{script} is a job array, but each submission must start one section. "
            "Remove --array, and give the number with --sections."
        )
    if "--wait" in words or "-W" in words:
        raise BackendError(f"{script} has --wait, with which sbatch does not return. Remove it.")
    clusters = _value(words, "--clusters", "-M") or os.environ.get("SBATCH_CLUSTERS")
    if clusters and clusters != os.environ.get("SLURM_CLUSTERS"):
        raise BackendError(
            f"{script} goes to the cluster {clusters}, where squeue and scancel would not look. "
            f"Set SLURM_CLUSTERS={clusters} for the coordinator."
        )
    export = os.environ.get("SBATCH_EXPORT") or _value(words, "--export")
    return Directives(_value(words, "--comment"), _value(words, "--exclude", "-x"), export)


def _words(script: Path) -> list[str]:
    try:
        lines = Retries(DISK_TIMEOUT).call(script.read_text, errors="surrogateescape").splitlines()
    except OSError as error:
        raise BackendError(f"{script} cannot be read: {error.strerror}.") from None
    words = []
    for line in lines:
        if line.startswith("#SBATCH"):
            try:
                words += shlex.split(line.removeprefix("#SBATCH"), comments=True)
            except ValueError as error:
                raise BackendError(f"{script} has a bad line, {line!r}: {error}.") from None
        elif line.strip() and not line.lstrip().startswith("#"):
            break  # sbatch also stops at the first command.
    return words


def _value(words: list[str], long: str, short: str | None = None) -> str | None:
    found = None
    for word, following in pairwise([*words, ""]):
        if word in (long, short):
            found = following
        elif word.startswith(f"{long}="):
            found = word.removeprefix(f"{long}=")
        elif short and word.startswith(short):
            found = word.removeprefix(short)
    return found

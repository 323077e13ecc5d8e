"""Checks that the installed Dask has what the pool uses, and behaves as the pool expects."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator

import msgspec

from elastic_mpi.engine.compat import probe
from elastic_mpi.site.checks.surroundings import Finding, Level
from elastic_mpi.transport.keys import KEY_VARIABLE

TRIALS_TIMEOUT = 120.0


def check_dask() -> Finding:
    """Make the check of Dask that every start of a pool makes."""
    try:
        lack = probe.what_dask_lacks(for_cluster=True)
    except ImportError as error:
        return Finding("Dask", Level.PROBLEM, f"Dask cannot be imported: {error}.", probe.FIX)
    if lack:
        return Finding("Dask", Level.PROBLEM, lack, probe.FIX)
    if caveat := probe.caveat():
        return Finding("Dask", Level.WARNING, caveat, probe.CHECK)
    return Finding("Dask", Level.OK, f"distributed {probe.installed()} is a tested release.")


def dask_findings() -> Iterator[Finding]:
    """Make the checks of `doctor --dask`."""
    finding = check_dask()
    if finding.level is Level.PROBLEM:
        yield finding
        return
    yield Finding(finding.check, finding.level, finding.text)  # Its fix is to run this command.
    yield from _trials()


def _trials() -> Iterator[Finding]:
    """Run the trials in another process, with its own key, as an unfit Dask may hang or crash."""
    program = "from elastic_mpi.doctor.dask_trials import main; main()"
    with tempfile.TemporaryDirectory(prefix="elastic-mpi-doctor-") as folder:
        try:
            done = subprocess.run(
                [sys.executable, "-P", "-c", program],
                env=os.environ | {KEY_VARIABLE: f"{folder}/key", "TMPDIR": folder},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=TRIALS_TIMEOUT,
            )
        except subprocess.TimeoutExpired as expired:
            output = expired.stdout or b""
            trouble = f"hung for {TRIALS_TIMEOUT:.0f} s"
        else:
            last = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            output = done.stdout
            trouble = f"ended with: {last}" if done.returncode else ""
    for line in output.splitlines():
        if line.startswith(b'{"check"'):  # A preload or a plugin may print too.
            yield msgspec.json.decode(line, type=Finding)
    if trouble:
        yield Finding("behaviour", Level.PROBLEM, f"The trials {trouble}", probe.FIX)

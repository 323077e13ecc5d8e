"""Running an experiment, and its figures as Markdown."""

import math
import platform
import statistics
import subprocess
import sys
import time
import traceback
from importlib.metadata import version
from pathlib import Path

import psutil
from harness.pool import mpirun


def measure(title, experiment, *arguments):
    """The experiment's figures, or None if it failed: the others are still worth having."""
    start = time.monotonic()
    try:
        figures = experiment(*arguments)
        outcome = ", ".join(f"{name} {_shown(value)}" for name, value in figures.items())
    except Exception:
        traceback.print_exc()
        figures, outcome = None, "FAILED"
    print(f"{title}: {outcome} ({time.monotonic() - start:.0f} s)", file=sys.stderr)
    return figures


def _shown(figure):
    return repr(figure)[:200] if isinstance(figure, BaseException) else rounded(figure)


def rounded(value):
    """Three significant digits, but every digit of a count."""
    if isinstance(value, int) or value == 0:
        return f"{value:,.0f}"
    decimals = 2 - math.floor(math.log10(abs(value)))
    return f"{round(value, decimals):,.{min(max(decimals, 0), 3)}f}"


def with_spread(values):
    low, high = rounded(min(values)), rounded(max(values))
    median = rounded(statistics.median(values))
    return median if low == high else f"{median} ({low} to {high})"


def table(header, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def machine():
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    cores = len(psutil.Process().cpu_affinity())
    packages = ", ".join(f"{name} {version(name)}" for name in ("distributed", "dask-mpi"))
    return (
        f"{cores} cores ({models[0] if models else platform.machine()}), "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, "
        f"Python {platform.python_version()}, {packages}, {_mpi()}"
    )


def _mpi():
    text = subprocess.run([mpirun(1)[0], "--version"], capture_output=True, text=True).stdout
    number = next(word for word in text.split() if word[0].isdigit())
    return f"{'MPICH' if 'HYDRA' in text else 'Open MPI'} {number}"

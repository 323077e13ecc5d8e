"""Measures the speed of the scratch disk, of the state folder and of importing Dask."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from elastic_mpi.config.units import format_duration, format_size
from elastic_mpi.site.checks.obstacles import nearest_existing
from elastic_mpi.site.checks.surroundings import Finding, Level, check_scratch
from elastic_mpi.transport.shared_files import open_afresh

PROBE_BYTES = 16 * 10**6
PROBE_FILES = 100
# A single spinning disk does better than both.
SLOW_BYTES_A_SECOND = 20e6
SLOW_SECONDS_A_FILE = 0.005
SLOW_SECONDS_A_SHARED_FILE = 0.02
MARKER_FILE = "from-the-coordinator"
SLOW_IMPORT_SECONDS = 10.0
IMPORT_TIMEOUT = 120.0


def measure_scratch(folder: Path) -> Finding:
    folder = nearest_existing(folder)
    try:
        with tempfile.TemporaryDirectory(prefix="elastic-mpi-doctor-", dir=folder) as probe:
            speed = _write_speed(Path(probe))
            latency = _file_latency(Path(probe))
    except OSError as error:
        text = f"Cannot write in {folder}: {error.strerror}."
        fix = "Point --local-directory at a writable folder on the node's own disk."
        return Finding("scratch", Level.PROBLEM, text, fix)
    return check_scratch_speed(check_scratch(folder), speed, latency)


def measure_state_folder(folder: Path) -> Finding:
    """Measure the state folder from a worker. The coordinator has left `MARKER_FILE` in it."""
    try:
        open_afresh(folder / MARKER_FILE).close()
        with tempfile.TemporaryDirectory(dir=folder) as probe:
            speed = _write_speed(Path(probe))
            latency = _file_latency(Path(probe))
    except OSError as error:
        text = (
            f"The job cannot use the coordinator's {folder.parent}: {error.strerror}. Large "
            "results would pass through the coordinator, and shuffles would not outlive a loss."
        )
        fix = "Point --state-dir at a file system that all nodes mount at the same path."
        return Finding("state folder", Level.PROBLEM, text, fix)
    text = f"The job shares {folder.parent}, and writes {_figures(speed, latency)}."
    if speed >= SLOW_BYTES_A_SECOND and latency <= SLOW_SECONDS_A_SHARED_FILE:
        return Finding("state folder", Level.OK, text)
    fix = "That is slow for kept results and shuffles. Point --state-dir at a faster file system."
    return Finding("state folder", Level.WARNING, text, fix)


def _figures(speed: float, latency: float) -> str:
    return f"{format_size(speed)}/s, and makes a file in {latency * 1000:.2f} ms"


def check_scratch_speed(placement: Finding, speed: float, latency: float) -> Finding:
    """Add the measurements to the finding on where the folder is."""
    figures = _figures(speed, latency)
    if speed >= SLOW_BYTES_A_SECOND and latency <= SLOW_SECONDS_A_FILE:
        text = f"{placement.text} It writes {figures}."
        return Finding("scratch", placement.level, text, placement.fix)
    text = f"{placement.text} It is slow: it writes {figures}."
    fix = placement.fix or "Point --local-directory at a faster disk."
    return Finding("scratch", Level.WARNING, text, fix)


def _write_speed(folder: Path) -> float:
    data = os.urandom(PROBE_BYTES)  # A file system may compress anything else.
    began = time.perf_counter()
    with open(folder / "large", "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    return PROBE_BYTES / (time.perf_counter() - began)


def _file_latency(folder: Path) -> float:
    began = time.perf_counter()
    for number in range(PROBE_FILES):
        (folder / str(number)).write_bytes(b"x")
    return (time.perf_counter() - began) / PROBE_FILES


def measure_imports() -> Finding:
    began = time.perf_counter()
    try:
        subprocess.run(
            [sys.executable, "-P", "-c", "import distributed"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=IMPORT_TIMEOUT,
            check=True,
        )
    except subprocess.CalledProcessError as error:
        last = error.stderr.strip().rpartition("\n")[2] or f"exit code {error.returncode}"
        fix = f"Repair the environment of {sys.executable}: `pip check` is a start."
        return Finding("imports", Level.PROBLEM, f"Importing Dask fails: {last}", fix)
    except subprocess.TimeoutExpired:
        return check_import_time(IMPORT_TIMEOUT)
    return check_import_time(time.perf_counter() - began)


def check_import_time(seconds: float) -> Finding:
    over = "over " if seconds >= IMPORT_TIMEOUT else ""
    text = f"Importing Dask takes {over}{format_duration(seconds)}."
    if seconds < SLOW_IMPORT_SECONDS:
        return Finding("imports", Level.OK, text)
    fix = (
        "Every rank pays this, and more in a burst of jobs. Put the environment on a local disk "
        "or in a container image, and run `python -m compileall` on it if it is read-only."
    )
    return Finding("imports", Level.WARNING, text, fix)

"""Runs an experiment on the code of another commit: its coordinator, sections and client."""

import compileall
import contextlib
import multiprocessing
import os
import subprocess
import sys
import tempfile
import tomllib
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from harness.pool import mpirun

from benchmarks.testbed import OURS

ROOT = Path(__file__).parents[2]


@contextlib.contextmanager
def exported(commit):
    """A folder that stands for the installed package when it comes first on the path."""
    archive = ["git", "-C", ROOT, "archive", commit, "elastic_mpi", "pyproject.toml"]
    files = subprocess.run(archive, stdout=subprocess.PIPE, check=True).stdout
    with tempfile.TemporaryDirectory(prefix="benchmark-commit-") as folder:
        subprocess.run(["tar", "-x", "-C", folder], input=files, check=True)
        _declare_entry_points(Path(folder))
        compile_package(Path(folder))
        yield folder


def compile_package(root):
    """As pip has for the peers. With PYTHONDONTWRITEBYTECODE, every rank would do it anew."""
    compileall.compile_dir(root / "elastic_mpi", quiet=1)


def _declare_entry_points(folder):
    """Dask finds the pool's protocol by one, and its module differs between commits."""
    groups = tomllib.loads((folder / "pyproject.toml").read_text())["project"]["entry-points"]
    lines = []
    for group, entries in groups.items():
        lines += [f"[{group}]", *(f"{name} = {target}" for name, target in entries.items())]
    (info := folder / "elastic_mpi-0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: elastic-mpi\nVersion: 0\n")
    (info / "entry_points.txt").write_text("\n".join(lines))


def run_on(folder, experiment, size):
    """In a new interpreter, as the client's code is loaded into the one that measures."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as interpreter:
        return interpreter.submit(_switch_and_run, folder, experiment, size).result()


def _switch_and_run(folder, experiment, size):
    mpirun(1)  # which the harness finds with today's code, and remembers
    for name in [name for name in sys.modules if name.partition(".")[0] == "elastic_mpi"]:
        del sys.modules[name]
    sys.path.insert(0, folder)
    os.environ["PYTHONPATH"] = f"{folder}{os.pathsep}{os.environ['PYTHONPATH']}"
    return experiment(OURS, size)

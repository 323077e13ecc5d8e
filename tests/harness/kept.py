"""Reads what a pool has left on disk, from a copy of its state folder."""

import contextlib
import os
import shutil
import tempfile
from pathlib import Path

from dask.utils import key_split

from elastic_mpi.store.folder import StateFolder
from elastic_mpi.store.results.kept import KeptStore


def kept_results(pool):
    """Return the names of the tasks whose results are there, in alphabetical order."""
    with tempfile.TemporaryDirectory(dir=pool.folder) as scratch:
        state = pool.folder / "scheduler.json.state"
        copy = shutil.copytree(state, Path(scratch, "state"), copy_function=_link_if_there)
        folder = StateFolder.open(copy)
        labels = [entry.label for entry in KeptStore(folder, folder.new_run("test")).earlier]
    return sorted(key_split(label.key.strip("'")) for label in labels if label.kind == "result")


def _link_if_there(source, target):
    with contextlib.suppress(FileNotFoundError):  # A running pool has just deleted it.
        os.link(source, target)

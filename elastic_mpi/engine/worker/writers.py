"""Makes Dask's own writers safe to kill and to run again.

Most of them replace a whole file or chunk, and need nothing. Those that add to a file or change it
in place are wrapped as their tasks are unpickled.
"""

from __future__ import annotations

import functools
import io
import operator
import os
import pickle
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from distributed import Lock

from elastic_mpi.engine import wire
from elastic_mpi.engine.current import CurrentTask, current_task
from elastic_mpi.engine.worker.undo_log import UndoLog
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.store.results.records import Frame

Writer = Callable[..., Any]


class WrittenPath(str):
    """The result of writing a part of a CSV file. It tells the next part where to begin."""

    size: int


def _write_csv(task: CurrentTask, write: Writer, frame: Any, file: Any, **options: Any) -> str:
    """Write a part of a CSV file, after removing what an earlier attempt has written."""
    if isinstance(previous := options.get("depend_on"), WrittenPath):
        _truncate(file, previous.size)
    elif "w" not in file.mode:
        if (size := task.last_saved(None)) is None:
            if "a" in file.mode or not file.fs.exists(file.path):
                task.save(_size_of(file), irreversible=True)
        elif "a" in file.mode:
            _truncate(file, size)
        else:
            file.mode = file.mode.replace("x", "w")
    written = WrittenPath(write(frame, file, **options))
    written.size = _size_of(file)
    task.wrote_output()
    return written


def _size_of(file: Any) -> int:
    file.fs.invalidate_cache(file.path)
    return int(file.fs.size(file.path) or 0) if file.fs.exists(file.path) else 0


def _truncate(file: Any, size: int) -> None:
    """Remove what an earlier attempt has added."""
    if "file" in file.fs.protocol and os.path.isfile(file.path):
        with open(file.path, "r+b") as local:  # Opening makes NFS ask its server for the size.
            if local.seek(0, os.SEEK_END) > size:
                local.truncate(size)
    if (found := _size_of(file)) != size:
        raise ElasticMPIError(
            f"{file.path} has {found:,} bytes, where the parts so far had {size:,}. It cannot be "
            "completed, so write it again, or write a file for each partition."
        )


def _store_chunk(
    task: CurrentTask, store: Writer, chunk: Any, target: Any, *args: Any, **options: Any
) -> Any:
    """Store a chunk, through an undo log if the target is one of xarray's NetCDF variables.

    Those have a `datastore`, and all variables that share it are in one file.
    """
    path = getattr(getattr(target, "datastore", None), "_filename", None)
    if not (isinstance(path, str) and os.path.isfile(path)):
        return store(chunk, target, *args, **options)
    guarded = _NetCDFVariable(task, target, Path(path).resolve())
    result = store(chunk, guarded, *args, **options)
    return target if result is guarded else result


class _NetCDFVariable:
    """A variable whose writes go through its file's undo log, one at a time."""

    def __init__(self, task: CurrentTask, variable: Any, path: Path) -> None:
        self._task = task
        self._variable = variable
        self._path = path

    def __getitem__(self, index: Any) -> Any:
        return self._variable[index]

    def __setitem__(self, index: Any, values: Any) -> None:
        graph = self._task.graph_id or wire.make_graph_id(
            "client", self._variable.datastore._manager._manager_id
        )
        log = UndoLog(self._path, *graph.split("/"))
        self._task.wrote_output(scratch=str(log.folder))
        with Lock(f"elastic-mpi-undo-{self._path}"):
            log.apply(functools.partial(operator.setitem, self._variable, index, values))


def _write_once(task: CurrentTask, write: Writer, *args: Any, **options: Any) -> Any:
    """Refuse to add rows to a table again, since it cannot be seen how many are there already."""
    if task.last_saved(False):
        raise ElasticMPIError(
            f"An attempt of this task was cut short in Dask's {write.__name__}, and to run it "
            "again could write its rows twice. Write the table again, or use to_parquet or to_csv."
        )
    task.save(True, irreversible=True)
    try:
        result = write(*args, **options)
    except Exception:  # Whether to try again is then up to the user's `retries`.
        task.save(False)
        raise
    task.wrote_output()
    return result


_WRAPPERS: dict[tuple[str, str], Writer] = {
    ("dask.array.core", "load_store_chunk"): _store_chunk,
    ("dask.dataframe.io.csv", "_write_csv"): _write_csv,
    ("dask.dataframe.io.hdf", "_pd_to_hdf"): _write_once,
    ("dask.dataframe.io.sql", "_to_sql_chunk"): _write_once,
}
_MAY_NAME_A_WRITER = re.compile(rb"dask\.(?:array\.core|dataframe\.io)")


def loads(data: Frame, buffers: Iterable[Frame]) -> Any:
    """Unpickle a task or a part of one."""
    if _MAY_NAME_A_WRITER.search(data):
        return _WrappingUnpickler(io.BytesIO(data), buffers=buffers).load()
    return pickle.loads(data, buffers=buffers)


class _WrappingUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        wrapper = _WRAPPERS.get((module, name))
        return functools.partial(_call, wrapper, found) if wrapper else found


def _call(wrapper: Writer, writer: Writer, *args: Any, **options: Any) -> Any:
    task = current_task.get()
    if task is None:
        return writer(*args, **options)
    return wrapper(task, writer, *args, **options)

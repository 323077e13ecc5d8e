"""Finds a pool's kept results in its state folder, and makes the records that users get."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator
from dataclasses import InitVar, dataclass
from pathlib import Path
from typing import Any

from elastic_mpi.config.settings import Settings
from elastic_mpi.core.results.listing import Selection, StoredResult, call_of, key_of, select
from elastic_mpi.core.text import one_line, shorten
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.store.folder import StateFolder
from elastic_mpi.store.results.reader import Foreign, Gone, KeptReader
from elastic_mpi.store.results.records import Damaged
from elastic_mpi.views.source import find_state

MAX_KEY_IN_ERRORS = 200


@dataclass(eq=False)
class KeptResult:
    """One task's kept result. Its fields are public, and may only grow."""

    key: Hashable
    call: str  # This is for people to read, so long arguments are cut short.
    size: int  # The stored value has about so many bytes.
    time: float  # This is when the task finished. Formats 1 and 2 know only when its run began.
    seconds: float | None  # The task ran for so long, if that is known.
    run: int  # This is the number of the run that has computed it.
    inner: bool  # No client has asked for it.
    # This is no field, so that `pandas.DataFrame(records)` has only plain columns.
    loader: InitVar[Callable[[], Any]]

    def __post_init__(self, loader: Callable[[], Any]) -> None:
        self._loader = loader

    def load(self) -> Any:
        """Read and return the value, anew at each call.

        Raises
        ------
        ElasticMPIError
            If the value is no longer kept, is damaged, belongs to another user, or needs a module
            that cannot be imported here.
        """
        return self._loader()


@dataclass(frozen=True)
class FoundResults:
    folder: Path
    selection: Selection
    checkpoints: int
    reader: KeptReader

    def records(self, newest: int = 0) -> Iterator[KeptResult]:
        """Yield the records, oldest first. With `newest`, yield only so many of the last."""
        for stored in self.selection.results[-newest:]:
            yield KeptResult(
                key=key_of(stored),
                call=call_of(stored),
                size=stored.value.size,
                time=stored.time,
                seconds=stored.seconds,
                run=stored.run,
                inner=stored.inner,
                loader=functools.partial(_load, self.reader, stored),
            )


def find_results(
    settings: Settings, previous: int, *, all_runs: bool, inner: bool, text: str = ""
) -> FoundResults:
    folder, last_run = find_state(settings, previous)
    reader = KeptReader(folder)
    try:
        if not StateFolder.runs(folder):
            raise ElasticMPIError(
                f"No pool has kept anything in {folder}. Give the scheduler file that the pool was "
                "started with, and its state folder if it had a --state-dir."
            )
        stored, checkpoints = reader.contents()
    except OSError as error:
        raise ElasticMPIError(f"Cannot read the state folder {folder}: {error}.") from None
    selection = select(stored, last_run=last_run, superseded=all_runs, inner=inner, text=text)
    return FoundResults(folder, selection, checkpoints, reader)


def _load(reader: KeptReader, stored: StoredResult) -> Any:
    # These import `distributed`, which a listing does not need.
    from elastic_mpi.engine import packing, pickling

    try:
        return reader.load(stored.value, pickling.load, packing.opened_value)
    except MemoryError:
        raise
    except Exception as error:  # Unpickling runs the user's code, which may raise anything.
        key = shorten(one_line(stored.key), MAX_KEY_IN_ERRORS)
        raise ElasticMPIError(f"Cannot load the result of {key}: {_why_not(error)}") from error


def _why_not(error: Exception) -> str:
    if isinstance(error, Gone):
        return "it has been deleted since it was listed. Call read_results() again."
    if isinstance(error, Damaged):
        return f"its stored copy is damaged ({error}), so it must be computed again."
    if isinstance(error, Foreign):
        return (
            f"{error}, and loading a result runs code. If you trust that user, copy the state "
            "folder and read your copy."
        )
    if isinstance(error, ModuleNotFoundError):
        return (
            f"it needs the module {error.name}, which cannot be imported here. Start Python in the "
            "folder that has it, put that folder on PYTHONPATH, or install it."
        )
    cause = f"{type(error).__name__}: {one_line(str(error))}."
    if isinstance(error, ImportError | AttributeError):
        return f"{cause} Load it with the versions of the modules that it was computed with."
    return cause

"""Hides the pool's wrappers from the tracebacks of a user's code, so that they read as in Dask."""

from __future__ import annotations

from types import TracebackType

# These modules stand between Dask and a task, or between a task and Python.
_WRAPPERS = ("elastic_mpi.engine.", "elastic_mpi.code.")
_IMPORT_SYSTEM = ("importlib._bootstrap", "_frozen_importlib")


class WrappersHidden:
    """A context that removes the wrappers' frames, its own included, from what is raised in it.

    It is a class because a generator's context would add frames.
    """

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, kind: object, error: BaseException | None, entry: TracebackType | None
    ) -> None:
        if error is not None:
            # The class may forbid assignment, as a frozen dataclass does.
            BaseException.with_traceback(error, _without_wrappers(entry))


def _without_wrappers(entry: TracebackType | None) -> TracebackType | None:
    kept: list[TracebackType] = []
    while entry:
        if _module_of(entry).startswith(_WRAPPERS):
            # Python hides the frames of an import only if no other frame interrupts them.
            while kept and _module_of(kept[-1]).startswith(_IMPORT_SYSTEM):
                kept.pop()
        else:
            kept.append(entry)
        entry = entry.tb_next
    shortened = None
    for each in reversed(kept):
        shortened = TracebackType(shortened, each.tb_frame, each.tb_lasti, each.tb_lineno)
    return shortened


def _module_of(entry: TracebackType) -> str:
    return str(entry.tb_frame.f_globals.get("__name__"))

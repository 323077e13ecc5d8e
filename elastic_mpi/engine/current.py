"""Names the task that the calling code is part of. Importing this module does not import Dask."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from dask.typing import Key

    from elastic_mpi.code.snapshot import Snapshot
    from elastic_mpi.core.pool.slots import Slot


class CurrentTask(Protocol):
    """The interface between the pool's functions and the running attempt."""

    key: Key
    run_id: int
    slots: Sequence[Slot]  # A multi-rank task has one for each of its ranks.
    is_abandoned: bool  # Nobody wants its outcome any more.
    code: Snapshot | None
    graph_id: str | None

    @property
    def guard_lease_seconds(self) -> float:
        """Return how long the ranks of its MPI program may run on without hearing from it."""

    def void_outcome(self) -> None:
        """Have the task run again, whatever comes of this attempt."""

    def running_program(
        self, words: Sequence[str], folder: Any, environ: Mapping[Any, Any] | None
    ) -> AbstractContextManager[None]:
        """Count a command among the task's inputs, but not the pool's way of starting it."""

    def program_failed(self, *, signalled: bool) -> None:
        """Record a failed program. `signalled` says that a job's cancellation is a likely cause."""

    def program_succeeded(self, *, shielded: bool) -> None:
        """Record a program that has succeeded.

        Unless it was `shielded`, a job's cancellation may have ended a child of it and left half a
        result.
        """

    @property
    def draining(self) -> bool: ...

    def save(self, state: object, *, irreversible: bool = False) -> None:
        """Save a checkpoint. `irreversible` says that the task is about to add to a file."""

    def restore(self, default: Any) -> Any: ...

    def last_saved(self, default: Any) -> Any:
        """Return the last checkpoint, for a state that is valid whatever the task's inputs are."""

    def result_stands_for(self, value: object) -> None:
        """Take the result's checksum from this value instead.

        A shuffle's task returns where its rows are, and its checksum must not change when the
        shuffle starts again.
        """

    def wrote_output(self, scratch: str | None = None) -> None:
        """Keep the task's result, so that the task does not write its output again.

        `scratch` is a folder to delete when the task can no longer run.
        """

    def wrote_shards(self) -> None:
        """Keep the task's result, because it says where the shards of a shuffle are."""


current_task: ContextVar[CurrentTask | None] = ContextVar("current_task", default=None)
running: set[CurrentTask] = set()  # These tasks are running in this process.

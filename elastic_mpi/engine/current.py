"""The task that the calling code is part of. Importing this does not import Dask."""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from dask.typing import Key

    from elastic_mpi.code.snapshot import Snapshot
    from elastic_mpi.core.pool.slots import Slot


class CurrentTask(Protocol):
    key: Key
    run_id: int
    slots: Sequence[Slot]  # of a wide task's ranks
    is_abandoned: bool
    code: Snapshot | None
    graph_id: str | None  # of its graph

    @property
    def guards_may_run_for(self) -> float:
        """The seconds for which the ranks of its MPI program may go on without a word from it."""

    def void_the_outcome(self) -> None:
        """Have the task run again, whatever comes of this attempt."""

    def program_failed(self, *, signalled: bool) -> None:
        """`signalled` if a cancellation is a likely cause."""

    def program_succeeded(self, *, shielded: bool) -> None:
        """But a cancellation may have ended a child of it, and left half a result."""

    @property
    def draining(self) -> bool: ...

    def save(self, state: object, *, durably: bool = False) -> None:
        """With `durably`, wait until it is on the disk, even while there is no coordinator."""

    def restore(self, default: Any) -> Any: ...

    def last_saved(self, default: Any) -> Any:
        """Like `restore`, for a state that holds whatever the task's inputs are."""

    def result_stands_for(self, value: object) -> None:
        """A shuffle's tasks return where their rows are. If it starts again, this must not vary."""

    def wrote_output(self, scratch: str | None = None) -> None:
        """Keep its result, so that it writes no more. `scratch` is a folder to delete after it."""

    def wrote_shards(self) -> None:
        """Its result says where they are, and must be kept."""


current_task: ContextVar[CurrentTask | None] = ContextVar("current_task", default=None)

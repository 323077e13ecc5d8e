"""The task that the calling code is part of. Importing this does not import Dask."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any, Protocol


class CurrentTask(Protocol):
    @property
    def draining(self) -> bool: ...

    def save(self, state: object) -> None: ...

    def restore(self, default: Any) -> Any: ...

    def wrote_shards(self) -> None:
        """Its result says where they are, and must be kept."""


current_task: ContextVar[CurrentTask | None] = ContextVar("current_task", default=None)

"""The run of a task that the calling code is part of. Importing this does not import Dask."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any, Protocol


class Attempt(Protocol):
    @property
    def draining(self) -> bool: ...

    def save(self, state: object) -> None: ...

    def restore(self, default: Any) -> Any: ...


attempt: ContextVar[Attempt | None] = ContextVar("attempt", default=None)

"""What the fleet asks of a place that runs jobs."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from elastic_mpi.core.fleet.jobs import Listing

TICKET_VARIABLE = "ELASTIC_MPI_TICKET"


class BackendError(Exception):
    """A request failed. For a submission: it was refused, and would be again."""


class TryLater(BackendError):
    """A submission was refused for a reason that will pass, such as a submit limit."""


class NoAnswer(BackendError):
    """The request may or may not have been carried out."""


@dataclass(frozen=True)
class Tempo:
    """In seconds. A shared controller must be treated more gently than this machine."""

    query_fastest: float
    query_sustained: float
    query_slowest: float
    first_backoff: float
    rise_after: float
    fall_after: float


class Backend(Protocol):
    tempo: Tempo

    async def submit(
        self, script: Path | None, ticket: str, excluded_hosts: Collection[str]
    ) -> str:
        """Start one section, and return its job's id."""

    async def query(self, expected: Collection[str]) -> list[Listing]:
        """All of the user's jobs. An `expected` id is listed as ended if it is surely gone."""

    async def cancel(self, ids: Collection[str]) -> None:
        """Cancelling a job that has ended is no error."""

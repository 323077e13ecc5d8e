"""Defines what the fleet needs from a place that runs jobs."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from elastic_mpi.core.fleet.jobs import Listing

TICKET_VARIABLE = "ELASTIC_MPI_TICKET"


class BackendError(Exception):
    """A request failed. If it was a submission, it was refused and would be again."""


class NotInstalled(BackendError):
    """A command of the batch system cannot be run on this host."""


class TryLater(BackendError):
    """A submission was refused for a reason that will pass, such as a submit limit."""


class NoAnswer(BackendError):
    """The request may or may not have been carried out."""


@dataclass(frozen=True)
class Tempo:
    """A back end's intervals, in seconds. A shared controller needs longer ones than this host."""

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
        """List all of the user's jobs. An `expected` id is listed as ended if it is surely gone."""

    async def cancel(self, ids: Collection[str]) -> None:
        """Cancel jobs. It is no error if one has already ended."""

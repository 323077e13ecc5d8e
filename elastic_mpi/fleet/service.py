"""Runs the fleet's policy against a pool and a back end."""

from __future__ import annotations

import asyncio
from typing import Any

from elastic_mpi.errors import ElasticMPIError


class Fleet:
    def __init__(self, settings: Any, pool: Any, journal: Any, *, local: bool) -> None:
        self.expects_more = False

    async def run(self) -> None:
        await asyncio.Event().wait()

    async def close(self, cancel_jobs: bool) -> None:
        """There are no jobs yet."""

    def scale(self, **args: Any) -> dict[str, Any]:
        raise ElasticMPIError("This pool has no fleet.")

    def exclude(self, host: str) -> None:
        """There are no jobs yet."""

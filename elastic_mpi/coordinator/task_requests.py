"""Answers the commands that are about tasks: `tasks`, `explain`, `cancel` and `logs`."""

from __future__ import annotations

import asyncio
import contextlib
import functools
from typing import Any

import msgspec

from elastic_mpi.coordinator.pool import LivePool
from elastic_mpi.core.pool.messages import Request
from elastic_mpi.engine.scheduler.commands.task_rows import running_attempt_of
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.store.journal.output_log import OutputLog
from elastic_mpi.store.journal.output_search import find_output

FLUSH_TIMEOUT = 2.0
RANKS_FLUSHED = 200


class TaskRequests:
    def __init__(self, pool: LivePool, output: OutputLog) -> None:
        self._pool = pool
        self._output = output
        self._commands = pool.scheduler.parts.commands

    async def answer(self, request: Request) -> dict[str, Any]:
        result: object
        match request.verb, request.args:
            case "tasks", {"states": list(states), "text": str(text), "limit": int(limit)}:
                result = await self._commands.search.select(states, text, limit)
            case "explain", {"subject": str(subject), "exactly": bool(exactly)}:
                result = await self._commands.search.explain(subject, exactly=exactly)
            case "cancel", {"keys": list(keys)}:
                result = await self._commands.cancelling.cancel(keys)
            case "logs", {"subject": str(subject), "sections": list(sections)}:
                result = await self._logs(subject, sections)
            case _:
                raise ElasticMPIError(
                    f"This coordinator does not know the request {request.verb!r}."
                )
        return {"answer": msgspec.to_builtins(result)}

    async def _logs(self, subject: str, sections: list[str]) -> object:
        run = self._output.run
        if run is None:
            raise ElasticMPIError("This pool has no state folder, so it keeps no output.")
        await self._flush(subject, sections)
        return await self._output.after_writing(
            functools.partial(find_output, run, subject, sections)
        )

    async def _flush(self, subject: str, sections: list[str]) -> None:
        """Inspect the ranks concerned, as each then first sends the output that it holds."""
        ranks = self._pool.membership.ranks.values()
        named = (each for each in self._commands.rows.running() if subject in str(each.key))
        attempts = filter(None, map(running_attempt_of, named))
        chosen = [rank for attempt in attempts if (rank := attempt.worker.supervisor)]
        chosen += [rank for rank in ranks if rank.section.id in sections]
        asked = list(dict.fromkeys(chosen))[:RANKS_FLUSHED]
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(FLUSH_TIMEOUT):
                await asyncio.gather(*map(self._pool.inspect, asked))

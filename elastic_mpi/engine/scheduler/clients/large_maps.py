"""Loads a large `map` as if it were several, so that the loop can do other things in between.

Dask loads a graph in one step. One whose tasks depend on nothing can be cut anywhere.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Callable
from contextvars import ContextVar
from typing import Any

from distributed import Scheduler
from distributed.core import Status

TASKS_AT_ONCE = 3000
_later_parts: ContextVar[list[Callable[[], object]] | None] = ContextVar("parts", default=None)


@contextlib.asynccontextmanager
async def in_parts(scheduler: Scheduler) -> AsyncIterator[None]:
    """Let the `update_graph` in this block be cut. The block ends when all parts are loaded."""
    later_parts: list[Callable[[], object]] = []
    token = _later_parts.set(later_parts)
    try:
        yield
    finally:
        _later_parts.reset(token)
    for load_part in later_parts:
        await asyncio.sleep(0)
        if scheduler.status is Status.running:
            load_part()


def load(scheduler: Scheduler, create: Callable[..., Any], graph: dict[str, Any]) -> Any:
    """Call `create` with the arguments of the whole graph, or now with those of its first part."""
    tasks = graph["dsk"]
    later_parts = _later_parts.get()
    # Dask queues the tasks of a group only if it has more than two for each thread.
    size = max(TASKS_AT_ONCE, 2 * scheduler.total_nthreads + 1)
    if later_parts is None or len(tasks) <= size or not _can_be_cut(graph):
        return create(**graph)

    def create_part(keys: list[Any]) -> Any:
        return create(**graph | {"keys": set(keys), "dsk": {key: tasks[key] for key in keys}})

    keys = sorted(tasks, key=lambda key: graph["ordered"].get(key, 0))
    first, *later = (keys[start : start + size] for start in range(0, len(keys), size))
    metrics = create_part(first)
    later_parts += (functools.partial(create_part, part) for part in later)
    return metrics


def _can_be_cut(graph: dict[str, Any]) -> bool:
    # Its tasks must be annotated alike, so that if Dask refuses any, it refuses the first.
    tasks = graph["dsk"]
    common = graph["global_annotations"] or {}
    if graph["actors"] or graph["annotations_by_type"] or any(map(callable, common.values())):
        return False
    return graph["keys"] == tasks.keys() and not any(task.dependencies for task in tasks.values())

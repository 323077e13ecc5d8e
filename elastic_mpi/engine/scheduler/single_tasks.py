"""Dask unpacks each graph on a thread. For that of a `submit`, the way there is all the work."""

from __future__ import annotations

import asyncio
import functools
from typing import Any

from dask._task_spec import Task
from distributed import scheduler

from elastic_mpi.engine.compat.probe import works
from elastic_mpi.engine.compat.uses import Patch


@functools.cache
def unpack_single_tasks_on_the_loop() -> None:
    if not works(Patch.SINGLE_TASKS):
        return
    from dask._expr import LLGExpr

    on_a_thread: Any = scheduler.offload

    @functools.wraps(on_a_thread)
    def offload(*args: Any, **kwargs: Any) -> Any:
        is_quick = type(expr := kwargs.get("expr")) is LLGExpr and _is_one_task(expr.operands[0])
        return (_in_the_next_turn if is_quick else on_a_thread)(*args, **kwargs)

    scheduler.offload = offload


def _is_one_task(graph: object) -> bool:
    return type(graph) is dict and len(graph) == 1 and type(next(iter(graph.values()))) is Task


async def _in_the_next_turn(function: Any, *args: Any, **kwargs: Any) -> Any:
    await asyncio.sleep(0)  # a long row of graphs must not keep the loop from all else
    return function(*args, **kwargs)

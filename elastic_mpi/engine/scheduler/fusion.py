"""Dask fuses the steps of an array or a bag in the scheduler, and drops their annotations then."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import dask.config
from dask._expr import HLGExpr
from dask._task_spec import Task, _execute_subgraph
from dask.typing import Key
from distributed import scheduler

from elastic_mpi.engine.compat.probe import works
from elastic_mpi.engine.compat.uses import Patch
from elastic_mpi.engine.scheduler.time_limits import TIMEOUT, leniency


@functools.cache
def carry_timeouts_through_fusion() -> None:
    if not works(Patch.FUSED_TIMEOUTS):
        return
    materialize: Any = scheduler._materialize_graph

    def materialize_graph(expr: Any, *args: Any, **kwargs: Any) -> Any:
        if not (timeouts := dict(_timeouts_in(expr))):
            return materialize(expr, *args, **kwargs)
        # So that a limit holds for its own step alone. Bags are fused regardless, and must be.
        with dask.config.set({"optimization.fuse.active": False}):
            tasks, annotations = materialize(expr, *args, **kwargs)
        for key, task in tasks.items():
            is_fused = type(task) is Task and task.func is _execute_subgraph
            steps = task.args[0] if is_fused else (key,)
            if limits := [timeouts[step] for step in steps if step in timeouts]:
                annotations.setdefault(TIMEOUT, {})[key] = max(limits, key=leniency)
        return tasks, annotations

    scheduler._materialize_graph = materialize_graph


def _timeouts_in(expr: Any) -> Iterator[tuple[Key, object]]:
    parts = [expr] if isinstance(expr, HLGExpr) else expr.operands
    for graph in (part.hlg for part in parts if isinstance(part, HLGExpr)):
        for layer in graph.layers.values():
            if layer.annotations and TIMEOUT in layer.annotations:
                limit = layer.annotations[TIMEOUT]
                for key in layer.get_output_keys():
                    yield key, limit(key) if callable(limit) else limit

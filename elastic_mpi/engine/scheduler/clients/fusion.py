"""Keeps the pool's annotations when Dask fuses the steps of an array or a bag in the scheduler."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import dask.config
from dask._expr import HLGExpr
from dask._task_spec import Task, _execute_subgraph
from dask.typing import Key
from distributed import scheduler

from elastic_mpi.engine.compat import patches
from elastic_mpi.engine.compat.probe import works
from elastic_mpi.engine.compat.uses import Patch
from elastic_mpi.engine.scheduler.state.annotations import RANKS, SAME_NODE, TIMEOUT, leniency

# A fused task takes the value, among those of its steps, for which this function is greatest.
_WINNERS: dict[str, Callable[[Any], float]] = {
    TIMEOUT: leniency,
    RANKS: lambda ranks: ranks if isinstance(ranks, int) else 0,
    SAME_NODE: bool,
}


def carry_annotations_through_fusion() -> None:
    if works(Patch.FUSED_TIMEOUTS):
        patches.for_schedulers.apply(_annotated_fusion)


def _annotated_fusion() -> AbstractContextManager[None]:
    materialize: Any = scheduler._materialize_graph

    def materialize_graph(expr: Any, *args: Any, **kwargs: Any) -> Any:
        declared = {name: dict(_declared_in(expr, name)) for name in _WINNERS}
        if not any(declared.values()):
            return materialize(expr, *args, **kwargs)
        # Without fusion each annotation holds for its own step alone. Bags are fused regardless,
        # and must be.
        with dask.config.set({"optimization.fuse.active": False}):
            tasks, annotations = materialize(expr, *args, **kwargs)
        for key, task in tasks.items():
            is_fused = type(task) is Task and task.func is _execute_subgraph
            steps = task.args[0] if is_fused else (key,)
            for name, values in declared.items():
                if found := [values[step] for step in steps if step in values]:
                    annotations.setdefault(name, {})[key] = max(found, key=_WINNERS[name])
        return tasks, annotations

    return patches.replaced(scheduler, "_materialize_graph", materialize_graph)


def _declared_in(expr: Any, name: str) -> Iterator[tuple[Key, object]]:
    """Yield each key that has the annotation in the unfused graph, with its value."""
    parts = [expr] if isinstance(expr, HLGExpr) else expr.operands
    for graph in (part.hlg for part in parts if isinstance(part, HLGExpr)):
        for layer in graph.layers.values():
            if layer.annotations and name in layer.annotations:
                value = layer.annotations[name]
                for key in layer.get_output_keys():
                    yield key, value(key) if callable(value) else value

"""In tests/engine a task has taken the time that it declares.

The pool keeps a result that took over 20 ms, and prefetches tasks that take less. A garbage
collection or a busy machine would otherwise decide which of the two a test gets.
"""

import contextvars
import types

import distributed.worker

from elastic_mpi.engine.worker import task_wrapper

INSTANT = 1e-4  # Dask divides by a duration

_spent = contextvars.ContextVar("spent", default=0.0)  # Dask gives each task a context of its own


def declare(seconds):
    _spent.set(_spent.get() + seconds)


def time_tasks_as_declared(monkeypatch):
    run_sync, run_async = distributed.worker._run_task_simple, distributed.worker._run_task_async

    def as_declared(outcome):
        return {**outcome, "start": outcome["stop"] - _spent.get() - INSTANT}

    async def run_coroutine(*args):
        return as_declared(await run_async(*args))

    monkeypatch.setattr(distributed.worker, "_run_task_async", run_coroutine)
    monkeypatch.setattr(
        distributed.worker, "_run_task_simple", lambda *args: as_declared(run_sync(*args))
    )
    monkeypatch.setattr(task_wrapper, "time", types.SimpleNamespace(monotonic=_spent.get))

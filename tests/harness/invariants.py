"""Checks the scheduler's invariants after each event, and finds what its tables still hold."""

import functools
import gc
import inspect
from collections import deque

from distributed.collections import HeapSet
from distributed.scheduler import TaskState, WorkerState

from elastic_mpi.core.failures import blame
from elastic_mpi.engine.scheduler.invariants import validate
from elastic_mpi.engine.scheduler.state.records import (
    AbandonedAttempt,
    Orphan,
    RecoveredValue,
    TaskRecord,
    WorkerRecord,
)

MOST_TASKS = 60  # A larger pool is checked once a step, or the test would take quadratic time.
_OF_A_TASK = (
    TaskRecord,
    TaskState,
    AbandonedAttempt,
    Orphan,
    RecoveredValue,
    blame._FailureHistory,
)
_CONTAINERS = (dict, list, set, frozenset, tuple, deque, HeapSet)
_OUR_MODULES = ("elastic_mpi.engine.scheduler.", "elastic_mpi.core.")


def validate_after_each_event(scheduler, broken):
    """Follow each message, call, periodic job and removal of a worker with `validate`.

    Dask and `Jobs` would log a failure and go on, so it is appended to `broken` instead.
    """

    def check():
        if len(scheduler.tasks) <= MOST_TASKS and not broken:
            try:
                validate(scheduler.parts)
            except AssertionError as error:
                broken.append(error)

    def checked(handler):
        @functools.wraps(handler)
        def plain(*args, **kwargs):
            answer = handler(*args, **kwargs)
            check()
            return answer

        @functools.wraps(handler)
        async def awaited(*args, **kwargs):
            answer = await handler(*args, **kwargs)
            check()
            return answer

        return awaited if inspect.iscoroutinefunction(handler) else plain

    for handlers in (scheduler.handlers, scheduler.stream_handlers):
        handlers.update({op: checked(handler) for op, handler in handlers.items()})
    state = scheduler.parts.state
    for jobs in (state.quick_jobs, state.jobs, state.slow_jobs):
        jobs._jobs[:] = map(checked, jobs._jobs)
    scheduler.remove_worker = checked(scheduler.remove_worker)


def leftovers(parts):
    """Say by which way the parts still reach anything of a task, or a worker that has left."""
    found = []
    seen = set()
    stack = [(parts, "parts")]
    while stack:
        thing, way = stack.pop()
        if id(thing) in seen:
            continue
        seen.add(id(thing))
        if isinstance(thing, _OF_A_TASK) or _has_left(thing):
            found.append(f"{way} has a {type(thing).__name__}")
        elif isinstance(thing, _CONTAINERS):
            members = thing if isinstance(thing, HeapSet) else gc.get_referents(thing)
            stack += ((member, way) for member in members)
        elif _is_ours(thing):
            names = getattr(thing, "__slots__", None) or vars(thing)
            owner = type(thing).__name__
            stack += ((getattr(thing, name), f"{owner}.{name}") for name in names)
    return sorted(set(found))


def _is_ours(thing):
    is_dasks = hasattr(thing, "handle_stream") or hasattr(thing, "active_shuffles")
    return type(thing).__module__.startswith(_OUR_MODULES) and not is_dasks


def _has_left(thing):
    if isinstance(thing, WorkerState):
        return thing.status.name == "closed"
    return isinstance(thing, WorkerRecord) and thing.has_left

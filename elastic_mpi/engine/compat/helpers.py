"""Quicker forms of small helpers that Dask calls for each message or task, with equal results."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import time
import types
from collections.abc import Callable, Hashable
from typing import Any

from distributed import SchedulerPlugin, core, metrics, worker_state_machine

from elastic_mpi.engine.compat.probe import works
from elastic_mpi.engine.compat.uses import Patch


@functools.cache
def quicken_handlers() -> None:
    """Dask asks anew for each message whether its handler is a coroutine function."""
    if works(Patch.QUICK_HELPERS):
        ask: Callable[[Any], bool] = core.iscoroutinefunction
        remembered = functools.lru_cache(256)(ask)
        core.iscoroutinefunction = lambda handler: (
            remembered(handler.__func__) if type(handler) is types.MethodType else ask(handler)
        )


def quicken_plugin(plugin: SchedulerPlugin) -> SchedulerPlugin:
    """Dask calls each plugin at each step of each task, also one that has nothing to do then."""
    if type(plugin).transition is SchedulerPlugin.transition:
        takes_anything_and_needs_no_frame: Any = "".format
        plugin.transition = takes_anything_and_needs_no_frame  # type: ignore[method-assign]
    return plugin


@functools.cache
def quicken_worker() -> None:
    quicken_handlers()
    if works(Patch.QUICK_HELPERS):
        _dispatch_events_directly()
        for event in (
            worker_state_machine.ComputeTaskEvent,
            worker_state_machine.ExecuteSuccessEvent,
        ):
            event.__copy__ = _copier(event)  # type: ignore[union-attr]
        _meter_without_generators(metrics.context_meter)


def _dispatch_events_directly() -> None:
    """Before Python 3.13, a `singledispatchmethod` makes and decorates a function for each call."""
    method = inspect.getattr_static(worker_state_machine.WorkerState, "_handle_event")
    if isinstance(method, functools.singledispatchmethod):
        find = method.dispatcher.dispatch

        def handle_event(state: object, event: object) -> Any:
            return find(type(event))(state, event)

        handle_event.register = method.register  # type: ignore[attr-defined]
        worker_state_machine.WorkerState._handle_event = handle_event  # type: ignore[method-assign,assignment]


def _copier(cls: type) -> Callable[[Any], Any]:
    """The worker copies each event for its log, which by default goes the long way of a pickle."""
    names = {name for base in cls.__mro__ for name in vars(base).get("__slots__", ())}

    def copy(event: Any) -> Any:
        twin: Any = object.__new__(type(event))
        for name in names:
            setattr(twin, name, getattr(event, name))
        if hasattr(event, "__dict__"):
            vars(twin).update(vars(event))
        return twin

    return copy


def _meter_without_generators(meter: Any) -> None:
    """Each task passes through a dozen of them, for the dashboard's fine metrics."""
    stock = meter.meter

    def quick(label: Hashable, *args: Any, **kwargs: Any) -> Any:
        if args or (kwargs and kwargs.keys() != {"func"}):
            return stock(label, *args, **kwargs)
        return _Timing(meter, label, kwargs.get("func", time.perf_counter))

    meter.meter = quick


class _Timing(contextlib.ContextDecorator):
    """Reports the seconds that it lasts, less those that are reported inside it."""

    def __init__(self, meter: Any, label: Hashable, clock: Callable[[], float]) -> None:
        self._meter, self._label, self._clock, self._inside = meter, label, clock, 0.0

    def _recreate_cm(self) -> _Timing:
        return _Timing(self._meter, self._label, self._clock)

    def __enter__(self) -> metrics.MeterOutput:
        callbacks = self._meter._callbacks
        self._token = callbacks.set({**callbacks.get(), self: self._note})
        self._output = metrics.MeterOutput(self._clock(), math.nan, math.nan)
        return self._output

    def __exit__(self, *_: object) -> None:
        output = self._output
        output.stop = self._clock()
        output.delta = max(0.0, output.stop - output.start - self._inside)
        self._meter._callbacks.reset(self._token)
        self._meter.digest_metric(self._label, output.delta, "seconds")

    def _note(self, label: Hashable, value: float, unit: str) -> None:
        if unit == "seconds":
            self._inside += value

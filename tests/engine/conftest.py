"""Runs each of the engine's tests as a coroutine, with `pool` already running."""

import asyncio
import inspect
import os

import dask.config
import pytest
from harness.jitter import add_jitter
from harness.miniature import ControlledPool, guard_core_state
from harness.stopwatch import time_tasks_as_declared

from elastic_mpi.engine.compat import probe


@pytest.fixture
def pool(request, tmp_path, monkeypatch, gate):
    """Make a pool from the test's marker or parameter.

    That gives settings, `allowed_failures`, or a patch to do `without`.
    """
    marker = request.node.get_closest_marker("pool")
    settings = dict(marker.kwargs if marker else getattr(request, "param", {}))
    configuration = {
        "distributed.scheduler.validate": True,
        "distributed.worker.validate": True,
        "distributed.scheduler.allowed-failures": settings.pop("allowed_failures", 3),
        "distributed.scheduler.http.routes": [],
        "distributed.worker.http.routes": [],
        "distributed.worker.profile.enabled": False,
    }
    monkeypatch.setenv(probe.WITHOUT_VARIABLE, settings.pop("without", ""))
    guard_core_state(monkeypatch)
    time_tasks_as_declared(monkeypatch)
    if longest := os.environ.get("JITTER"):
        add_jitter(monkeypatch, float(longest))
    probe.works.cache_clear()
    with dask.config.set(configuration):
        yield ControlledPool(tmp_path, **settings)
    probe.works.cache_clear()
    gate.open()


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    test = pyfuncitem.obj
    if not inspect.iscoroutinefunction(test):
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(test).parameters}

    async def run():
        async with arguments["pool"] as pool:
            await test(**arguments)
            await pool.step()

    asyncio.run(run())
    return True

"""Runs in a coordinator, as a preload of its scheduler: times its loop and counts its workers."""

import asyncio
import os
import time
import uuid

from dask.utils import key_split

from elastic_mpi.engine.comm import gone
from elastic_mpi.engine.scheduler.state.records import Hold

LOG = "BENCHMARK_STALLS"  # the variable that names it
STEP, WORTH_NOTING = 0.01, 0.05


def dask_setup(scheduler):
    scheduler.gauge = asyncio.create_task(_note_stalls(os.environ[LOG]))


async def _note_stalls(path):
    """When a timer was late, by how much, and how much of that the loop has computed."""
    with open(path, "a", buffering=1) as log:
        while True:
            began, used = time.monotonic(), time.thread_time()
            await asyncio.sleep(STEP)
            if (late := time.monotonic() - began - STEP) > WORTH_NOTING:
                log.write(f"{began} {late} {time.thread_time() - used}\n")


def census(dask_scheduler):
    """A rank that is reserved for a wide task is at work too."""
    state = dask_scheduler.parts.state
    return {
        "workers": len(dask_scheduler.workers),
        "at work": sum(bool(each.ws.processing) or each.is_reserved for each in state.workers),
        "held": len(state.tasks.held(Hold.VERDICT)),
        "waiting": state.ready_tasks,
    }


def fill_caches(dask_scheduler):
    """Those that 5,000 losses do not fill: Dask's of key names, and two of departed workers."""
    for number in range(key_split.cache_info().maxsize):
        key_split(f"nap-{number:032x}")
    parts = dask_scheduler.parts
    for number in range(gone.MAX_DEPARTED):
        parts.clients.callers._gone.add(f"Worker-{uuid.uuid4()}")
        parts.workers.calls._gone.add(f"elastic-mpi://127.0.0.2:{10_000 + number}")

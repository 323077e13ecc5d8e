"""Keeps an occasional disk call off the event loop, since a shared file system can hang."""

from __future__ import annotations

import asyncio
import contextlib
import math
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from elastic_mpi.runtime.disk_threads import DiskThreads

T = TypeVar("T")


def start_disk_call(call: Callable[[], T]) -> Future[T]:
    """Start a call on a thread of its own, which ends with it."""
    with contextlib.closing(DiskThreads(1)) as thread:
        return thread.submit(call, math.inf)


async def disk_call(call: Callable[[], T]) -> T:
    return await asyncio.wrap_future(start_disk_call(call))

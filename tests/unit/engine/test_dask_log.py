"""Departures are routine, so they leave no traceback in the log. Other errors do."""

import subprocess
import sys

import pytest

TWO_CALLS_FAIL = """
import asyncio, contextlib
from distributed.comm import CommClosedError
from distributed.utils import All
from elastic_mpi.engine.compat.logs import quieten_dask

async def call(turns):
    for _ in range(turns):
        await asyncio.sleep(0)
    raise {error}("the worker has gone")

async def main():
    with contextlib.suppress({error}):
        await All([call(0), call(10)])
    for _ in range(30):
        await asyncio.sleep(0)

quieten_dask()
asyncio.run(main())
"""


@pytest.mark.parametrize(
    ("error", "is_logged"),
    [("CommClosedError", False), ("ConnectionRefusedError", False), ("ValueError", True)],
)
def test_the_second_of_two_calls_that_fail(error, is_logged):
    command = [sys.executable, "-c", TWO_CALLS_FAIL.format(error=error)]
    log = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stderr
    assert ("Traceback" in log) == is_logged, log

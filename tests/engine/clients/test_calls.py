"""Calls that wait for a coordinator."""

import asyncio

import pytest
from distributed.comm import CommClosedError
from distributed.core import ConnectionPool
from harness.waiting import TIMEOUT

from elastic_mpi.engine.comm.calls import RetryingCalls

pytestmark = pytest.mark.core


async def test_a_call_that_is_given_up_as_it_dials_says_why_and_no_more(pool):
    callers = asyncio.Queue()
    silent = await asyncio.start_server(lambda _, to: callers.put_nowait(to), "127.0.0.1")
    connections = await ConnectionPool()
    calls = RetryingCalls(connections(f"tcp://127.0.0.1:{silent.sockets[0].getsockname()[1]}"), 1)
    call = asyncio.create_task(calls.identity())
    caller = await asyncio.wait_for(callers.get(), TIMEOUT)
    calls.give_up("the worker is closing")
    await connections.close()
    caller.close()
    silent.close()
    with pytest.raises(CommClosedError, match="the worker is closing") as raised:
        await asyncio.wait_for(call, TIMEOUT)
    assert raised.value.__suppress_context__

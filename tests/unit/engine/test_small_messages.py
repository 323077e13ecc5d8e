"""Small messages that are written and read by the shortcut mix with Dask's own, in order."""

import asyncio

import pytest
from distributed.comm import connect, listen
from distributed.protocol import to_serialize

from elastic_mpi.engine.comm.network import has_unread
from elastic_mpi.engine.comm.small import read_arrived, write_at_once

pytestmark = pytest.mark.core


def over_a_connection(test):
    async def run():
        accepted = asyncio.Queue()
        async with listen("tcp://127.0.0.1:0", accepted.put) as listener:
            ours = await connect(listener.contact_address)
            theirs = await accepted.get()
            try:
                await test(ours, theirs)
            finally:
                ours.abort()
                theirs.abort()

    asyncio.run(asyncio.wait_for(run(), 30))


def test_what_needs_dask_is_left_to_it():
    async def test(ours, theirs):
        assert write_at_once(ours, {"n": 1}) and write_at_once(ours, {"n": (2, b"x")})
        for message in ({"n": {3}}, {"n": to_serialize(range(4))}):
            assert not write_at_once(ours, message)
            await ours.write(message)
        assert await theirs.read() == {"n": 1}
        assert list(read_arrived(theirs)) == [{"n": (2, b"x")}, {"n": {3}}]
        assert has_unread(theirs)
        assert await theirs.read() == {"n": range(4)}
        assert not has_unread(theirs)

    over_a_connection(test)


def test_a_full_socket_loses_nothing_and_keeps_the_order():
    async def test(ours, theirs):
        messages = [{"n": n, "filling": bytes(n % 7 * 9000)} for n in range(1000)]
        refused = 0
        for message in messages:
            if not write_at_once(ours, message):
                refused += 1
                await ours.write(message)
        assert 0 < refused < len(messages)
        received = []
        while len(received) < len(messages):
            received += [await theirs.read(), *read_arrived(theirs)]
        assert received == messages

    over_a_connection(test)

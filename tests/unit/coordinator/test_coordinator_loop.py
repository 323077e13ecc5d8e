"""The coordinator's event loop serves every ready socket, and its timers in between."""

import asyncio
import contextlib
import socket
from collections import Counter

from elastic_mpi.coordinator import loop


def test_ready_sockets_take_turns_and_a_closed_one_loses_its_own(monkeypatch):
    monkeypatch.setattr(loop, "SOCKETS_A_TURN", 4)

    async def serve(pairs):
        running, calls, turns = asyncio.get_running_loop(), Counter(), []
        for number, (near, far) in enumerate(pairs):
            far.send(b"never read")
            running.add_reader(near, calls.update, [number])
        while not calls:
            await asyncio.sleep(0)
        unserved = next(number for number in range(len(pairs)) if number not in calls)
        running.remove_reader(pairs[unserved][0])
        running.add_reader(pairs[unserved][0], calls.update, ["emptied"])
        pairs[unserved][0].recv(100)
        for _ in range(20):
            before = calls.total()
            await asyncio.sleep(0)
            turns.append(calls.total() - before)
        return calls, turns, unserved

    with contextlib.ExitStack() as stack:
        pairs = [tuple(map(stack.enter_context, socket.socketpair())) for _ in range(20)]
        calls, turns, unserved = loop.run(serve(pairs))
    assert max(turns) == 4
    assert calls.keys() == set(range(20)) - {unserved}
    assert max(calls.values()) - min(calls.values()) <= 1

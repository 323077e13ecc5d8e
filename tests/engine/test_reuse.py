"""What a task went through in one run does not change whether the next can reuse its result."""

import operator

import pytest
from distributed import Client

pytestmark = [pytest.mark.core, pytest.mark.pool(resume=True)]


def hold(gate, task):
    return gate.hold(task)


@pytest.mark.parametrize("kind", ["function", "method"])
@pytest.mark.parametrize("trouble", ["preempted", "submitted again"])
async def test_a_result_and_what_follows_it_are_reused(pool, gate, kind, trouble):
    def submit(client):
        call = (hold, gate, 1) if kind == "function" else (gate.hold, 1)
        first = client.submit(*call, key="first")
        return [first, client.submit(operator.neg, first, key="second")]

    def connect():
        return Client(pool.scheduler.address, asynchronous=True, set_as_default=False)

    ranks = await pool.section("one")
    futures = submit(pool.client)
    await pool.started(gate, 1)
    if trouble == "preempted":
        await pool.replace(ranks, "two")
        await pool.started(gate, 2)
    else:
        async with connect() as other:
            same = submit(other)
            wanted = pool.scheduler.clients[other.id].wants_what
            await pool.until(lambda: len(wanted) == len(same), "the same graph")
        await pool.until(lambda: other.id not in pool.scheduler.clients, "that client to go")
    gate.open()
    assert await pool.result(pool.client.gather(futures)) == [1, -1]
    await pool.kept(results=2)
    with pool.scheduler.parts.carried.client_died.set_to(True):
        pool.scheduler.client_releases_keys(["first", "second"], pool.client.id)
    async with connect() as client:
        assert await pool.result(client.gather(submit(client))) == [1, -1]
    await pool.kept(reused=2)

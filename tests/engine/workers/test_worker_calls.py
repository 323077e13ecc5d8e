"""No call waits on a worker that the pool has given up."""

import asyncio
import socket

import pytest
from dask.utils import has_keyword
from distributed import Client, Scheduler, WorkerPlugin
from distributed.core import ConnectionPool
from harness.freezing import frozen

from elastic_mpi.engine.comm.gone import hang_up

pytestmark = pytest.mark.core


def holders(pool, future):
    return sorted(ws.name for ws in pool.scheduler.tasks[future.key].who_has)


async def scattered(pool, worker):
    return await pool.result(pool.client.scatter(b"data", workers=[worker.address]))


async def test_replication_goes_on_without_a_frozen_target(pool):
    [one], [cold], _ = [await pool.section(name) for name in ("one", "cold", "two")]
    data = await scattered(pool, one.worker)
    with frozen(pool, cold) as worker:
        call = asyncio.ensure_future(pool.client.replicate(data))
        await worker.called()
        await worker.evict()
        await pool.result(call)
    assert holders(pool, data) == ["one-0", "two-0"]


@pytest.mark.parametrize("kind", ["pool", "stock"])
async def test_replication_from_frozen_holders_goes_on_from_the_keeper(pool, kind):
    """When the first holder fails, Dask's worker tries the second, which has left too."""
    cold = await pool.section("cold", 2)
    data = await pool.result(pool.client.scatter(b"data", broadcast=True))
    [warm] = await pool.section("warm")
    async with pool.stock_worker(name="stock") as stock:
        target = stock if kind == "stock" else warm.worker
        with frozen(pool, cold[0]) as one, frozen(pool, cold[1]) as two:
            call = asyncio.ensure_future(pool.client.replicate(data, workers=[target.address]))
            await pool.until(lambda: one.calls or two.calls, "a call to a frozen holder")
            cold[1].frozen = True  # so that they are given up together
            await one.evict()
            await two.evict()
            await pool.result(call)
        assert holders(pool, data) == [target.name]


async def test_replication_passes_over_a_named_worker_that_has_left(pool):
    """As after `scatter(direct=True, broadcast=True)`, which names every worker."""
    one, two, dead = [(await pool.section(name))[0] for name in ("one", "two", "dead")]
    data = await scattered(pool, one.worker)
    await pool.kill(dead)
    named = [rank.worker.address for rank in (one, two, dead)]
    await pool.result(pool.client.replicate(data, workers=named))
    assert holders(pool, data) == ["one-0", "two-0"]


async def test_a_plugin_is_registered_with_the_workers_that_stay(pool):
    [warm], [cold] = await pool.section("warm"), await pool.section("cold")
    with frozen(pool, cold) as worker:
        call = asyncio.ensure_future(pool.client.register_plugin(WorkerPlugin(), name="p"))
        await worker.called()
        await worker.evict()
        assert list(await pool.result(call)) == [warm.worker.address]


async def test_a_broadcast_still_fails_for_a_worker_that_stays(pool):
    [rude], _ = await pool.section("rude"), await pool.section("polite")
    rude.worker.handlers["echo"] = lambda comm: comm.abort()
    with pytest.raises(OSError):
        await pool.result(pool.scheduler.broadcast(msg={"op": "echo"}))


async def test_a_worker_that_has_left_is_not_dialled(pool):
    [cold], [warm] = await pool.section("cold"), await pool.section("warm")
    address = cold.worker.address
    with frozen(pool, cold) as worker:
        await worker.evict()
        with pytest.raises(OSError, match="has left the pool"):
            await pool.result(pool.client.run(int, workers=[address]))
        await pool.until(lambda: "connect" in vars(warm.worker.rpc), "the news to spread")
        with pytest.raises(OSError, match="has left the pool"):
            await pool.result(warm.worker.rpc(address).echo())
        assert worker.calls == []


async def test_a_call_that_outlives_its_coordinator_fails_as_one_to_a_lost_worker(pool):
    [rank] = await pool.section("only")
    call = pool.scheduler.rpc(rank.worker.address).echo
    await pool.end_coordinator()
    await pool.start_successor()
    with pytest.raises(OSError, match="has left the pool"):
        await call()


async def test_hanging_up_again_and_again_only_fails_the_dial(pool):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"tcp://127.0.0.1:{silent.getsockname()[1]}"
        async with ConnectionPool() as connections:
            dialling = asyncio.create_task(connections.connect(address))
            while not dialling.done():
                await asyncio.sleep(0)
                hang_up(connections, address)
                await asyncio.sleep(0)
                connections.remove(address)  # as Dask does when it hears of the same loss
            with pytest.raises(OSError, match="Address removed"):
                await dialling


async def test_a_coordinator_at_the_address_of_an_old_worker_is_dialled(pool):
    [rank] = await pool.section("a")
    rank.worker.stream_handlers["remove-worker"](worker=pool.scheduler.address, stimulus_id="old")
    assert await pool.result(rank.worker.scheduler.echo(data=1)) == 1


async def test_a_new_worker_at_the_address_of_an_old_one_is_dialled(pool):
    [rank] = await pool.section("peer")
    async with pool.stock_worker() as old:
        await pool.cut_off(old)
    await pool.until(lambda: "connect" in vars(rank.worker.rpc), "the news to spread")
    async with pool.stock_worker(port=old.port) as new:
        assert new.address == old.address
        assert await pool.result(pool.client.run(int, workers=[new.address])) == {new.address: 0}
        assert await pool.result(rank.worker.rpc(new.address).echo(data=1)) == 1


async def test_run_for_a_client_that_does_without_pickle(pool):
    await pool.section("one", 2)
    options = {"asynchronous": True, "set_as_default": False, "serializers": ["dask", "msgpack"]}
    async with Client(pool.scheduler.address, **options) as client:
        assert list((await pool.result(client.run(lambda: 1))).values()) == [1, 1]


async def test_every_handler_is_given_the_serializers_that_dasks_own_is(pool):
    stock = Scheduler(dashboard_address="127.0.0.1:0", host="127.0.0.1")
    try:
        takers = {op for op, each in stock.handlers.items() if has_keyword(each, "serializers")}
    finally:
        await stock.close()
    assert "broadcast" in takers
    assert [
        op for op in takers if not has_keyword(pool.scheduler.handlers[op], "serializers")
    ] == []

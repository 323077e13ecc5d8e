"""What a lost worker held or waited for in the scheduler ends with it.

The tests make the calls that `Lock` and its kin make, over a worker's or a client's connections.
"""

import asyncio

import pytest
from distributed import Lock, Semaphore
from harness.freezing import frozen

pytestmark = pytest.mark.core


async def acquire(caller, lease, **options):
    await caller.scheduler.semaphore_register(name="lock", max_leases=1, lease_timeout=None)
    return await caller.scheduler.semaphore_acquire(name="lock", lease_id=lease, **options)


def leases(pool):
    return list(pool.scheduler.extensions["semaphores"].leases["lock"])


def waiting(pool, op):
    return list(pool.scheduler._comms.values()).count(op)


async def begin(pool, op, call):
    """Returns once the scheduler is serving it."""
    before, task = waiting(pool, op), asyncio.ensure_future(call)
    task.add_done_callback(lambda _: task.cancelled() or task.exception())
    await pool.until(lambda: waiting(pool, op) > before, f"{op} to wait")
    return task


async def freeze(pool, rank):
    with frozen(pool, rank) as worker:
        await worker.evict()


@pytest.mark.parametrize("how", ["kill", "crash", "freeze"])
async def test_a_lease_goes_to_the_next_in_line(pool, how):
    [rank] = await pool.section("holder")
    await acquire(rank.worker, "first")
    second = await begin(pool, "semaphore_acquire", acquire(pool.client, "second"))
    await (freeze(pool, rank) if how == "freeze" else getattr(pool, how)(rank))
    assert await pool.result(second)
    assert leases(pool) == ["second"]


async def test_a_stock_workers_lease_is_released(pool):
    async with pool.stock_worker() as worker:
        worker.periodic_callbacks["heartbeat"].stop()
        await pool.until(lambda: not worker.rpc.active, "its connections to be idle")
        worker.rpc.collect()  # so that it has one connection for both calls
        await worker.heartbeat()
        await acquire(worker, "stock")
        await pool.cut_off(worker)
    await pool.until(lambda: not leases(pool), "the release")


async def test_only_the_loss_of_a_holder_ends_its_lease_and_not_a_closed_connection(pool):
    [rank], [other] = await pool.section("holder"), await pool.section("other")
    await acquire(rank.worker, "first")
    await pool.client.scheduler.multi_lock_acquire(locks=["a"], id="client", num_locks=1)
    idle = [comm for c in (rank.worker, pool.client) for comm in c.rpc.available[c.scheduler.addr]]
    addresses = {comm.local_address for comm in idle}
    rank.worker.rpc.collect()
    pool.client.rpc.collect()
    await pool.until(
        lambda: not addresses & {comm.peer_address for comm in pool.scheduler._comms}, "the closing"
    )
    await pool.kill(other)
    assert leases(pool) == ["first"]
    await pool.kill(rank)
    assert leases(pool) == []
    assert "client" in pool.scheduler.extensions["multi_locks"].requests


async def test_a_frozen_waiter_gives_up_its_place(pool):
    [rank] = await pool.section("waiter")
    await acquire(pool.client, "first")
    await begin(pool, "semaphore_acquire", acquire(rank.worker, "dead"))
    with frozen(pool, rank) as worker:
        await worker.evict()
        await pool.until(lambda: not waiting(pool, "semaphore_acquire"), "the wait to end")
        assert pool.scheduler.extensions["semaphores"].metrics["pending"]["lock"] == 0
        await pool.client.scheduler.semaphore_release(name="lock", lease_id="first")
        assert await acquire(pool.client, "second", timeout=0)


async def test_a_worker_that_thaws_can_neither_renew_its_lease_nor_take_one(pool):
    [rank] = await pool.section("holder")
    await acquire(rank.worker, "first")
    with frozen(pool, rank) as worker:
        await worker.evict()
        await pool.until(lambda: not leases(pool), "the release")
        await rank.worker.scheduler.semaphore_refresh_leases(name="lock", lease_ids=["first"])
        with pytest.raises(OSError):
            await acquire(rank.worker, "again")
        assert leases(pool) == []


async def test_a_multi_lock_is_released_by_holder_and_waiter(pool):
    holder, waiter = await pool.section("doomed", 2)

    def ask(caller, id, *locks):
        return caller.scheduler.multi_lock_acquire(locks=locks, id=id, num_locks=len(locks))

    await ask(holder.worker, "holder", "a")
    await begin(pool, "multi_lock_acquire", ask(waiter.worker, "waiter", "a", "b"))
    last = await begin(pool, "multi_lock_acquire", ask(pool.client, "last", "a", "b"))
    await pool.kill(holder, waiter)
    assert await pool.result(last)
    assert list(pool.scheduler.extensions["multi_locks"].requests) == ["last"]


async def test_a_multi_lock_may_be_released_again_as_when_an_answer_was_lost(pool):
    calls = pool.client.scheduler
    await calls.multi_lock_acquire(locks=["a"], id="first", num_locks=1)
    await calls.multi_lock_release(id="first")
    await calls.multi_lock_acquire(locks=["a"], id="second", num_locks=1)
    await calls.multi_lock_release(id="first")
    assert list(pool.scheduler.extensions["multi_locks"].requests) == ["second"]


async def take(caller, kind, id):
    if kind == "lease":
        return await acquire(caller, id)
    return await caller.scheduler.multi_lock_acquire(locks=["a", id], id=id, num_locks=2)


async def give_back(caller, kind, id):
    if kind == "lease":
        return await caller.scheduler.semaphore_release(name="lock", lease_id=id)
    return await caller.scheduler.multi_lock_release(id=id)


@pytest.mark.filterwarnings("ignore:elastic-mpi")
@pytest.mark.parametrize("kind", ["lease", "multi-lock"])
@pytest.mark.parametrize("is_taken", [True, False])
async def test_a_holder_that_is_late_for_a_successor_goes_if_another_has_its_lock(
    pool, kind, is_taken
):
    [rank] = await pool.section("late")
    await pool.result(pool.client.submit(abs, 1))
    await take(late := rank.worker, kind, "late")
    await pool.end_coordinator()
    rank.frozen = True
    await pool.start_successor()
    await pool.advance(21)
    if is_taken:
        assert await pool.result(take(pool.client, kind, "other"))
    rank.frozen = False
    rank.follow(pool.pool, pool.home)
    if is_taken:
        await pool.until(lambda: rank.worker is not late, "the replacement")
        await pool.result(give_back(pool.client, kind, "other"))
    else:
        await pool.result(give_back(late, kind, "late"))
    assert await pool.result(take(pool.client, kind, "next"))
    assert (rank.worker is late) != is_taken


@pytest.mark.parametrize("batch", [False, 3])
@pytest.mark.parametrize("put", ["before the eviction", "after it"])
async def test_a_frozen_reader_swallows_no_item(pool, batch, put):
    [rank], queue = await pool.section("reader"), pool.client.scheduler
    await queue.queue_create(name="q")
    await begin(pool, "queue_get", rank.worker.scheduler.queue_get(name="q", batch=batch))
    with frozen(pool, rank) as worker:
        if put == "after it":
            await worker.evict()
        for item in range(4):
            await queue.queue_put(name="q", data=item)
        if put == "before the eviction":
            await worker.evict()
        await pool.until(lambda: not waiting(pool, "queue_get"), "the wait to end")
        assert [r["value"] for r in await queue.queue_get(name="q", batch=True)] == [0, 1, 2, 3]


async def test_half_a_batch_goes_to_the_next_reader(pool):
    [rank], queue = await pool.section("reader"), pool.client.scheduler
    await queue.queue_create(name="q")
    await queue.queue_put(name="q", data="only")
    await begin(pool, "queue_get", rank.worker.scheduler.queue_get(name="q", batch=2))
    second = await begin(pool, "queue_get", queue.queue_get(name="q"))
    await pool.kill(rank)
    assert (await pool.result(second))["value"] == "only"


async def test_a_living_reader_gets_its_item_and_its_timeout(pool):
    [rank], queue = await pool.section("reader"), pool.client.scheduler
    await queue.queue_create(name="q")
    with pytest.raises(TimeoutError):
        await rank.worker.scheduler.queue_get(name="q", timeout=0.01)
    read = await begin(pool, "queue_get", rank.worker.scheduler.queue_get(name="q"))
    await queue.queue_put(name="q", data="item")
    assert (await pool.result(read))["value"] == "item"


async def test_a_dead_writer_of_a_full_queue_leaves_nothing(pool):
    [rank], queue = await pool.section("writer"), pool.client.scheduler
    future = pool.client.submit(abs, -1)
    await pool.result(future)
    await queue.queue_create(name="q", maxsize=1)
    await queue.queue_put(name="q", data="fills it")
    await begin(pool, "queue_put", rank.worker.scheduler.queue_put(name="q", key=future.key))
    await pool.kill(rank)
    future.release()
    await pool.until(lambda: not pool.scheduler.tasks, "the future's release")
    await queue.queue_get(name="q")
    assert await queue.queue_qsize(name="q") == 0


@pytest.mark.parametrize("op", ["event_wait", "variable_get"])
async def test_a_dead_workers_wait_ends(pool, op):
    [rank] = await pool.section("waiter")
    await begin(pool, op, getattr(rank.worker.scheduler, op)(name="x"))
    living = await begin(pool, op, getattr(pool.client.scheduler, op)(name="x"))
    await pool.kill(rank)
    await pool.until(lambda: waiting(pool, op) == 1, "the wait to end")
    await pool.client.scheduler.event_set(name="x")
    await pool.client.scheduler.variable_set(name="x", data=1)
    assert await pool.result(living)


async def test_a_variable_can_be_deleted_though_a_reader_died_with_its_future(pool):
    [rank] = await pool.section("reader")
    future = pool.client.submit(abs, -1)
    await pool.result(future)
    await pool.client.scheduler.variable_set(name="v", key=future.key)
    await rank.worker.scheduler.variable_get(name="v")
    await pool.kill(rank)
    pool.client._send_to_scheduler({"op": "variable_delete", "name": "v"})
    future.release()
    await pool.until(lambda: not pool.scheduler.tasks, "the future's release")


@pytest.mark.parametrize("kind", [Lock, Semaphore])
async def test_a_lock_may_be_named_by_a_list(pool, gate, kind):
    def hold(task):
        with kind(name=["run", [1, 2]]):
            return gate.hold(task)

    [first], _ = await pool.section("first"), await pool.section("second")
    holder = pool.client.submit(hold, "holder", workers=[first.name], allow_other_workers=True)
    await pool.started(gate, 1)
    await pool.end_coordinator()
    await pool.start_successor()
    waiter = pool.client.submit(hold, "waiter")
    await pool.placed(waiter, "second-0")
    assert len(gate.starts()) == 1
    gate.open()
    assert await pool.result(pool.client.gather([holder, waiter])) == ["holder", "waiter"]

"""All users of a result see the same value, though its task draws another each time."""

import asyncio
import contextlib
import operator
import threading
from collections import Counter

import dask
import dask.array as da
import numpy as np
import pytest
from distributed import Worker
from harness.freezing import unheard
from harness.waiting import TIMEOUT

import elastic_mpi
from elastic_mpi import ElasticMPIError
from elastic_mpi.engine.worker.inspecting import checksum_of
from elastic_mpi.store.results import values

pytestmark = [pytest.mark.core, pytest.mark.filterwarnings("ignore:elastic-mpi")]

MB = 2**20
CHUNK = ("drawn", 0)  # A large result with such a key is not worth a copy.
NO_ROOM = pytest.mark.pool(keep_limit=MB)


def runs(gate):
    return Counter(start.task for start in gate.starts())


def draw(gate, size, seed=None):
    gate.note("draw")
    return np.random.default_rng(seed).random(size // 8)


def users_of(pool, gate, value):
    """One user ends at once, and the other waits at the gate. Each returns what it has seen."""

    def late(values):
        gate.hold("late")
        return values[0]

    first = dask.delayed(lambda values: gate.slow("early", values[0]))(value)
    second = dask.delayed(lambda values, _: late(values))(value, first)
    return pool.client.compute([first, second], optimize_graph=False)


@pytest.mark.parametrize("pool", [{}, {"keep_limit": MB}], indirect=True, ids=["room", "no room"])
@pytest.mark.parametrize("size", [8, 40 * MB], ids=["small", "large"])
@pytest.mark.parametrize("key", ["drawn", CHUNK], ids=["task", "chunk"])
async def test_a_user_before_a_loss_and_one_after_it_agree(pool, gate, size, key):
    ranks = await pool.section("first")
    futures = users_of(pool, gate, dask.delayed(draw)(gate, size, dask_key_name=key))
    await pool.started(gate, 1, "late")
    await pool.replace(ranks, "second")
    gate.open()
    early, late = await pool.result(pool.client.gather(futures))
    assert early == late


@NO_ROOM
async def test_a_result_that_comes_out_the_same_costs_its_users_nothing(pool, gate):
    ranks = await pool.section("first")
    futures = users_of(pool, gate, dask.delayed(draw)(gate, 8 * MB, seed=1))
    await pool.started(gate, 1, "late")
    early = await pool.result(futures[0])
    await pool.replace(ranks, "second")
    gate.open()
    assert await pool.result(futures[1]) == early
    assert runs(gate) == {"draw": 2, "early": 1, "late": 2}


@NO_ROOM
async def test_what_the_script_has_seen_is_never_contradicted(pool, gate):
    ranks = await pool.section("first")
    early, late = users_of(pool, gate, dask.delayed(draw)(gate, 8 * MB))
    await pool.started(gate, 1, "late")
    seen = await pool.result(early)
    await pool.replace(ranks, "second")
    gate.open()
    with pytest.raises(ElasticMPIError, match="has another value now"):
        await pool.result(late)
    assert await pool.result(early) == seen


@NO_ROOM
async def test_a_lost_result_fails_if_its_input_has_failed_since(pool, gate):
    def only_once():
        return bytes(8 * MB) if len(gate.starts(gate.note("once"))) == 1 else 1 / 0

    ranks = await pool.section("first")
    source = dask.delayed(only_once)()
    user = pool.client.compute(dask.delayed(bytearray)(source), optimize_graph=False)
    await pool.until(user.done, "the result")
    with pytest.raises(ZeroDivisionError):
        await pool.result(failed := pool.client.compute(source, optimize_graph=False))
    await pool.replace(ranks, "second")
    await pool.until(lambda: user.status == failed.status, "the error")


@pytest.mark.parametrize("pool", [{}, {"keep_limit": MB}], indirect=True, ids=["room", "no room"])
async def test_a_finished_future_keeps_its_value_or_fails(pool, gate):
    ranks = await pool.section("first")
    future = pool.client.submit(draw, gate, 8 * MB)
    seen = await pool.result(future)
    await pool.replace(ranks, "second")
    again = pool.client.submit(np.copy, future)
    if pool.files:
        np.testing.assert_array_equal(await pool.result(again), seen)
    else:
        with pytest.raises(ElasticMPIError, match="has another value now"):
            await pool.result(again)
    assert runs(gate) == {"draw": 1 if pool.files else 2}


async def test_a_result_is_handed_out_only_once_its_slow_copy_is_made(pool, gate, monkeypatch):
    ranks = await pool.section("first")
    writing, write = threading.Event(), values.write
    monkeypatch.setattr(values, "write", lambda *a, **k: writing.wait(TIMEOUT) and write(*a, **k))
    future = pool.client.submit(draw, gate, 8 * MB)
    await pool.until(future.done, "the result")
    fetching = asyncio.ensure_future(pool.client.gather(future))
    await pool.result(pool.client.submit(abs, 1))
    assert not fetching.done()
    writing.set()
    seen = await pool.result(fetching)
    await pool.replace(ranks, "second")
    np.testing.assert_array_equal(await pool.result(future), seen)


@NO_ROOM
async def test_a_successor_knows_what_the_users_have_seen(pool, gate):
    [rank] = await pool.section("first")
    futures = users_of(pool, gate, dask.delayed(draw)(gate, 8 * MB))
    await pool.started(gate, 1, "late")
    await pool.store.flush(sync=True)
    await pool.end_coordinator()
    await rank.vanish()
    await pool.start_successor()
    await pool.section("second")
    await pool.advance(21)  # for the section that does not come
    gate.open()
    with pytest.raises(ElasticMPIError, match="has another value now"):
        await pool.result(futures[1])


@NO_ROOM
async def test_a_checkpoint_holds_only_for_the_inputs_that_it_came_from(pool, gate):
    def resume(values):
        first = elastic_mpi.restore(values[0])
        elastic_mpi.checkpoint(first)
        gate.hold("resume")
        return first == values[0]

    ranks = await pool.section("first")
    future = pool.client.compute(
        dask.delayed(resume)(dask.delayed(draw)(gate, 8 * MB)), optimize_graph=False
    )
    await pool.started(gate, 1, "resume")
    await pool.replace(ranks, "second")
    gate.open()
    assert await pool.result(future)


@pytest.mark.parametrize("direct", [False, True])
@pytest.mark.parametrize("size", [8, 8 * MB], ids=["small", "large"])
async def test_scattered_data_is_copied_before_a_task_can_change_it(pool, gate, direct, size):
    def shift(values):
        values += 1
        gate.hold("shift")
        return values.mean()

    ranks = await pool.section("first")
    zeros = await pool.client.scatter(np.zeros(size // 8), direct=direct)
    shifted = pool.client.submit(shift, zeros)
    await pool.started(gate, 1)
    await pool.replace(ranks, "second")
    gate.open()
    assert await pool.result(shifted) == 1


@pytest.mark.pool(shuffle="p2p")
async def test_a_shuffle_keeps_no_rows_of_a_value_that_was_taken_back(pool, gate):
    def half(values, name):
        gate.hold(name)
        return values[None, :4]

    ranks, _ = await pool.section("first"), await pool.section("second")
    with dask.annotate(workers="first-0", allow_other_workers=True):
        drawn = dask.delayed(draw)(gate, 8 * MB, dask_key_name=CHUNK)
        halves = [dask.delayed(half)(drawn, name, dask_key_name=name) for name in "ab"]
    rows = da.concatenate([da.from_delayed(each, (1, 4), float) for each in halves])
    with dask.annotate(workers="second-0"):
        columns = rows.rechunk((2, 1), method="p2p", block_size_limit=1)
    future = pool.client.compute(columns, optimize_graph=False)
    await pool.started(gate, 2)
    gate.open(gate.starts()[-1].task)
    tasks = pool.scheduler.tasks
    await pool.until(
        lambda: any("transfer" in str(key) and ts.who_has for key, ts in tasks.items()),
        "a transfer",
    )
    await pool.kill(*ranks)
    gate.open()
    a, b = await pool.result(future)
    np.testing.assert_array_equal(a, b)
    assert runs(gate)["draw"] == 2


async def test_a_task_that_dask_releases_and_wants_again_waits_for_its_last_attempt(pool, gate):
    await pool.section("one", 2)
    future = pool.client.submit(gate.hold_by_attempt, "task")
    await pool.started(gate, 1)
    pool.scheduler.transitions({future.key: "released"}, "as a shuffle's new start does")
    await pool.advance(1)
    assert pool.where(future) == "no-worker"
    gate.open()
    assert await pool.result(future) == 2


async def test_a_slow_transfer_of_a_value_that_was_taken_back_is_discarded(pool, gate, monkeypatch):
    async def gather_slowly(*args, **kwargs):
        event = await gather(*args, **kwargs)
        transfers.append(event)
        await may_end.wait()
        return event

    gather, transfers, may_end = Worker.gather_dep, [], asyncio.Event()
    monkeypatch.setattr(Worker, "gather_dep", gather_slowly)
    first, _ = await pool.section("first"), await pool.section("second")
    with dask.annotate(workers=["first-0", "third-0"]):
        drawn = dask.delayed(draw)(gate, 8 * MB, dask_key_name=CHUNK)
        early = dask.delayed(operator.getitem)(drawn, 0)
        late = dask.delayed(lambda values, _: gate.hold("late") and values[0])(drawn, early)
    with dask.annotate(workers="second-0"):
        passed_on = dask.delayed(float)(early)
    futures = pool.client.compute([passed_on, late], optimize_graph=False)
    await pool.until(lambda: transfers and gate.starts("late"), "the transfer")
    await pool.replace(first, "third")
    gate.open()
    await pool.until(futures[1].done, "the late user")
    may_end.set()
    passed_on, late = await pool.result(pool.client.gather(futures))
    assert passed_on == late


def move(pool, keys, name):
    pool.scheduler.set_restrictions({key: [pool.scheduler.aliases[name]] for key in keys})


async def test_an_unheard_replica_is_not_taken_for_its_tasks_next_result(pool, gate):
    first, _ = await pool.section("first"), await pool.section("second")
    with dask.annotate(workers="first-0"):
        drawn = dask.delayed(draw)(gate, 8 * MB, dask_key_name=CHUNK)
        early = dask.delayed(lambda values: gate.slow("early", values[0]))(drawn)
    with dask.annotate(workers="second-0"):
        late = dask.delayed(lambda values, _: values[0])(drawn, early)
    futures = pool.client.compute([early, late], optimize_graph=False)
    async with unheard(pool):
        move(pool, [CHUNK, early.key], "second-0")
        await pool.kill(*first)
        await pool.placed(drawn, "second-0")
    await pool.until(futures[1].done, "the late user")
    early, late = await pool.result(pool.client.gather(futures))
    assert early == late


@pytest.mark.parametrize("is_heard_first", [False, True])
async def test_an_unheard_replica_is_not_taken_for_a_newer_value(pool, gate, is_heard_first):
    def first_item(worker):
        return pool.client.submit(operator.getitem, drawn, 0, workers=worker, pure=False)

    first, _ = await pool.section("first"), await pool.section("third")
    await pool.section("second", nthreads=2)
    with dask.annotate(workers="first-0"):
        source = dask.delayed(draw)(gate, 8 * MB, dask_key_name=CHUNK)
    with dask.annotate(workers="second-0"):
        dropped = pool.client.compute(dask.delayed(len)(source), optimize_graph=False)
    async with unheard(pool):
        move(pool, [CHUNK], "third-0")
        await pool.kill(*first)
        drawn = pool.client.compute(source, optimize_graph=False)
        dropped.release()
        on_third = await pool.result(first_item("third-0"))
        if not is_heard_first:
            on_second = first_item("second-0")
            await pool.placed(on_second, "second-0")
    if is_heard_first:
        await pool.result(pool.client.submit(abs, 1, workers="second-0"))
        on_second = first_item("second-0")
    assert await pool.result(on_second) == on_third


@pytest.mark.parametrize("start", ["heard", "unheard"])
async def test_a_task_that_is_taken_back_finds_its_other_input_unchanged(pool, gate, start):
    def shift(values, _):
        values += 1
        gate.hold("shift")
        return values.mean()

    first, _ = await pool.section("first"), await pool.section("second", nthreads=2)
    await pool.section("third")
    with dask.annotate(workers="first-0"):
        drawn = dask.delayed(draw)(gate, 8 * MB, dask_key_name=CHUNK)
        early = dask.delayed(lambda values: values[0])(drawn)
        late = dask.delayed(lambda values, _: gate.hold("late"))(drawn, early)
    with dask.annotate(workers="second-0"):
        zeros = dask.delayed(np.zeros)(10**6, dask_key_name=("zeros", 0))
        shifted = dask.delayed(shift)(zeros, early)
    futures = pool.client.compute([shifted, late], optimize_graph=False)
    is_heard = start == "heard"
    async with contextlib.nullcontext() if is_heard else unheard(pool, "task-started", shifted.key):
        await pool.started(gate, 2)
        assert not pool.task(zeros).copy
        move(pool, [CHUNK, early.key, late.key], "third-0")
        await pool.kill(*first)
        await pool.until(lambda: len(gate.starts("late")) == 2, "the other value to be in use")
    gate.open()
    assert await pool.result(futures[0]) == 1


async def test_an_actor_is_not_made_again_without_its_state(pool, gate):
    """Dask itself sees to that only while a client holds the actor's future."""
    ranks = await pool.section("first")
    user = pool.client.submit(gate.hold, "user", pool.client.submit(list, actor=True))
    await pool.started(gate, 1)
    wanted = pool.scheduler.clients[pool.client.id].wants_what
    await pool.until(lambda: len(wanted) == 1, "the actor's future to go")
    await pool.replace(ranks, "second")
    with pytest.raises(ElasticMPIError, match="lost with its worker"):
        await pool.result(user)


def sets_and_layouts(variant):
    text = "".join(["sa", "me"])
    array = np.arange(12).reshape(3, 4)
    return {
        "set": set(range(0, 800, 8)[:: (1, -1)[variant]]),
        "shared": [text, (text, "same")[variant]],
        "array": (array, np.asfortranarray(array))[variant],
    }


def test_equal_values_have_one_checksum_and_others_do_not():
    cycle = [1]
    cycle.append(cycle)
    assert checksum_of(sets_and_layouts(0)) == checksum_of(sets_and_layouts(1))
    values = [0, 0.0, "0", [0], {0}, np.zeros(4), np.zeros((2, 2)), np.zeros(4, "i8"), cycle]
    for position in (0, 1, 1021, 9999):
        values += [np.eye(1, 10_000, position), -np.eye(1, 10_000, position)]
    assert len(set(map(checksum_of, values)) - {None}) == len(values)

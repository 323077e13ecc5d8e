"""A task that waits on one worker moves to a free one, and never runs twice for it."""

from collections import Counter
from functools import partial

import dask
import dask.array as da
import dask.dataframe as dd
import pandas as pd
import pytest

from elastic_mpi.engine import wire
from elastic_mpi.engine.scheduler.placement.retractions import ANSWER_WITHIN

pytestmark = pytest.mark.core


def runs_once(gate):
    return set(Counter(start.task for start in gate.starts()).values()) == {1}


async def two_on_one_worker(pool, gate, **options):
    """The rank, and the futures of a task that runs and of one that waits behind it."""
    [rank] = await pool.section("early")
    running = pool.client.submit(gate.hold, "running")
    await pool.started(gate, 1)
    waiting = pool.client.submit(gate.hold, "waiting", **options)
    await pool.placed(waiting, "early-0")
    return rank, running, waiting


class Deafness:
    """A worker reads no order from its first recall on, as if its task held the GIL."""

    def __init__(self, worker):
        self.missed, self._handlers = [], worker.stream_handlers
        orders = {wire.RETRACT, wire.BARRIER, wire.COMPUTE, "compute-task", "free-keys"}
        self._own = {op: handler for op, handler in self._handlers.items() if op in orders}
        self._handlers.update({op: partial(self._arrive, op) for op in self._own})

    def _arrive(self, op, **message):
        if self.missed or op == wire.RETRACT:
            self.missed.append((op, message))
        else:
            self._own[op](**message)

    def end(self):
        self._handlers.update(self._own)
        for op, message in self.missed:
            self._own[op](**message)


async def moves_only_on_an_answer(pool, rank, waiting):
    deafness = Deafness(rank.worker)
    await pool.section("late")
    await pool.until(lambda: deafness.missed, "the recall")
    await pool.advance(5)
    assert pool.where(waiting) == "early-0"
    deafness.end()
    await pool.placed(waiting, "late-0")


@pytest.mark.parametrize("pool", [{}, {"without": "silent-recall"}], indirect=True, ids=str)
async def test_a_waiting_task_moves_to_a_worker_that_joins(pool, gate):
    _, *futures = await two_on_one_worker(pool, gate)
    await pool.section("late")
    assert await pool.started(gate, 2) == ["early-0", "late-0"]
    gate.open()
    await pool.result(pool.client.gather(futures))
    assert runs_once(gate)
    [story] = pool.history.stories
    assert (story.steps[0]["target"], story.steps[0]["why"]) == ("late", "a worker joined")


def by_submit(client, gate):
    return [client.submit(gate.hold, task) for task in range(12)]


def by_map_of_a_small_group(client, gate):
    return client.map(gate.hold, range(2))


def by_delayed(client, gate):
    return client.compute([dask.delayed(gate.hold)(task) for task in range(3)])


def by_array(client, gate):
    def held(block):
        gate.hold(int(block[0]))
        return block

    array = da.arange(3, chunks=1)
    return [client.compute(array.map_blocks(held, meta=array._meta).sum())]


def by_dataframe(client, gate):
    def held(part):
        gate.hold(int(part.x.iloc[0]))
        return part

    frame = dd.from_pandas(pd.DataFrame({"x": range(3)}), npartitions=3)
    return [client.compute(frame.map_partitions(held, meta=frame._meta).x.sum())]


def with_a_large_shared_input(client, gate):
    shared = client.submit(bytes, 100 * 2**20)
    return [client.submit(gate.hold, task, shared) for task in range(3)]


@pytest.mark.parametrize(
    "submit",
    [
        by_submit,
        by_map_of_a_small_group,
        by_delayed,
        by_array,
        by_dataframe,
        with_a_large_shared_input,
    ],
)
async def test_a_late_worker_joins_any_kind_of_computation(pool, gate, submit):
    await pool.section("early")
    futures = submit(pool.client, gate)
    await pool.started(gate, 1)
    await pool.section("late")
    assert await pool.started(gate, 2) == ["early-0", "late-0"]
    gate.open()
    await pool.result(pool.client.gather(futures))
    assert runs_once(gate)


async def test_prefetched_tasks_move_when_their_function_turns_slow(pool, gate):
    def jumpy(task):
        return task if task < 30 else gate.hold(task)

    await pool.section("early")
    futures = pool.client.map(jumpy, range(50))
    await pool.started(gate, 1)
    [ws] = pool.scheduler.workers.values()
    assert len(ws.processing) > 2
    await pool.section("late", 2)
    assert len(set(await pool.started(gate, 3))) == 3
    gate.open()
    assert await pool.result(pool.client.gather(futures)) == list(range(50))
    assert runs_once(gate)


async def test_a_task_that_has_begun_or_is_tied_to_its_worker_stays(pool, gate):
    _, running, waiting = await two_on_one_worker(pool, gate, workers=["early-0"])
    await pool.section("late")
    await pool.advance(5)
    assert (pool.where(running), pool.where(waiting)) == ("early-0", "early-0")
    assert not pool.scheduler.parts.placement.retractions.unanswered


async def test_tasks_spread_by_their_resources_and_not_only_by_threads(pool, gate):
    with_gpu = {"nthreads": 4, "resources": {"GPU": 1}}
    await pool.section("early", **with_gpu)
    futures = pool.client.map(gate.hold, range(5), resources={"GPU": 1})
    await pool.started(gate, 1)
    await pool.section("plain")
    await pool.section("late", 2, **with_gpu)
    assert sorted(await pool.started(gate, 3)) == ["early-0", "late-0", "late-1"]
    gate.open()
    assert await pool.result(pool.client.gather(futures)) == list(range(5))
    assert runs_once(gate)


async def test_a_task_that_has_moved_unasked_cannot_begin_on_its_silent_worker(pool, gate):
    rank, running, waiting = await two_on_one_worker(pool, gate)
    deafness = Deafness(rank.worker)
    await pool.section("late")
    await pool.until(lambda: deafness.missed, "the recall")
    await pool.advance(0.9 * ANSWER_WITHIN)
    assert pool.where(waiting) == "early-0"
    await pool.advance(1)
    await pool.placed(waiting, "late-0")
    gate.open("running")
    await pool.result(running)
    await pool.started(gate, 1, "waiting")
    deafness.end()
    gate.open()
    await pool.result(waiting)
    await pool.result(pool.client.submit(gate.note, "last", workers=["early-0"]))
    assert runs_once(gate)


async def test_no_task_moves_from_a_rank_that_is_cut_off_as_it_may_begin_there(pool, gate):
    rank, _running, waiting = await two_on_one_worker(pool, gate)
    deafness, rank.frozen = Deafness(rank.worker), True
    await pool.section("late")
    await pool.until(lambda: deafness.missed, "the recall")
    await pool.advance(5)
    assert pool.where(waiting) == "early-0"
    rank.frozen = False
    await pool.advance(1)
    await pool.placed(waiting, "late-0")
    deafness.end()


async def test_a_task_whose_start_is_heard_of_late_does_not_move(pool, gate):
    rank, _running, waiting = await two_on_one_worker(pool, gate)
    deafness, handlers, delayed = Deafness(rank.worker), pool.scheduler.stream_handlers, []
    started, rank.frozen = handlers[wire.STARTED], True
    handlers[wire.STARTED] = lambda **news: delayed.append(news)
    await pool.section("late")
    await pool.until(lambda: deafness.missed, "the recall")
    gate.open("running")
    await pool.until(lambda: delayed, "the task to begin")
    rank.frozen = False
    await pool.advance(5)
    assert rank.orders.barrier and pool.where(waiting) == "early-0"
    handlers[wire.STARTED] = started
    started(**delayed[0])
    deafness.end()
    gate.open()
    await pool.result(waiting)
    assert runs_once(gate)


async def test_silence_moves_no_task_away_from_the_only_holder_of_its_input(pool, gate):
    [rank] = await pool.section("early")
    given = pool.client.submit(list, "abc")
    await pool.result(given)
    _running = pool.client.submit(gate.hold, "running")
    await pool.started(gate, 1)
    waiting = pool.client.submit(gate.hold, "waiting", given)
    await pool.placed(waiting, "early-0")
    await moves_only_on_an_answer(pool, rank, waiting)


@pytest.mark.pool(without="silent-recall")
async def test_without_that_patch_a_recall_waits_for_its_answer(pool, gate):
    rank, _running, waiting = await two_on_one_worker(pool, gate)
    await moves_only_on_an_answer(pool, rank, waiting)


async def test_a_task_that_begins_during_its_recall_stays(pool, gate):
    rank, _running, waiting = await two_on_one_worker(pool, gate)
    deafness = Deafness(rank.worker)
    await pool.section("late")
    await pool.until(lambda: deafness.missed, "the recall")
    gate.open("running")
    await pool.started(gate, 2)
    await pool.advance(5)
    assert pool.where(waiting) == "early-0"
    assert runs_once(gate)


async def test_a_stock_workers_silence_proves_nothing(pool, gate):
    async with pool.stock_worker(name="stock") as worker:
        futures = [pool.client.submit(gate.hold, task) for task in range(2)]
        await pool.started(gate, 1)
        deafness = Deafness(worker)
        await pool.section("late")
        await pool.until(lambda: deafness.missed, "the recall")
        await pool.advance(5)
        assert [pool.where(future) for future in futures] == ["stock", "stock"]
        gate.open()


async def test_a_task_whose_target_dies_during_the_recall_is_not_lost(pool, gate):
    rank, _running, waiting = await two_on_one_worker(pool, gate)
    deafness = Deafness(rank.worker)
    late = await pool.section("late")
    await pool.until(lambda: deafness.missed, "the recall")
    await pool.kill(*late)
    await pool.advance(1)
    deafness.end()
    gate.open()
    assert await pool.result(waiting) == "waiting"
    assert runs_once(gate)


async def test_a_costly_move_waits_until_the_task_has_waited_as_long(pool, gate):
    await pool.section("early")
    await pool.section("free")
    await pool.result(pool.client.submit(abs, 0, workers=["free-0"]))  # it is no newcomer
    data = pool.client.submit(gate.note, "data", workers=["early-0"])
    await pool.result(data)
    _running = pool.client.submit(gate.hold, "running", workers=["early-0"])
    await pool.started(gate, 2)
    pool.scheduler.get_comm_cost = lambda ts, ws: 5  # Dask's estimate moves with each heartbeat
    waiting = pool.client.submit(gate.note, "waiting", data)
    await pool.placed(waiting, "early-0")
    await pool.advance(3)
    assert not pool.scheduler.parts.placement.retractions.unanswered
    assert pool.where(waiting) == "early-0"
    await pool.advance(10)
    assert await pool.started(gate, 1, "waiting") == ["free-0"]


async def test_a_task_that_arrives_together_with_its_recall_is_given_back(pool, gate):
    [rank] = await pool.section("warned")
    handlers, batch = rank.worker.stream_handlers, []
    own = {op: handlers[op] for op in (wire.COMPUTE, wire.RETRACT)}
    for op in own:
        handlers[op] = lambda op=op, **message: batch.append((op, message))
    future = pool.client.submit(gate.note, 0)
    await pool.placed(future, "warned-0")
    rank.warning = "it got SIGTERM"
    await pool.until(lambda: len(batch) == 2, "the task and its recall")
    for op, message in batch:
        own[op](**message)
    await pool.until(lambda: rank.gone, "the rank to leave")
    await pool.section("next")
    assert await pool.started(gate, 1) == ["next-0"]

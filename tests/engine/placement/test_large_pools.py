"""What keeps the coordinator quick with thousands of workers, shown by counting and with few."""

import asyncio
import itertools
import socket
from collections import Counter

import dask
import pytest
from distributed import Scheduler, get_worker

from elastic_mpi.engine.scheduler.clients import large_maps
from elastic_mpi.engine.scheduler.placement import choice
from elastic_mpi.engine.scheduler.results.tracker import ResultTracker
from elastic_mpi.engine.scheduler.state import loop_budget
from elastic_mpi.engine.scheduler.state.records import Hold
from elastic_mpi.engine.scheduler.workers import overhead
from elastic_mpi.engine.worker import rejoining

pytestmark = [pytest.mark.core, pytest.mark.filterwarnings("ignore:elastic-mpi")]

KINDS = {"plain": {}, "timed": {"duration": "1h"}, "resources": {"resources": {"GPU": 1}}}
GPU = {"resources": {"GPU": 1}}


def count_calls(monkeypatch, owner, name, label=lambda: None):
    calls, original = Counter(), getattr(owner, name)

    def counted(*args, **kwargs):
        calls[label()] += 1
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, counted)
    return calls


class TurnCounter:
    async def __aenter__(self):
        self.number, self._counting = 0, asyncio.create_task(self._count())
        return self

    async def __aexit__(self, *_):
        self._counting.cancel()

    async def _count(self):
        for self.number in itertools.count():
            await asyncio.sleep(0)


@pytest.mark.parametrize(
    "annotations",
    [lambda n: {"duration": 3600 + n}, lambda n: GPU, lambda n: {"workers": ["nobody"]}],
    ids=["durations", "resources", "workers"],
)
async def test_a_join_tries_a_few_of_the_waiting_tasks(pool, gate, monkeypatch, annotations):
    futures = []
    for number in range(100):
        with dask.annotate(**annotations(number)):
            futures.append(pool.client.submit(gate.hold, number))
    await pool.placed(futures[-1], "no-worker")
    tries = count_calls(monkeypatch, pool.scheduler, "decide_worker_non_rootish")
    await pool.section("late", 3)
    await pool.result(pool.client.scheduler.identity())
    assert 3 <= tries.total() <= 15


@pytest.mark.parametrize("kind", KINDS)
async def test_a_burst_of_tasks_is_sent_over_several_turns(pool, gate, monkeypatch, kind):
    monkeypatch.setattr(loop_budget, "STEPS_A_TURN", 4)
    await pool.section("wide", 4, nthreads=4, **GPU)
    async with TurnCounter() as turn:
        sent = count_calls(monkeypatch, pool.scheduler, "_task_to_msg", lambda: turn.number)
        with dask.annotate(**KINDS[kind]):
            futures = pool.client.map(gate.hold, range(40))
        async with asyncio.timeout(10):  # with no tick to help
            while sent.total() < 20:
                await asyncio.sleep(0.01)
    assert max(sent.values()) <= 8  # a turn of the counter's may overlap two of the scheduler's
    gate.open()
    assert await pool.result(pool.client.gather(futures)) == list(range(40))


async def test_many_losses_are_taken_over_several_turns(pool, gate, monkeypatch):
    monkeypatch.setattr(loop_budget, "STEPS_A_TURN", 3)
    ranks = await pool.section("doomed", 6)
    futures = pool.client.map(gate.hold, range(6))
    await pool.started(gate, 6)
    scheduler = pool.scheduler
    async with TurnCounter() as turn:
        removed = count_calls(monkeypatch, scheduler, "remove_resources", lambda: turn.number)
        twice = [*scheduler.workers] * 2
        await asyncio.gather(*(scheduler.remove_worker(each, stimulus_id="x") for each in twice))
    assert removed.total() == 6 and max(removed.values()) <= 2
    await pool.replace(ranks, "next")
    gate.open()
    assert await pool.result(pool.client.gather(futures)) == list(range(6))


async def test_running_tasks_are_taken_over_in_several_turns(pool, gate, monkeypatch):
    monkeypatch.setattr(loop_budget, "STEPS_A_TURN", 1)
    await pool.section("lasting", 4)
    futures = pool.client.map(gate.hold, range(20))
    await pool.started(gate, 4)
    await pool.end_coordinator()
    await pool.start_successor()
    await pool.result(pool.client.nthreads())
    gate.open()
    assert await pool.result(pool.client.gather(futures)) == list(range(20))
    assert sorted(int(start.task) for start in gate.starts()) == list(range(20))


async def test_a_successor_starts_many_tasks_in_parts_and_as_they_were(pool, gate, monkeypatch):
    await pool.section("lasting", 3)
    client = pool.client
    done, failed = client.map(gate.note, "abcdef"), client.submit(gate.fail_until, "failed", 2)
    await pool.result(asyncio.gather(client.gather(done), failed.exception()))
    futures = client.map(gate.hold, range(30))
    total = client.submit(sum, futures[-2:])
    await pool.started(gate, 10)
    monkeypatch.setattr(large_maps, "TASKS_AT_ONCE", 4)
    await pool.end_coordinator()
    async with TurnCounter() as turn:
        started = count_calls(monkeypatch, ResultTracker, "will_run", lambda: turn.number)
        await pool.start_successor()
        assert await pool.result(client.gather(done)) == list("abcdef")
    assert started.total() == 31 and max(started.values()) <= 4
    assert failed.status == "error"
    gate.open()
    assert await pool.result(client.gather([total, *futures])) == [57, *range(30)]
    assert len(gate.starts()) == 37


async def test_an_interrupted_task_does_not_wait_for_the_parts_that_have_finished(
    pool, gate, monkeypatch
):
    await pool.section("lasting")
    done = pool.client.map(abs, range(40))
    await pool.result(pool.client.gather(done))
    doomed = await pool.section("doomed")
    future = pool.client.submit(gate.hold, "long", workers=["doomed-0"], allow_other_workers=True)
    await pool.started(gate, 1)
    monkeypatch.setattr(large_maps, "TASKS_AT_ONCE", 2)
    await pool.end_coordinator()
    await doomed[0].vanish()
    await pool.start_successor()
    await pool.placed(future, "lasting-0")
    assert pool.scheduler.parts.state.tasks.held(Hold.REPLAY)
    assert await pool.result(pool.client.gather(done)) == list(range(40))
    gate.open()


async def test_a_removal_sends_nothing_to_each_worker_that_stays(pool, monkeypatch):
    [doomed], staying = await pool.section("doomed"), await pool.section("staying", 2)
    gone, one, other = (rank.worker.address for rank in (doomed, *staying))
    pool.scheduler.bandwidth_workers |= {(gone, one): 1, (other, gone): 1, (one, other): 1}
    messages = count_calls(monkeypatch, Scheduler, "worker_send")
    await pool.kill(doomed)
    assert not messages
    assert list(pool.scheduler.bandwidth_workers) == [(one, other)]
    assert sorted(pool.scheduler.workers) == sorted([one, other])


@pytest.mark.parametrize("kind", KINDS)
async def test_a_shortlist_has_free_workers_and_those_with_the_inputs(
    pool, gate, monkeypatch, kind
):
    monkeypatch.setattr(choice, "FEW_WORKERS", 0)
    monkeypatch.setattr(choice, "SHORTLIST", 1)
    await pool.section("all", 6, **GPU)
    large = pool.client.submit(bytes, 10**6, workers=["all-4"])
    await pool.placed(large, "memory")
    with dask.annotate(**KINDS[kind]):
        assert await pool.result(pool.client.submit(lambda _: get_worker().name, large)) == "all-4"
        compared = count_calls(monkeypatch, pool.scheduler, "worker_objective")
        _held = pool.client.map(gate.hold, range(6))
    assert len(set(await pool.started(gate, 6))) == 6
    assert compared.total() == 6


async def test_timed_and_plain_tasks_run_in_the_order_of_their_priorities(pool, gate):
    futures = []
    for priority, kind in enumerate(["timed", "plain", "timed", "plain"]):
        with dask.annotate(**KINDS[kind]):
            numbers = range(10 * priority, 10 * priority + 5)
            futures += pool.client.map(gate.note, numbers, priority=priority)
    await pool.until(lambda: len(pool.scheduler.tasks) == 20, "the tasks to arrive")
    await pool.section("only")
    await pool.result(pool.client.gather(futures))
    order = [int(start.task) // 10 for start in gate.starts()]
    assert order.index(3) < order.index(2) < order.index(0) and order.index(1) < order.index(0)


async def test_resources_that_a_worker_gets_later_count(pool):
    [rank] = await pool.section("only")
    future = pool.client.submit(abs, -1, **GPU)
    await pool.placed(future, "no-worker")
    await rank.worker.set_resources(GPU=1)
    assert await pool.result(future) == 1


async def test_the_monitor_samples_more_rarely_while_the_pool_is_large(pool, monkeypatch):
    monkeypatch.setattr(overhead, "MS_FOR_EACH_WORKER", 400)
    timer, ranks = pool.scheduler.periodic_callbacks["monitor"], await pool.section("all", 2)
    await pool.until(lambda: timer.callback_time == 800, "a longer interval")
    await pool.kill(*ranks)
    await pool.until(lambda: timer.callback_time == 500, "Dask's interval")


async def test_the_record_of_thread_counts_is_bounded(pool, monkeypatch):
    monkeypatch.setattr(overhead, "THREAD_COUNTS_KEPT", 4)
    await pool.section("staying")
    for number in range(6):
        ranks = await pool.section(f"brief{number}")
        await pool.result(pool.client.submit(abs, number))
        await pool.kill(*ranks)
    counts = pool.scheduler.total_nthreads_history
    assert len(counts) <= 4 and counts[-1][1] == 1
    spans = pool.scheduler.extensions["spans"].spans.values()
    assert spans and all(span.nthreads_intervals for span in spans)


async def test_a_large_map_is_loaded_in_parts_and_before_the_clients_next_message(
    pool, gate, monkeypatch
):
    monkeypatch.setattr(large_maps, "TASKS_AT_ONCE", 5)
    await pool.section("only")
    async with TurnCounter() as turn:
        made = count_calls(monkeypatch, pool.scheduler, "new_task", lambda: turn.number)
        futures = pool.client.map(gate.hold, range(23), retries=1)
        futures.pop().release()
        total = pool.client.submit(sum, futures)
        await pool.placed(total, "waiting")
    assert max(made.values()) == 5
    assert {pool.scheduler.tasks[future.key].retries for future in futures} == {1}
    await pool.until(lambda: len(pool.scheduler.queued) == 20, "the release of the last task")
    gate.open()
    assert await pool.result(total) == sum(range(22))
    assert [int(start.task) for start in gate.starts()] == list(range(22))


async def test_a_worker_dials_again_if_its_new_coordinator_is_swamped(pool, gate, monkeypatch):
    await pool.section("lasting")
    future = pool.client.submit(gate.hold, 0)
    await pool.started(gate, 1)
    await pool.end_coordinator()
    monkeypatch.setattr(rejoining, "CONNECT_TIMEOUT", 0.05)
    dials, connect = Counter(), rejoining.connect

    async def swamped(address, *args, **kwargs):
        dials[address] += 1
        if dials[address] > 3:
            return await connect(address, 5, **kwargs)
        with (
            socket.create_server(("127.0.0.1", 0), backlog=0) as full,
            socket.create_connection(place := full.getsockname()),
        ):
            return await connect(f"elastic-mpi://127.0.0.1:{place[1]}", *args, **kwargs)

    monkeypatch.setattr(rejoining, "connect", swamped)
    await pool.start_successor()
    await pool.until(lambda: pool.scheduler.running, "the worker to come")
    gate.open()
    assert await pool.result(future) == 0
    assert len(gate.starts()) == 1


async def test_tasks_are_not_sent_and_recalled_in_turn_while_a_wide_one_waits(
    pool, gate, monkeypatch
):
    await pool.section("busy", 2)
    _earlier = pool.client.map(gate.hold, range(4), priority=1)
    await pool.until(lambda: len(pool.scheduler.tasks) == 4, "the narrow tasks")
    _later = pool.client.map(gate.hold, range(10, 20), priority=-1)
    await pool.started(gate, 2)
    sent = count_calls(monkeypatch, pool.scheduler, "_task_to_msg")
    with dask.annotate(ranks=2):
        wide = pool.client.submit(gate.hold, "wide")
    await pool.placed(wide, "no-worker")
    for _ in range(10):
        await pool.result(pool.client.run(int))  # the workers have answered any recall
        await pool.step()
    assert not sent


@pytest.mark.parametrize("retries", [1.5, lambda key: 1 // (key != "task-7")], ids=["all", "one"])
async def test_a_large_map_that_dask_refuses_fails_whole(pool, monkeypatch, retries):
    monkeypatch.setattr(large_maps, "TASKS_AT_ONCE", 3)
    with dask.annotate(retries=retries):
        futures = pool.client.map(abs, range(10), key=[f"task-{number}" for number in range(10)])
    await pool.until(lambda: all(each.status == "error" for each in futures), "all to fail")
    await pool.section("only")
    assert await pool.result(pool.client.submit(abs, -1)) == 1

"""A successor puts tasks together again from its clients, its workers and the state folder."""

import asyncio
import dataclasses
from collections import Counter

import pytest
from distributed import Client, Queue
from harness.waiting import TIMEOUT

import elastic_mpi
from elastic_mpi.core.failover.rejoin_window import REJOIN_WINDOW
from elastic_mpi.engine.comm import replay
from elastic_mpi.engine.scheduler.clients import large_maps
from elastic_mpi.engine.worker.rejoining import Rejoining

pytestmark = [pytest.mark.core, pytest.mark.filterwarnings("ignore:elastic-mpi")]


@pytest.fixture(autouse=True, params=["whole", "in parts"])
def how_tasks_are_started(request, monkeypatch):
    if request.param == "in parts":
        monkeypatch.setattr(large_maps, "TASKS_AT_ONCE", 1)


async def change(pool, *dying):
    await pool.end_coordinator()
    for rank in dying:
        await rank.vanish()
    await pool.start_successor()
    await caught_up(pool, pool.client)


async def caught_up(pool, client):
    await pool.result(client.nthreads(), "the client to find the successor")


def remembered(client):
    return client.scheduler_comm.comm._link._replay.submissions


def starts(gate):
    return Counter(start.task for start in gate.starts())


async def test_a_chain_leaves_only_its_last_graph_and_that_suffices(pool, gate):
    ranks = await pool.section("a")
    link = await pool.client.scatter(0)
    for step in range(30):
        link = pool.client.submit(gate.note, step, link)
    assert await pool.result(link) == 29
    await pool.until(lambda: len(remembered(pool.client).graphs) == 1, "the chain to be forgotten")
    await change(pool, *ranks)
    await pool.section("b")
    assert await pool.result(pool.client.submit(str, link)) == "29"
    assert len(gate.starts()) == 30


@pytest.mark.parametrize("pool", [{"keep": False}], indirect=True)
async def test_with_no_copies_the_whole_chain_is_remembered_through_two_changes(pool, gate):
    ranks = await pool.section("a")
    link = 0
    for step in range(5):
        link = pool.client.submit(gate.note, step, link)
    assert await pool.result(link) == 4
    await change(pool)
    await pool.advance(1)
    assert len(gate.starts()) == 5
    await change(pool, *ranks)
    await pool.section("b")
    assert await pool.result(link) == 4
    assert len(gate.starts()) == 10


async def test_order_resources_cancellations_and_errors_are_as_they_were(pool, gate):
    client, ranks = pool.client, await pool.section("a")
    failed = client.submit(gate.fail_until, "failed", 2)
    await pool.result(failed.exception())
    await pool.kill(*ranks)
    needs = client.submit(gate.note, "gpu", resources={"GPU": 1})
    futures = [client.submit(gate.note, n, fifo_timeout=0) for n in range(5)]
    cancelled = client.submit(gate.note, "cancelled")
    dependent = client.submit(gate.note, "dependent", cancelled)
    await pool.until(lambda: dependent.key in pool.scheduler.tasks, "the graphs")
    await client.cancel(cancelled)
    await pool.until(dependent.cancelled, "the cancellation")
    await pool.until(lambda: dependent.key in remembered(client).held, "the confirmation")

    await change(pool)
    await pool.section("b")
    await pool.result(client.gather(futures))
    assert (needs.status, dependent.status) == ("pending", "cancelled")
    assert [start.task for start in gate.starts()] == ["failed", *"01234"]
    await pool.result(failed.retry())
    assert await pool.result(failed) == "failed"


async def test_a_task_waits_for_a_late_worker_whose_lease_may_last(pool, gate):
    [rank] = await pool.section("late")
    done = pool.client.submit(gate.note, "done")
    future = pool.client.submit(gate.hold, "long", done)
    await pool.started(gate, 2)
    await pool.end_coordinator()
    rank.frozen = True
    await pool.start_successor()
    await pool.section("other")
    await pool.until(lambda: pool.where(future) == "released", "the replay")
    await pool.advance(19)
    assert pool.where(future) == "released"

    rank.frozen = False
    rank.follow(pool.pool, pool.home)
    await pool.placed(future, "late-0")
    gate.open()
    assert await pool.result(future) == "long"
    assert starts(gate) == {"done": 1, "long": 1}


async def test_a_rank_that_has_missed_a_short_lived_coordinator_is_still_awaited(pool, gate):
    _, late = await pool.section("a", 2)
    future = pool.client.submit(gate.hold, "long", workers=["a-1"], allow_other_workers=True)
    await pool.started(gate, 1)
    late.frozen = True
    for _ in range(2):
        await pool.end_coordinator()
        await pool.start_successor()
        await pool.until(lambda: pool.scheduler.workers and pool.scheduler.tasks, "the others")
        await pool.advance(1.2)
        assert pool.where(future) == "released"

    late.frozen = False
    late.follow(pool.pool, pool.home)
    await pool.placed(future, "a-1")
    gate.open()
    assert await pool.result(future) == "long"
    assert starts(gate) == {"long": 1}


def count_on(gate):
    if (saved := elastic_mpi.restore(None)) is None:
        elastic_mpi.checkpoint("saved")
        gate.hold("first")
    return saved


async def test_a_checkpoint_serves_a_task_whose_job_has_ended_with_the_coordinator(pool, gate):
    ranks = await pool.section("a")
    future = pool.client.submit(count_on, gate, pure=False)
    await pool.started(gate, 1)
    await change(pool, *ranks)
    await pool.section("b")
    assert await pool.result(future) == "saved"


async def test_a_brief_attempt_that_ends_with_the_coordinator_counts_as_lost(pool, gate):
    ranks = await pool.section("a")
    future = pool.client.submit(count_on, gate)
    await pool.started(gate, 1)
    await pool.advance(0.3)
    await change(pool, *ranks)
    await pool.section("b")
    await pool.result(future)
    assert pool.history.interrupted == 1


@pytest.mark.parametrize("pool", [{}, {"resume": True}], indirect=True)
async def test_a_late_client_finds_its_work_though_another_has_its_keys(pool, gate, monkeypatch):
    def submit(client):
        return [client.submit(gate.slow, "done", 7), client.submit(count_on, gate)]

    ranks, may_return = await pool.section("a", 2), asyncio.Event()
    ours = submit(pool.client)
    await pool.started(gate, 2)
    await pool.kept(results=1)
    link = pool.client.scheduler_comm.comm._link

    async def dial_late(*arguments, dial=link._dial):
        await may_return.wait()
        return await dial(*arguments)

    monkeypatch.setattr(link, "_dial", dial_late)
    await pool.end_coordinator()
    for rank in ranks:
        await rank.vanish()
    await pool.start_successor()
    async with Client(pool.scheduler.address, asynchronous=True, set_as_default=False) as other:
        theirs = submit(other)
        await pool.until(lambda: len(pool.scheduler.tasks) == 2, "the other client's graphs")
        may_return.set()
        await caught_up(pool, pool.client)
        await pool.section("b")
        assert [await pool.result(future) for future in (*ours, *theirs)] == [7, "saved"] * 2
    assert starts(gate) == {"done": 1, "first": 1}


@pytest.mark.parametrize("worker_comes", ["first", "last"])
async def test_a_new_script_does_not_run_a_task_beside_the_last_scripts_attempt(
    pool, gate, monkeypatch, worker_comes
):
    [rank] = await pool.section("old", nthreads=2)
    _held = pool.client.submit(gate.hold_by_attempt, "task", key="same")
    await pool.started(gate, 1)
    link = pool.client.scheduler_comm.comm._link
    with monkeypatch.context() as while_dead:
        while_dead.setattr(link, "_dial", lambda *_: asyncio.sleep(0.01, False))
        await pool.end_coordinator()
        rank.frozen = worker_comes == "last"
        await pool.start_successor()
        await pool.section("other")
        async with Client(pool.scheduler.address, asynchronous=True, set_as_default=False) as new:
            again = new.submit(gate.hold_by_attempt, "task", key="same")
            await pool.until(lambda: pool.where(again), "the new script's graph")
            await pool.advance(REJOIN_WINDOW + 1 if rank.frozen else 0)
            assert pool.where(again) == "no-worker"
            if rank.frozen:
                rank.frozen = False
                rank.follow(pool.pool, pool.home)
            await pool.until(lambda: rank.orders.end_runs, "the order to end the old attempt")
            assert pool.where(again) == "no-worker"
            gate.open()
            await pool.until(lambda: not pool.scheduler.parts.state.abandoned, "its end")
            await pool.advance(REJOIN_WINDOW + 1)
            assert await pool.result(again) == 2


async def test_a_future_from_another_client_stays_valid(pool, gate):
    await pool.section("a")
    async with Client(pool.scheduler.address, asynchronous=True, set_as_default=False) as other:
        theirs = other.submit(gate.hold, "shared", pure=False)
        await pool.started(gate, 1)
        await (await Queue("q", other)).put(theirs)
        ours = await (await Queue("q", pool.client)).get()
        await pool.until(lambda: ours.key in remembered(pool.client).held, "the news of it")
        await change(pool)
        await caught_up(pool, other)
        gate.open()
        assert await pool.result(ours) == await pool.result(theirs) == "shared"
    assert len(gate.starts()) == 1


@pytest.mark.pool(resume=True)
async def test_a_result_that_resume_has_reused_outlives_the_next_change(pool, gate, monkeypatch):
    ranks = await pool.section("a")
    first = await Client(pool.scheduler.address, asynchronous=True, set_as_default=False)
    await pool.result(earlier := first.submit(gate.slow, "once", 7))
    pool.scheduler.remove_client(first.id)
    await first.close()

    monkeypatch.setattr(replay, "_GRAPH_BYTES", 10**9)  # so that its graph is no spare
    future = pool.client.submit(gate.slow, "once", 7)
    assert (await pool.result(future), future.key) == (7, earlier.key)
    await pool.until(lambda: not remembered(pool.client).graphs, "its graph to be forgotten")
    await change(pool, *ranks)
    assert await pool.result(future) == 7
    assert len(gate.starts()) == 1


def read_and_hold(gate, path):
    text = path.read_text()
    gate.hold("read")
    return text


async def test_a_successor_with_resume_reuses_no_task_that_began_without_it(pool, gate, tmp_path):
    path = tmp_path / "input"
    path.write_text("old")
    await pool.section("a")
    first = pool.client.submit(read_and_hold, gate, path)
    await pool.started(gate, 1)
    pool._settings = dataclasses.replace(pool._settings, resume=True)
    await change(pool)
    gate.open()
    assert await pool.result(first) == "old"
    await pool.kept(results=1)
    with pool.scheduler.parts.state.client_died.set_to(True):
        pool.scheduler.client_releases_keys([first.key], pool.client.id)
    path.write_text("edited")
    async with Client(pool.scheduler.address, asynchronous=True, set_as_default=False) as other:
        assert await pool.result(other.submit(read_and_hold, gate, path)) == "edited"


async def test_a_call_that_may_have_been_carried_out_is_not_made_again(pool, gate):
    await pool.section("a")
    begun = asyncio.Event()

    async def run_function(**_):
        begun.set()
        await asyncio.sleep(TIMEOUT)

    pool.scheduler.handlers["run_function"] = run_function
    call = asyncio.ensure_future(pool.client.run_on_scheduler(abs, 1))
    await pool.until(begun.is_set, "the call")
    await change(pool)
    with pytest.raises(OSError, match="'run_function', which may or may not"):
        await pool.result(call)


async def test_a_task_that_ends_just_as_its_worker_registers_runs_once(pool, gate, monkeypatch):
    await pool.section("a")
    future = pool.client.submit(gate.hold, 0)
    await pool.started(gate, 1)
    registration = Rejoining._registration

    async def as_the_task_ends(self):
        message = await registration(self)
        gate.open()
        while self._begun:
            await asyncio.sleep(0)
        return message

    monkeypatch.setattr(Rejoining, "_registration", as_the_task_ends)
    await change(pool)
    assert await pool.result(future) == 0 and starts(gate) == {"0": 1}

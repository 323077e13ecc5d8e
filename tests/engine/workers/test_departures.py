"""Workers that drain, vanish, fall silent, are replaced or are turned away."""

import pytest
from distributed.comm import connect

from elastic_mpi.core.pool.membership import SETTLE
from elastic_mpi.engine import wire

pytestmark = pytest.mark.core


async def test_a_drain_finishes_what_runs_hands_back_the_rest_and_saves_results(pool, gate):
    [rank] = await pool.section("warned")
    running = pool.client.submit(gate.hold, "running")
    await pool.started(gate, 1)
    waiting = pool.client.submit(gate.note, "waiting")
    await pool.placed(waiting, "warned-0")
    rank.warning = "it got SIGTERM"
    await pool.placed(waiting, "no-worker")
    await pool.advance(5)
    assert not rank.gone
    gate.open()
    await pool.until(lambda: rank.gone, "the rank to leave")
    assert await pool.result(running) == "running"
    assert (pool.history.sections["warned"].state, pool.attempts) == ("left", {})
    assert len(gate.starts()) == 1


async def test_a_drain_saves_an_intermediate_that_was_too_cheap_to_keep(pool, gate):
    [rank] = await pool.section("warned")
    graph = {"cheap": (abs, -7), "slow": (gate.hold, 1, "cheap"), "end": (max, "cheap", "slow")}
    future = pool.client.get(graph, "end", sync=False)
    await pool.started(gate, 1)
    rank.warning = "it got SIGTERM"
    await pool.step()
    gate.open()
    await pool.until(lambda: rank.gone, "the rank to leave")
    assert pool.scheduler.tasks["cheap"].state == "memory"
    await pool.section("next")
    assert await pool.result(future) == 7


@pytest.mark.parametrize("size", [10, 10**6])
async def test_a_result_outlives_its_worker(pool, gate, size):
    ranks = await pool.section("doomed")
    future = pool.client.submit(gate.big, 1, size)
    await pool.until(lambda: pool.history.totals.kept.get("results"), "the copy")
    await pool.kill(*ranks)
    assert await pool.result(future) == b"\1" * size
    await pool.section("next")
    assert await pool.result(pool.client.submit(len, future)) == size
    assert len(gate.starts()) == 1


@pytest.mark.pool(keep=False)
async def test_without_keeping_it_is_computed_again(pool, gate):
    ranks = await pool.section("doomed")
    future = pool.client.submit(gate.note, 1)
    await pool.result(future)
    await pool.kill(*ranks)
    await pool.section("next")
    assert await pool.started(gate, 2) == ["doomed-0", "next-0"]


@pytest.mark.pool(lost_after=4)
async def test_a_silent_rank_is_given_up_and_its_worker_with_it(pool, gate):
    [rank] = await pool.section("frozen")
    future = pool.client.submit(gate.hold, 0)
    await pool.started(gate, 1)
    await pool.section("other")
    rank.frozen = True
    await pool.advance(3.5)
    assert pool.where(future) == "frozen-0"
    await pool.advance(1)
    await pool.placed(future, "other-0")
    assert pool.history.sections["frozen"].state == "lost"
    with pytest.raises(Exception) as caught:
        await rank.start_worker()
    assert wire.RANK_GIVEN_UP in str(caught.value.__cause__)


async def test_the_siblings_of_a_vanished_rank_get_no_task_until_they_have_outlived_it(pool, gate):
    first, _ = await pool.section("wide", 2)
    await pool.kill(first)
    future = pool.client.submit(gate.note, 0)
    await pool.placed(future, "no-worker")
    await pool.advance(SETTLE + 0.5)
    assert await pool.started(gate, 1) == ["wide-1"]


@pytest.mark.parametrize("pool", [{}, {"without": "batched-departures"}], indirect=True, ids=str)
async def test_every_worker_hears_once_of_each_peer_that_left(pool):
    doomed, [ours] = await pool.section("doomed", 2), await pool.section("staying")
    async with pool.stock_worker() as stock:
        heard = {ours.worker: [], stock: []}
        for listener, addresses in heard.items():
            listener.stream_handlers["remove-worker"] = (
                lambda worker, stimulus_id, addresses=addresses: addresses.append(worker)
            )
        await pool.kill(*doomed)
        await pool.until(lambda: all(len(some) >= 2 for some in heard.values()), "the news")
        await pool.advance(1)
        assert list(heard.values()) == [[rank.worker.address for rank in doomed]] * 2


async def test_a_stock_workers_loss_is_no_crash(pool, gate):
    future = pool.client.submit(gate.hold, 0)
    async with pool.stock_worker() as worker:
        await pool.started(gate, 1)
        await worker.heartbeat()
        await pool.cut_off(worker)
    await pool.section("next")
    gate.open()
    assert await pool.result(future) == 0
    assert pool.attempts == {"lost": 1}


async def test_a_retired_worker_takes_its_rank_along_and_a_restarted_one_does_not(pool):
    retired, restarted = await pool.section("two", 2)
    old = restarted.worker.address
    await pool.result(pool.client.retire_workers([retired.worker.address]))
    assert await pool.result(pool.client.restart_workers([old])) == {old: "OK"}
    await pool.until(lambda: retired.gone, "the rank to leave")
    assert list(pool.scheduler.workers) == [restarted.worker.address] != [old]


async def test_a_worker_of_another_wire_version_is_told_why_it_is_refused(pool, monkeypatch):
    monkeypatch.setattr(wire, "VERSION", wire.VERSION + 1)
    with pytest.raises(Exception) as caught:
        await pool.section("old")
    assert "Use one release of elastic-mpi" in str(caught.value.__cause__)
    assert not pool.scheduler.workers


async def test_a_client_that_comes_twice_keeps_only_its_later_stream(pool):
    async def register():
        comm = await connect(pool.scheduler.address)
        await comm.write(
            {"op": "register-client", "client": "twice", "reply": False, "versions": {}}
        )
        await pool.result(comm.read())
        return comm

    first, second = await register(), await register()
    await pool.until(first.closed, "the first to be hung up on")
    assert "twice" in pool.scheduler.clients and not second.closed()
    await second.close()
    await pool.until(lambda: "twice" not in pool.scheduler.client_comms, "it to go")

"""Where a result's copy goes, and what happens when it has nowhere to go."""

from collections import Counter

import dask
import numpy as np
import pytest
from distributed import Future
from harness import disk
from harness.freezing import unheard

from elastic_mpi.engine import wire
from elastic_mpi.engine.scheduler.state.records import Withhold

pytestmark = [pytest.mark.core, pytest.mark.filterwarnings("ignore:elastic-mpi")]

MB = 2**20


def runs(gate):
    return Counter(start.task for start in gate.starts())


async def test_a_worker_writes_a_large_result_and_another_reads_it(pool, gate, monkeypatch):
    ranks = await pool.section("first")
    future = pool.client.submit(gate.big, 1, 20 * MB)
    await pool.kept(results=1)
    assert [path.stat().st_size // MB for path in pool.files] == [20]
    await pool.replace(ranks, "second")
    monkeypatch.setattr(
        "elastic_mpi.store.results.copies._read", lambda *_: pytest.fail("it read that")
    )
    assert await pool.result(pool.client.submit(len, future)) == 20 * MB
    assert runs(gate) == {"1": 1}
    future.release()
    await pool.until(lambda: not pool.files, "the file to go")


@pytest.mark.pool(keep_limit=10 * MB)
async def test_what_does_not_fit_is_mirrored_in_another_section_and_stays_there(pool, gate):
    first, second = await pool.section("first"), await pool.section("second")
    client = pool.client
    future = client.submit(gate.big, 1, 20 * MB, workers="first-0", allow_other_workers=True)
    await pool.kept(mirrored=1, results=0)
    await client.amm.run_once()
    assert len((await client.who_has(future))[future.key]) == 2
    await pool.replace(first, "third")
    await pool.advance(5)
    await pool.kept(mirrored=1)
    await pool.kill(*second)
    assert await pool.result(future) == b"\1" * 20 * MB
    assert runs(gate) == {"1": 1}


async def test_a_worker_that_has_closed_its_connections_writes_no_copy(pool):
    [rank] = await pool.section("closing")
    worker = rank.worker
    await pool.result(pool.client.submit(abs, 0))  # by which time its start-up calls are over
    worker.periodic_callbacks["heartbeat"].stop()  # as a closing worker does first
    worker.data["late"] = bytes(MB)
    await worker.rpc.close()
    answers = await worker.handlers[wire.SAVE_RESULTS](keys=["late"])
    del worker.data["late"]
    assert answers["late"].keys() == {"size", "cpu"}
    assert not pool.files


@pytest.mark.pool(keep_limit=MB)
async def test_a_worker_can_compute_what_it_was_about_to_mirror(pool, gate):
    first, [second] = await pool.section("first"), await pool.section("second")
    state, client = second.worker.state, pool.client
    on_first = {"workers": "first-0", "allow_other_workers": True}
    state.transfer_incoming_count_limit = state.transfer_incoming_bytes_throttle_threshold = 0
    size = client.submit(int, 2 * MB, **on_first)
    future = client.submit(gate.big, 1, size, **on_first)
    await pool.until(lambda: future.key in state.tasks, "the request for a mirror")
    await pool.kill(*first)
    await pool.until(lambda: size.key in state.tasks, "the order to compute it")
    state.transfer_incoming_count_limit = 10
    await pool.result(client.submit(abs, 1))  # after which the worker fetches again
    assert await pool.result(future) == b"\1" * 2 * MB


@pytest.mark.pool(keep_limit=MB)
async def test_a_section_that_takes_no_mirror_is_passed_over(pool, gate):
    _, [unreachable] = await pool.section("first"), await pool.section("unreachable")
    asked = []
    unreachable.worker.stream_handlers["acquire-replicas"] = lambda **order: asked.append(order)
    future = pool.client.submit(gate.big, 1, 2 * MB, workers="first-0")
    await pool.until(lambda: asked, "the request for a mirror")
    [third] = await pool.section("third")
    await pool.advance(6)
    await pool.kept(mirrored=1)
    assert future.key in third.worker.data


@pytest.mark.pool(keep_limit=MB)
@pytest.mark.parametrize("used", [False, True])
async def test_a_late_mirror_counts_unless_a_task_has_used_the_result_since(pool, gate, used):
    _, [slow] = await pool.section("first"), await pool.section("slow")
    asked, acquire = [], slow.worker.stream_handlers["acquire-replicas"]
    slow.worker.stream_handlers["acquire-replicas"] = lambda **order: asked.append(order)
    futures = [pool.client.submit(gate.big, 1, 2 * MB, workers="first-0")]
    await pool.until(lambda: asked, "the request for a mirror")
    await pool.advance(6)
    if used:
        futures.append(pool.client.submit(gate.hold, "user", futures[0], workers="first-0"))
        await pool.started(gate, 2)
    acquire(**asked[0])
    story = slow.worker.state.story
    await pool.until(lambda: "put-in-memory" in str(story(futures[0].key)), "its arrival")
    await pool.until(lambda: (futures[0].key in slow.worker.data) != used, "the verdict")
    await pool.kept(mirrored=not used)


async def test_a_result_that_cannot_be_measured_is_no_error(pool):
    class Shy:
        def __sizeof__(self):
            raise ValueError("no")

    await pool.section("one")
    assert await pool.result(pool.client.submit(Shy).exception()) is None


async def test_a_worker_that_does_not_see_the_folder_goes_by_the_coordinator(
    pool, gate, monkeypatch
):
    disk.unseen_by_workers(monkeypatch)
    ranks = await pool.section("first")
    futures = [pool.client.submit(gate.big, 1, size) for size in (MB, 20 * MB)]
    await pool.kept(results=2)
    await pool.replace(ranks, "second")
    assert await pool.result(pool.client.gather(pool.client.map(len, futures))) == [MB, 20 * MB]
    assert runs(gate) == {"1": 2}
    [warning] = pool.warnings
    assert "cannot write to the state folder" in warning


async def test_a_hung_folder_holds_up_no_gather_and_no_drain(pool, gate, monkeypatch):
    for module in ("store.results.copies", "engine.worker.folder", "engine.worker.saving"):
        monkeypatch.setattr(f"elastic_mpi.{module}.timeout_for", lambda _: 0.5)
    [leaving] = await pool.section("leaving")
    on_disk = pool.client.submit(gate.big, 1, 5000)
    await pool.kept(results=1)
    await pool.step()
    with disk.hung(monkeypatch):
        unwritten = pool.client.submit(gate.big, 2, MB)
        assert await pool.result(pool.client.gather([on_disk, unwritten])) == [
            b"\1" * 5000,
            b"\2" * MB,
        ]
        await pool.section("lasting")
        leaving.warning = "it got SIGTERM"
        await pool.until(lambda: leaving.gone, "the drain")
        assert await pool.result(unwritten) == b"\2" * MB
        assert any("does not answer" in warning for warning in pool.warnings)
    assert runs(gate) == {"1": 1, "2": 1}


@pytest.mark.parametrize("pool", [{}, {"keep_limit": MB}], indirect=True, ids=["disk", "mirror"])
@pytest.mark.parametrize("wanted", [True, False], ids=["held", "cheap"])
@pytest.mark.parametrize("warned", [False, True], ids=["killed", "drained"])
async def test_an_input_that_is_changed_in_place_is_changed_once(pool, gate, wanted, warned):
    def shift(values):
        values += 1
        gate.hold("shift")
        return values.mean()

    [first], _ = await pool.section("first"), await pool.section("second")
    with dask.annotate(workers="first-0", allow_other_workers=True):
        zeros = dask.delayed(np.zeros)(10**6)
        shifted = dask.delayed(shift)(zeros)
    futures = pool.client.compute([shifted, zeros][: 1 + wanted], optimize_graph=False)
    await pool.started(gate, 1)
    first.warning = "it got SIGTERM" if warned else None
    await pool.advance(3)
    await pool.result(pool.client.run(int))  # by now a copy would have been asked for
    await pool.advance(3)
    await pool.kill(first)
    gate.open()
    assert await pool.result(futures[0]) == 1


@pytest.mark.pool(keep_limit=MB)
async def test_a_mirror_that_turns_out_to_be_in_the_same_section_is_followed_by_another(pool):
    await pool.section("first", 2)
    held = pool.client.submit(np.zeros, 10**6, workers="first-0")
    await pool.until(held.done, "the result")
    workers, holders = pool.scheduler.parts.state.workers, pool.task(held).ts.who_has
    maker = workers.get(pool.scheduler.aliases["first-0"])
    workers.withhold(maker, Withhold.OUTDATED)  # It would go alone, so its sibling will do.
    async with unheard(pool):
        workers.restore(maker, Withhold.OUTDATED)
        await pool.section("second")
    await pool.until(lambda: "second-0" in {ws.name for ws in holders}, "a mirror elsewhere")


class Unloadable:
    def __reduce__(self):
        return open, ("/proc/none",)


@pytest.mark.parametrize("trouble", ["deleted", "damaged", "unloadable", "futures"])
async def test_a_copy_that_cannot_stand_in_is_computed_again(pool, gate, trouble):
    def make():
        gate.note("make")
        if trouble == "futures":
            return [Future("child")]
        return Unloadable() if trouble == "unloadable" else bytes(MB)

    ranks = await pool.section("first")
    future = pool.client.submit(make)
    await pool.until(future.done, "the result")
    await pool.kept(results=trouble != "futures")
    for path in pool.files:
        path.unlink() if trouble == "deleted" else path.write_bytes(path.read_bytes()[:-1] + b"!")
    await pool.replace(ranks, "second")
    assert await pool.result(pool.client.submit(bool, future))
    assert runs(gate) == {"make": 2}
    await pool.step()
    assert pool.history.totals.tasks["repeated"] == 1 and not pool.attempts


async def test_scattered_data_whose_copy_is_gone_is_an_error_that_names_it(pool, tmp_path):
    ranks = await pool.section("first")
    table = (await pool.client.scatter({"table": bytes(5000)}))["table"]
    await pool.kept(results=1)
    await pool.step()
    for path in tmp_path.glob("state/runs/*/kept/*"):
        path.unlink()
    await pool.replace(ranks, "second")
    user = pool.client.submit(len, table)
    await pool.until(user.done, "the error")
    assert "scattered data 'table'" in str(user._state.exception)
    assert await pool.result(pool.client.submit(abs, -1)) == 1


async def test_data_that_went_straight_to_a_worker_that_has_left_is_refused(pool, caplog):
    [rank] = await pool.section("first")
    address = rank.worker.address
    await pool.kill(rank)
    with pytest.raises(ConnectionError, match="Scatter it again"):
        await pool.client.scheduler.update_data(who_has={"x": [address]}, nbytes={"x": 1})
    assert not pool.scheduler.tasks
    assert "Scatter it again" not in caplog.text


async def test_the_keeper_is_no_worker_and_serves_no_old_value(pool):
    class Counter:
        count = 0

    ranks, client = await pool.section("one"), pool.client
    old = client.submit(str, "old", key="reused")
    assert await pool.result(old) == "old"
    old.release()
    await pool.kept(results=0)
    new = client.submit(str, "new", key="reused")
    twice = [(await client.scatter({"name": value}))["name"] for value in ("first", "second")]
    actor = client.submit(Counter, actor=True)
    await pool.until(lambda: new.done() and actor.done(), "the results")
    await pool.kept(results=2)
    assert len(await client.nthreads()) == len(await client.run(int)) == 1
    await pool.kill(*ranks)
    assert await client.nthreads() == await client.run(int) == {}
    assert await client.gather([new, *twice]) == ["new", "second", "second"]
    assert await (await client.scatter({"name": "third"}))["name"] == "third"
    await pool.result(client.restart())
    await pool.kept(results=0)

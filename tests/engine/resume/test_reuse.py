"""Results that one client has left, on their way to the tasks of the next."""

import asyncio
import functools
import operator
import secrets
import shutil
from pathlib import Path

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pytest
from dask import delayed
from distributed import Client

from elastic_mpi.engine import wire
from elastic_mpi.engine.comm.script_end import process_name
from elastic_mpi.engine.scheduler.resume import dependencies
from elastic_mpi.engine.scheduler.resume.fingerprints import Fingerprints
from elastic_mpi.engine.scheduler.resume.migration import Migration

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

    ranks = await pool.section("one")
    futures = submit(pool.client)
    await pool.started(gate, 1)
    if trouble == "preempted":
        await pool.replace(ranks, "two")
        await pool.started(gate, 2)
    else:
        async with connect(pool) as other:
            same = submit(other)
            wanted = pool.scheduler.clients[other.id].wants_what
            await pool.until(lambda: len(wanted) == len(same), "the same graph")
        await pool.until(lambda: other.id not in pool.scheduler.clients, "that client to go")
    gate.open()
    assert await pool.result(pool.client.gather(futures)) == [1, -1]
    await pool.kept(results=2)
    with pool.scheduler.parts.state.client_died.set_to(True):
        pool.scheduler.client_releases_keys(["first", "second"], pool.client.id)
    async with connect(pool) as client:
        assert await pool.result(client.gather(submit(client))) == [1, -1]
    await pool.kept(reused=2)


def add(gate, task, *inputs):
    return gate.note(task) + sum(inputs)


def connect(pool):
    return Client(pool.scheduler.address, asynchronous=True, set_as_default=False)


async def leave(pool, submit):
    """Compute these futures, and let go of them as a client that dies does."""
    futures = submit(pool.client)
    values = await pool.result(pool.client.gather(futures))
    await pool.step()
    with pool.scheduler.parts.state.client_died.set_to(True):
        pool.scheduler.client_releases_keys([future.key for future in futures], pool.client.id)
    for future in futures:
        future.release()
    return values


def chain(gate, length=3):
    def submit(client):
        futures = [client.submit(add, gate, 1)]
        for task in range(2, length + 1):
            futures.append(client.submit(add, gate, task, futures[-1]))
        return futures

    return submit


async def leave_a_chain_and_no_worker(pool, gate):
    ranks = await pool.section("one")
    values = await leave(pool, chain(gate))
    await pool.kill(*ranks)
    return values


def drawn(gate, seed):
    gate.note("draw")
    return np.random.default_rng(seed).random(2**20)


def first_of(gate, name, values):
    return gate.slow(name, values[0])


@pytest.mark.pool(resume=True, keep_limit=2**20)
@pytest.mark.parametrize("seed", [None, 1], ids=["random", "seeded"])
@pytest.mark.parametrize("at_once", [True, False], ids=["one graph", "in steps"])
async def test_users_of_a_value_that_was_not_kept_agree_across_runs(pool, gate, seed, at_once):
    await pool.section("one")

    def submit(client, users):
        values = client.submit(drawn, gate, seed)
        return [values, *(client.submit(first_of, gate, name, values) for name in users)]

    await leave(pool, lambda client: submit(client, "a"))
    async with connect(pool) as client:
        if not at_once:
            await pool.until((values := submit(client, "")[0]).done, "the draw")
        values, a, b = submit(client, "ab")
        await pool.until(lambda: values.done() and b.done(), "the second user")
        assert await pool.result(a) == await pool.result(b)
    assert len(gate.starts("a")) == (1 if seed else 2)


def notes(pool):
    return " ".join(note["text"] for note in pool.history.notes)


async def test_nothing_runs_or_is_reused_until_a_worker_has_checked(pool, gate):
    values = await leave_a_chain_and_no_worker(pool, gate)
    async with connect(pool) as client:
        futures = chain(gate)(client)
        await pool.placed(futures[-1], "waiting")
        await pool.kept(reused=0)
        await pool.section("two")
        assert await pool.result(client.gather(futures)) == values
    assert len(gate.starts()) == 3


async def test_a_worker_that_leaves_while_it_checks_is_not_the_last_word(pool, gate):
    [rank] = await pool.section("one")
    values = await leave(pool, chain(gate))
    asked = asyncio.Event()

    async def never_answer(**_):
        asked.set()
        await asyncio.Event().wait()

    rank.worker.handlers[wire.VALIDATE] = never_answer
    async with connect(pool) as client:
        futures = chain(gate)(client)
        await pool.result(asked.wait())
        await pool.replace([rank], "two")
        assert await pool.result(client.gather(futures)) == values
    assert len(gate.starts()) == 3


async def test_tasks_that_are_cancelled_while_they_wait_leave_the_offers(pool, gate):
    values = await leave_a_chain_and_no_worker(pool, gate)
    async with connect(pool) as client:
        futures = chain(gate)(client)
        await pool.placed(futures[-1], "waiting")
        await client.cancel(futures)
        await pool.until(lambda: not pool.scheduler.tasks, "the tasks to be forgotten")
    async with connect(pool) as client:  # as late news of a cancellation would hit the same keys
        await pool.section("two")
        assert await pool.result(client.gather(chain(gate)(client))) == values
    assert len(gate.starts()) == 3


async def test_a_graph_goes_on_from_where_the_last_one_got(pool, gate):
    await pool.section("one")
    await leave(pool, chain(gate))
    async with connect(pool) as client:
        assert await pool.result(chain(gate, 5)(client)[-1]) == 15
    assert [start.task for start in gate.starts()] == list("12345")


async def test_tasks_that_were_held_for_nothing_are_queued_as_any_others(pool, gate, tmp_path):
    def submit(client):
        return client.map(gate.note, range(40), [tmp_path / "input"] * 40)

    (tmp_path / "input").write_text("old")
    await pool.section("one")
    await leave(pool, submit)
    (tmp_path / "input").unlink()
    async with connect(pool) as client:
        assert await pool.result(client.gather(submit(client))) == list(range(40))
        await pool.advance(2)
    assert len(gate.starts()) == 80
    assert f"the workers do not find the input {tmp_path}/input (40)" in notes(pool)
    queued = {step.key for step in pool.scheduler.transition_log if step.finish == "queued"}
    assert len(queued) > 30


async def test_with_only_stock_workers_nothing_is_reused_and_nothing_waits(pool, gate):
    values = await leave_a_chain_and_no_worker(pool, gate)
    async with pool.stock_worker(), connect(pool) as client:
        assert await pool.result(client.gather(chain(gate)(client))) == values
        await pool.advance(2)
    assert len(gate.starts()) == 6
    assert "stock Dask workers cannot check" in notes(pool)


@pytest.mark.parametrize(
    ("first", "second", "reason"),
    [
        ((abs, 1), (operator.neg, 1), "the script has not submitted 'abs' yet"),
        ((abs, 1), (abs, 2), "'abs' has not been submitted with the same arguments yet"),
        ((len, b"1"), (len, bytes(9 * 2**20)), "'len' cannot be compared now: it is very large"),
        ((lambda: 1,), (lambda: 2,), "the function of 'lambda', or a global that it uses"),
    ],
)
async def test_the_log_says_why_an_offer_was_not_taken(pool, first, second, reason):
    await pool.section("one")
    await leave(pool, lambda client: [client.submit(*first), client.submit(max, 1, 2)])
    async with connect(pool) as client:
        await pool.result(client.gather([client.submit(*second), client.submit(max, 1, 2)]))
        await pool.advance(2)
    assert f"Reused 1 kept result. Not reused: {reason}" in notes(pool)


async def test_a_call_that_was_repeated_gets_its_values_in_turn(pool):
    async def draw(client):
        future = client.submit(secrets.token_hex)
        value = await pool.result(future)
        future.release()
        await pool.until(lambda: not pool.scheduler.tasks, "its release")
        return value

    await pool.section("one")
    async with connect(pool) as client:
        drawn = [await draw(client) for _ in range(3)]
        pool.scheduler.parts.resume.retention.on_script_failed(process_name())
    assert len(set(drawn)) == 3
    async with connect(pool) as client:
        again = [await draw(client) for _ in range(4)]
    assert again[:3] == drawn and again[3] not in drawn


def write_zarr(folder):
    return da.arange(4, chunks=2).to_zarr(folder, overwrite=True, compute=False)


def write_parquet(folder):
    frame = dd.from_dict({"x": range(4)}, npartitions=2)
    return frame.to_parquet(folder, overwrite=True, compute=False)


@pytest.mark.parametrize("write", [write_zarr, write_parquet])
async def test_a_collection_is_written_again_to_a_store_that_was_emptied(pool, tmp_path, write):
    def submit(client):
        return client.compute([write(folder)])

    def files():
        return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    folder = tmp_path / "store"
    await pool.section("one")
    await leave(pool, submit)
    written = files()
    shutil.rmtree(folder)
    async with connect(pool) as client:
        await pool.result(client.gather(submit(client)))
    assert files() == written


@pytest.mark.parametrize("which", ["result", "input"])
async def test_a_task_that_is_dropped_and_submitted_again_while_it_is_held(pool, gate, which):
    def submit(client):
        first = delayed(add)(gate, 1, dask_key_name="first")
        second = delayed(add)(gate, 2, first, dask_key_name="second")
        return client.compute([second, first][: 1 + (which == "input")], optimize_graph=False)

    ranks = await pool.section("one")
    other = pool.client.submit(add, gate, 5)
    values = await leave(pool, lambda client: [other, *submit(client)])
    await pool.kill(*ranks)
    async with connect(pool) as client:
        # While this one waits for a worker to check it, the next ones gather in a second batch.
        other = client.submit(add, gate, 5)
        await pool.placed(other, "no-worker")
        dropped = submit(client)
        await pool.until(lambda: "second" in pool.scheduler.tasks, "the first submission")
        for future in dropped:
            future.release()
        await pool.until(lambda: "second" not in pool.scheduler.tasks, "its release")
        futures = [other, *submit(client)]
        await pool.until(lambda: "second" in pool.scheduler.tasks, "the second submission")
        await pool.section("two")
        assert await pool.result(client.gather(futures)) == values
    assert len(gate.starts()) == 3


async def test_a_collection_of_format_2_is_found_under_its_old_fingerprints(
    pool, gate, monkeypatch
):
    def submit(client):
        def load(block):
            return block + gate.note(1)

        ones = da.ones(4, chunks=2)
        return [client.compute(ones.map_blocks(load, meta=ones._meta).sum())]

    await pool.section("one")
    with monkeypatch.context() as patched:
        patched.setattr(
            Fingerprints, "of", functools.partialmethod(Fingerprints.of, as_in_format_2=True)
        )
        assert await leave(pool, submit) == [8]
    resume = pool.scheduler.parts.resume
    old = {copy.label.fingerprint for copy in resume.index.offers()}
    migration = Migration(pool.scheduler.parts.state, resume.index, resume.origins)
    monkeypatch.setattr(resume.reuse._matcher, "_migration", migration)
    async with connect(pool) as client:
        futures = submit(client)
        assert await pool.result(client.gather(futures)) == [8]
        assert pool.task(futures[0]).copy.label.fingerprint not in old
    assert len(gate.starts()) == 2


async def test_the_lists_of_what_tasks_have_read_go_with_their_results(pool, tmp_path, monkeypatch):
    def lists():
        return sum(copy.label.kind == dependencies.KIND for copy in pool.store.copies)

    def read(paths, _):
        return sum(len(Path(path).read_text()) for path in paths)

    monkeypatch.setattr(dependencies, "MIN_GARBAGE", 2)
    resume = pool.scheduler.parts.resume
    resume.retention.discard()
    paths = [str(tmp_path / f"{n}.txt") for n in range(2 * dependencies.MAX_IN_A_LABEL)]
    await pool.section("one")
    for number in range(30):
        for path in paths:
            Path(path).write_text(str(number))
        await leave(pool, lambda client, number=number: [client.submit(read, paths, number)])
        for copy in list(resume.index.offers()):  # as if they had given way for room
            resume.index.withdraw(copy)
            pool.store.drop(copy)
        await pool.advance(0.25)
    assert 0 < lists() < 10


@pytest.mark.pool(cache=True)
async def test_a_held_value_from_before_an_edit_is_not_mixed_with_a_kept_result(pool, tmp_path):
    def read(client):
        return client.submit(Path.read_text, data)

    def shout(client, text):
        return client.submit(operator.add, client.submit(str.upper, text), "!")

    (data := tmp_path / "data").write_text("old")
    await pool.section("one")
    async with connect(pool) as client:
        assert await pool.result(shout(client, read(client))) == "OLD!"
    await pool.until(lambda: not pool.scheduler.tasks, "their release")
    data.write_text("new")
    async with connect(pool) as client:
        held = read(client)
        assert await pool.result(held) == "new"
        data.write_text("old")
        assert await pool.result(shout(client, held)) == "NEW!"

"""A loss undoes no slow task, whatever the graph makes of its result."""

import operator
from collections import Counter

import dask.array as da
import dask.bag as db
import numpy as np
import pytest
from dask import delayed

pytestmark = pytest.mark.filterwarnings("ignore:elastic-mpi")

COUNT = 9
BLOCK = 40_000  # numbers: just too many to travel with the news of their task


def fans(gate):
    slow = [delayed(gate.slow)(task, task) for task in range(COUNT)]
    return delayed(sum)([delayed(operator.mul)(x, k) for x in slow for k in (1, 2)]), 108


def large_chains(gate):
    ends = []
    for task in range(COUNT):
        values = delayed(np.full)(10**6, delayed(gate.slow)(task, task))
        for _ in range(3):
            values = values + 1
        ends.append(values)
    return delayed(lambda *arrays: sum(array[0] for array in arrays))(*ends), 63


def tree(gate):
    def load(block):
        return gate.slow(block[0] // BLOCK, block)

    array = da.arange(COUNT * BLOCK, chunks=BLOCK)
    loaded = array.map_blocks(load, meta=array._meta)
    return (loaded - loaded.min()).max(split_every=2), COUNT * BLOCK - 1


def bag(gate):
    loaded = db.range(COUNT, COUNT).map(lambda task: gate.slow(task, task))
    return loaded.fold(operator.add, split_every=2), 36


def done_by(gate, ranks):
    return [start.task for start in gate.starts() if start.worker == ranks[0].name]


@pytest.mark.parametrize(
    "build", [pytest.param(fans, marks=pytest.mark.core), large_chains, tree, bag]
)
async def test_no_finished_slow_task_runs_again(pool, gate, build):
    graph, expected = build(gate)
    ranks = await pool.section("s0")
    future = pool.client.compute(graph, optimize_graph=False)
    # A thread outlives a worker in this process, so only what was done before a kill counts.
    done, last_before_a_kill = [], []
    for kills in (1, 2, 3):
        await pool.until(lambda n=kills: len(gate.starts()) >= 2.5 * n, "progress")
        by_this_worker = done_by(gate, ranks)
        done += by_this_worker
        last_before_a_kill += by_this_worker[-1:]  # Its outcome may not have arrived.
        ranks = await pool.replace(ranks, f"s{kills}")
    assert await pool.result(future) == expected
    done += done_by(gate, ranks)
    assert len(set(done)) == COUNT
    assert Counter(done) - Counter(set(done)) <= Counter(last_before_a_kill)
    await pool.kept(results=1)


@pytest.mark.pool(keep=False)
async def test_work_that_is_done_again_is_counted_and_a_run_that_keeps_at_it_is_told(
    pool, gate, monkeypatch
):
    monkeypatch.setattr("elastic_mpi.core.results.repeats._ALARM_FROM", 0.2)
    ranks = await pool.section("first")
    futures = pool.client.map(gate.slow, range(4), range(4))
    await pool.result(pool.client.gather(futures))
    await pool.replace(ranks, "second")
    await pool.until(lambda: pool.history.totals.tasks.get("repeated") == 4, "the repeats")
    assert pool.history.totals.tasks["finished"] == 4
    assert Counter(start.task for start in gate.starts()) == dict.fromkeys("0123", 2)
    assert pool.history.compute.repeated >= 0.4 and pool.history.goodput < 0.8
    [warning] = pool.warnings
    assert "keeps computing again" in warning and "--no-keep" in warning

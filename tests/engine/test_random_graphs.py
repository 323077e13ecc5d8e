"""Random graphs give a serial run's answers, whatever happens to the pool meanwhile.

SEEDS=100:200 tries other graphs.
"""

import asyncio
import itertools
import os
import random
import time
from collections import Counter
from typing import NamedTuple

import dask
import dask.array as da
import numpy as np
import pytest
from dask import delayed
from distributed import SchedulerPlugin
from harness.stopwatch import declare

pytestmark = pytest.mark.filterwarnings("ignore:elastic-mpi")

SEEDS = range(*map(int, os.environ.get("SEEDS", "0:2").split(":")))
SCATTERED = (-2, -1)  # the first nodes of every graph
SIZES = (1, 1, 1000, 50_000, 300_000)
SLOW = 0.05


class Node(NamedTuple):
    number: int
    inputs: list[int]
    seconds: float
    size: int
    spoils_its_input: bool
    is_rechunked: bool

    def run(self, *arrays):
        total = sum(int(array.flat[-1]) * n for n, array in enumerate(arrays, 1))
        if self.spoils_its_input:
            arrays[0][...] = -1
        time.sleep(self.seconds)
        declare(self.seconds)
        return np.arange(self.size) + (self.number + total) % 10007


def random_graph(rng, count=30):
    """Its nodes, and the numbers of those that the client asks for."""
    inputs = [rng.sample(range(-2, n), rng.choice((0, 1, 1, 2, 2 + (n > 0)))) for n in range(count)]
    users = Counter(itertools.chain(*inputs))
    wanted = [n for n in range(count) if not users[n] or rng.random() < 0.1]
    private = {n for n in range(count) if users[n] == 1 and n not in wanted}
    nodes = []
    for n, used in enumerate(inputs):
        seconds, size = rng.choice((0, 0, SLOW)), rng.choice(SIZES)
        spoils, is_rechunked = bool(private & set(used[:1])), size > 1 and rng.random() < 0.1
        nodes.append(Node(n, used, seconds, size, spoils, is_rechunked))
    return nodes, wanted


def build(nodes, wanted, data, method):
    built = dict(zip(SCATTERED, data, strict=True))
    for node in nodes:
        inputs = (built[n] for n in node.inputs)
        result = delayed(node.run)(*inputs, dask_key_name=f"node-{node.number}")
        if node.is_rechunked:
            rows = da.from_delayed(result, (node.size,), int).reshape(-1, 10)
            rows = rows.rechunk((node.size // 40, 10), method="tasks")
            columns = rows.rechunk((-1, 4), method=method, block_size_limit=1)
            result = delayed(np.hstack)(list(columns.to_delayed(optimize_graph=False).flat))
        built[node.number] = result
    return [built[n] for n in wanted]


class Ends(SchedulerPlugin):
    def __init__(self):
        self.counts = Counter()

    def transition(self, key, start, finish, *args, **kwargs):
        self.counts[key] += (start, finish) == ("processing", "memory")


async def disturb(pool, rng, data, troubles, ends):
    names, sections = (f"s{n}" for n in itertools.count()), []
    for trouble in [*rng.choices(["kill", "kill", "warning", *troubles], k=8), None]:
        while len(sections) < 2:
            sections.append(await pool.section(next(names), rng.choice((1, 2))))
        for _ in range(rng.randrange(12)):  # so that it strikes at any point
            await asyncio.sleep(0.01)
            await pool.advance(0.01)  # no faster, as a worker's silence is judged by this clock
        if trouble == "kill":
            for _ in range(rng.choice((1, 1, 2))):
                await pool.kill(*sections.pop(0))
        elif trouble == "warning":
            for rank in sections.pop(0):
                rank.warning = "it got SIGTERM"
        elif trouble == "new coordinator":
            await pool.end_coordinator()
            await asyncio.sleep(rng.choice((0, SLOW)))
            for rank in sections.pop(0) if rng.random() < 0.5 else ():
                await rank.vanish()
            await pool.start_successor()
            pool.scheduler.add_plugin(ends)
            await pool.result(pool.client.nthreads(), "the client to find the successor")
        elif trouble == "dropped data":
            for future in data:
                future.release()
        elif trouble == "deleted file" and (files := pool.files):
            rng.choice(files).unlink(missing_ok=True)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("pool", "trouble"),
    [
        pytest.param({}, "dropped data", id="dropped-data"),
        pytest.param({}, "new coordinator and dropped data and new coordinator", id="successors"),
        pytest.param({}, "deleted file", id="deleted-files"),
        pytest.param({"keep_limit": 3 * 2**20}, "kill", id="little-room"),
    ],
    indirect=["pool"],
)
async def test_the_answers_are_those_of_a_serial_run(pool, trouble, seed):
    rng, client, ends = random.Random(seed), pool.client, Ends()
    nodes, wanted = random_graph(rng)
    tables = [np.full(rng.choice((1, 20_000)), n) for n in SCATTERED]
    at_once = [node._replace(seconds=0) for node in nodes]
    expected = dask.compute(*build(at_once, wanted, tables, "tasks"), scheduler="sync")

    pool.scheduler.add_plugin(ends)
    data = await client.scatter(tables)
    futures = client.compute(build(nodes, wanted, data, "p2p"), optimize_graph=False)
    await disturb(pool, rng, data, trouble.split(" and "), ends)
    for future, answer in zip(futures, expected, strict=True):
        np.testing.assert_array_equal(await pool.result(future), answer)
    if "dropped data" in trouble:
        worth_a_copy = [node for node in nodes if node.seconds and node.size == 1]
        assert [node for node in worth_a_copy if ends.counts[f"node-{node.number}"] != 1] == []

    for future in [*futures, *data]:
        future.release()
    await pool.until(lambda: not pool.scheduler.tasks, "all tasks to be forgotten")
    await pool.advance(21 * ("new coordinator" in trouble))  # for the sections that never came
    await pool.kept(results=0)
    await pool.store.flush(sync=True)
    assert not pool.files

"""Random graphs give answers that a serial run could have had, whatever happens to the pool.

Their tasks draw random values, change their inputs, leave local files and write shared ones. Each
result begins with the draws that have gone into it, by their tasks' numbers.

SEEDS=100:200 tries other graphs.
"""

import asyncio
import itertools
import os
import random
import secrets
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import dask
import dask.array as da
import numpy as np
import pytest
from dask import delayed
from distributed import SchedulerPlugin, get_worker
from harness.stopwatch import declare

from elastic_mpi import ElasticMPIError
from elastic_mpi.core.failover.rejoin_window import REJOIN_WINDOW

pytestmark = pytest.mark.filterwarnings("ignore:elastic-mpi")

SEEDS = range(*map(int, os.environ.get("SEEDS", "0:2").split(":")))
SCATTERED = (-2, -1)  # the first nodes of every graph
SIZES = (1, 1, 1000, 50_000, 300_000)
SLOW = 0.05
DRAWS = 40  # places at the start of each array
MIXED = 2**40  # in place of a draw of which a task has seen two values

writing = threading.Lock()


class Node(NamedTuple):
    number: int
    inputs: list[int]
    seconds: float
    size: int
    spoils_its_input: bool
    is_rechunked: bool
    draws: bool
    is_staged: bool

    def run(self, shared, *arrays):
        total = sum(int(array.flat[-1]) * n for n, array in enumerate(arrays, 1))
        seen = merged_draws(arrays)
        if self.draws and shared:
            seen[self.number] = 1 + secrets.randbelow(2**30)
        if self.spoils_its_input:
            arrays[0][...] = -1
        time.sleep(self.seconds)
        declare(self.seconds)
        with writing:
            # A worker in this process cannot be killed, so its threads must play dead.
            if self.draws and shared and get_worker().status.name == "running":
                (shared / str(self.number)).write_text(str(seen[self.number]))
        return np.concatenate([seen, np.arange(self.size) + (self.number + total) % 10007])


def merged_draws(arrays):
    rows = np.array([np.zeros(DRAWS, int), *(array.flat[:DRAWS] for array in arrays)])
    highest = rows.max(axis=0)
    return np.where(((rows != 0) & (rows != highest)).any(axis=0), MIXED, highest)


def stage(array, local):
    path = local / f"{get_worker().name} {secrets.token_hex(8)}.npy"
    np.save(path, array)
    declare(SLOW)
    return path


def unstage(path):
    time.sleep(SLOW)
    return np.load(path)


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
        draws, is_staged = rng.random() < 0.25, rng.random() < 0.1
        nodes.append(Node(n, used, seconds, size, spoils, is_rechunked, draws, is_staged))
    return nodes, wanted


def build(nodes, wanted, data, method, shared=None, local=None):
    built = dict(zip(SCATTERED, data, strict=True))
    for node in nodes:
        inputs = (built[n] for n in node.inputs)
        result = delayed(node.run)(shared, *inputs, dask_key_name=f"node-{node.number}")
        if node.is_staged and local:
            result = delayed(unstage)(delayed(stage)(result, local))
        if node.is_rechunked:
            rows = da.from_delayed(result, (DRAWS + node.size,), int).reshape(-1, 10)
            rows = rows.rechunk((node.size // 40, 10), method="tasks")
            columns = rows.rechunk((-1, 4), method=method, block_size_limit=1)
            result = delayed(np.hstack)(list(columns.to_delayed(optimize_graph=False).flat))
        built[node.number] = result
    return [built[n] for n in wanted]


def follows_a_large_draw(node, nodes):
    """Such a value may not be worth a copy, and its users run again if it is lost."""
    inputs = [nodes[n] for n in node.inputs if n >= 0]
    return any(is_large_draw(each, nodes) or follows_a_large_draw(each, nodes) for each in inputs)


def is_large_draw(node, nodes):
    return node.size > 1000 and is_random(node, nodes)


def is_random(node, nodes):
    return node.draws or any(is_random(nodes[n], nodes) for n in node.inputs if n >= 0)


class Ends(SchedulerPlugin):
    def __init__(self):
        self.counts = Counter()

    def transition(self, key, start, finish, *args, **kwargs):
        self.counts[key] += (start, finish) == ("processing", "memory")


@pytest.fixture
def local():
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        yield Path(folder)


async def pass_time(pool):
    await asyncio.sleep(0.01)
    await pool.advance(0.01)  # no faster, as a worker's silence is judged by this clock


async def disturb(pool, rng, data, troubles, ends, local):
    names, sections, ranks = (f"s{n}" for n in itertools.count()), [], []
    for trouble in [*rng.choices(["kill", "kill", "warning", *troubles], k=8), None]:
        while len(sections) < 2:
            sections.append(await pool.section(next(names), rng.choice((1, 2))))
            ranks += sections[-1]
        for path in (p for r in ranks if r.gone for p in local.glob(f"{r.worker.name} *")):
            path.unlink()
        for _ in range(rng.randrange(12)):  # so that it strikes at any point
            await pass_time(pool)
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
            answer = asyncio.ensure_future(pool.client.nthreads())
            # A successor waits out its window for a rank that has left just before the change.
            window_ends = pool.now + REJOIN_WINDOW + 1
            while not answer.done() and pool.now < window_ends:
                await pass_time(pool)
            await pool.result(answer, "the client to find the successor")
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
async def test_a_serial_run_could_have_had_these_answers(
    pool, trouble, seed, tmp_path, local, monkeypatch
):
    rng, client, ends = random.Random(seed), pool.client, Ends()
    nodes, wanted = random_graph(rng)
    tables = [np.pad(np.full(rng.choice((1, 20_000)), n), (DRAWS, 0)) for n in SCATTERED]
    at_once = [node._replace(seconds=0) for node in nodes]
    expected = dask.compute(*build(at_once, wanted, tables, "tasks"), scheduler="sync")

    pool.scheduler.add_plugin(ends)
    data = await client.scatter(tables)
    (shared := tmp_path / "shared").mkdir()
    graph = build(nodes, wanted, data, "p2p", shared, local)
    futures = client.compute(graph, optimize_graph=False)
    await disturb(pool, rng, data, trouble.split(" and "), ends, local)
    await pool.until(lambda: all(future.done() for future in futures), "the results")
    found = []
    for number, future, answer in zip(wanted, futures, expected, strict=True):
        try:
            found.append(await pool.result(future))
        except ElasticMPIError as error:
            # With a file, a coordinator or scattered data, the way back to one value may be lost.
            assert trouble != "kill" and is_random(nodes[number], nodes)
            assert "has another value now" in str(error)
        else:
            np.testing.assert_array_equal(found[-1].flat[DRAWS:], answer.flat[DRAWS:])
    draws = merged_draws(found)
    assert MIXED not in draws
    if len(found) == len(futures):
        written = {int(path.name): int(path.read_text()) for path in shared.iterdir()}
        assert written == {number: draw for number, draw in enumerate(draws) if draw}
    if "dropped data" in trouble:
        worth_a_copy = [node for node in nodes if node.seconds and node.size == 1]
        settled = [node for node in worth_a_copy if not follows_a_large_draw(node, nodes)]
        assert [node for node in settled if ends.counts[f"node-{node.number}"] != 1] == []

    for future in [*futures, *data]:
        future.release()
    await pool.emptied()
    await pool.advance(21 * ("new coordinator" in trouble))  # for the sections that never came
    await pool.kept(results=0)
    # A killed worker's thread lives on here, and its late file goes only with the next search.
    monkeypatch.setattr("elastic_mpi.store.results.copies.SYNC_EVERY", 0.5)
    await pool.until(lambda: not pool.files, "all files to be deleted")

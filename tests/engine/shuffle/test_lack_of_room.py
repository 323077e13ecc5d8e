"""Shards that get no room in the state folder stay with their workers, and cost no repeats."""

import errno
import os
from collections import Counter
from pathlib import Path

import dask.array as da
import numpy as np
import pytest
from dask._task_spec import Alias

from elastic_mpi.core.results import limit
from elastic_mpi.engine.scheduler.state.barriers import is_barrier, transfers_of
from elastic_mpi.engine.worker import local_shards
from elastic_mpi.store.results import files

pytestmark = pytest.mark.filterwarnings("ignore:elastic-mpi")

INPUTS = 8
WIDTH = 12_800  # An input has 102 kB.
ROOM_FOR_THREE = 380_000


def rechunk(pool, gate):
    """Its inputs are called in0 to in7 at the gate, and its outputs out0 to out7."""

    def row(block_id=None):
        gate.hold(f"in{block_id[0]}")
        return np.arange(WIDTH)[None] + block_id[0] * WIDTH

    def total(block, block_id=None):
        gate.hold(f"out{block_id[1]}")
        return block.sum(keepdims=True)

    meta = np.empty((0, 0), int)
    rows = da.map_blocks(row, chunks=((1,) * INPUTS, (WIDTH,)), meta=meta)
    columns = rows.rechunk((INPUTS, WIDTH // INPUTS), method="p2p", block_size_limit=1)
    return pool.client.compute(columns.map_blocks(total, chunks=(1, 1), meta=meta))


async def is_right(pool, gate, future):
    gate.open()
    expected = np.arange(INPUTS * WIDTH).reshape(INPUTS, INPUTS, -1).sum(axis=(0, 2))
    assert (await pool.result(future)).tolist() == [expected.tolist()]
    assert not any("P2P" in warning or "starts again" in warning for warning in pool.warnings)


def repeated_inputs(gate):
    runs = Counter(start.task for start in gate.starts() if start.task.startswith("in"))
    assert len(runs) == INPUTS
    return sorted((runs - Counter(set(runs))).elements())


async def let_inputs_end(pool, gate, count):
    """Let inputs end one at a time, and return their starts. The first ones get the room."""
    ended = []
    for _ in range(count):
        await pool.until(lambda: len(gate.starts()) > len(ended), "an input to begin")
        waiting = [start for start in gate.starts() if start not in ended]
        start = min(waiting, key=lambda start: [e.worker for e in ended].count(start.worker))
        ended.append(start)
        gate.open(start.task)
        await pool.until(lambda: has_split(pool, len(ended)), "its shards")
    return ended


def has_split(pool, count):
    """The last receipts may wait behind an input at the gate, on their way to the barrier."""
    [barrier] = filter(is_barrier, pool.scheduler.tasks.values())
    transfers = [ts for ts in transfers_of(barrier) if not isinstance(ts.run_spec, Alias)]
    return sum(ts.state in ("memory", "released") for ts in transfers) >= count


@pytest.mark.core
@pytest.mark.pool(keep_limit=ROOM_FOR_THREE)
@pytest.mark.parametrize("ended", [6, INPUTS], ids=["transfers", "outputs"])
async def test_a_loss_repeats_only_the_inputs_whose_shards_had_stayed_there(pool, gate, ended):
    [leaving], _ = await pool.section("leaving"), await pool.section("lasting")
    future = rechunk(pool, gate)
    done = await let_inputs_end(pool, gate, ended)
    await pool.started(gate, ended + 2)
    assert 3 * 8 * WIDTH < sum(path.stat().st_size for path in pool.files) < ROOM_FOR_THREE
    inputs = [start for start in gate.starts() if start.task.startswith("in")]
    lost = [start.task for start in inputs if start.section == "leaving" and start not in done[:3]]
    assert {start.section for start in done[3:]} == {"leaving", "lasting"}
    await pool.kill(leaving)
    await is_right(pool, gate, future)
    assert repeated_inputs(gate) == sorted(lost)


@pytest.mark.core
@pytest.mark.parametrize(
    "pool", [{"keep_limit": ROOM_FOR_THREE}, {"keep_limit": 50_000}], indirect=True
)
@pytest.mark.parametrize("ended", [6, INPUTS], ids=["transfers", "outputs"])
async def test_they_outlast_the_coordinator(pool, gate, ended):
    await pool.section("one", 2)
    future = rechunk(pool, gate)
    await let_inputs_end(pool, gate, ended)
    await pool.started(gate, ended + 2)
    await pool.end_coordinator()
    await pool.start_successor()
    await pool.result(pool.client.nthreads())
    await is_right(pool, gate, future)
    assert repeated_inputs(gate) == []


@pytest.mark.pool(keep_limit=ROOM_FOR_THREE)
async def test_a_loss_after_a_change_of_coordinator_repeats_no_more(pool, gate):
    [leaving], _ = await pool.section("leaving"), await pool.section("lasting")
    future = rechunk(pool, gate)
    done = await let_inputs_end(pool, gate, INPUTS)
    await pool.started(gate, INPUTS + 2)
    await pool.end_coordinator()
    await pool.start_successor()
    await pool.result(pool.client.nthreads())
    await pool.advance(2)
    await pool.kill(leaving)
    await is_right(pool, gate, future)
    assert repeated_inputs(gate) == sorted(s.task for s in done[3:] if s.section == "leaving")


@pytest.mark.pool(keep_limit=10**9)
@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT], ids=errno.errorcode.get)
async def test_a_full_disk_repeats_nothing(pool, gate, monkeypatch, code):
    write_at = files.write_at

    def write_until_full(path, offset, pieces):
        if offset:
            raise OSError(code, os.strerror(code), path)
        write_at(path, offset, pieces)

    monkeypatch.setattr(files, "write_at", write_until_full)
    monkeypatch.setattr(limit, "SMALLEST", 1)
    await pool.section("one", 2)
    await is_right(pool, gate, rechunk(pool, gate))
    assert repeated_inputs(gate) == []
    [warning] = [text for text in pool.warnings if "Part of a shuffle" in text]
    assert os.strerror(code) in warning
    assert pool.store.room < 10**8  # the pool gives room back


@pytest.mark.pool(keep_limit=3_100_000)
async def test_shards_take_the_room_of_results(pool, gate):
    await pool.section("lasting", resources={"KEEP": 1})
    held = pool.client.map(gate.big, range(6), nbytes=500_000, resources={"KEEP": 1})
    await pool.kept(results=6)
    gate.folder.joinpath("starts").unlink()
    leaving = await pool.section("leaving")
    future = rechunk(pool, gate)
    await let_inputs_end(pool, gate, INPUTS)
    await pool.kill(*leaving)
    await is_right(pool, gate, future)
    assert repeated_inputs(gate) == []
    assert not any("Part of a shuffle" in warning for warning in pool.warnings)
    assert {each.status for each in held} == {"finished"}


def scratch_files(folder):
    """They have no names, so only the descriptors show them."""
    opened = Path("/proc/self/fd")
    targets = [os.path.realpath(link) for link in opened.iterdir()]
    return [path for path in targets if path.startswith(folder) and path.endswith("(deleted)")]


@pytest.mark.pool(keep_limit=ROOM_FOR_THREE)
async def test_a_worker_frees_its_scratch_space_when_the_shuffle_is_over(pool, gate, monkeypatch):
    monkeypatch.setattr(local_shards, "CHECK_EVERY", 0.01)
    [rank] = await pool.section("one")
    future = rechunk(pool, gate)
    await let_inputs_end(pool, gate, INPUTS)
    await pool.started(gate, INPUTS + 1)
    assert len(scratch_files(rank.worker.local_directory)) == 2  # its blocks, and a window
    await is_right(pool, gate, future)
    await pool.until(lambda: not scratch_files(rank.worker.local_directory), "the files to go")

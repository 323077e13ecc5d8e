"""Tasks that reserve several ranks: where they go, what waits for them, and what a loss costs."""

import dask
import dask.bag
import pytest
from distributed import get_worker
from harness.stopwatch import declare

from elastic_mpi.core.fleet.backlog import SectionSource, sections_needed
from elastic_mpi.engine.current import current_task

pytestmark = [pytest.mark.core, pytest.mark.filterwarnings("ignore:elastic-mpi")]


def wide(pool, ranks, function, *arguments, **annotations):
    with dask.annotate(ranks=ranks, **annotations):
        return pool.client.submit(function, *arguments, pure=False)


def nodes(*_):
    return [slot.node for slot in current_task.get().slots]


def fails_at_first(gate, task):
    """As when a launcher reports that one of its ranks has gone."""
    gate.hold(task)
    if len(gate.starts(task)) == 1:
        current_task.get().program_failed(signalled=False)
        raise RuntimeError("exit code 137")
    return task


def workers_of(gate, *tasks):
    return {start.worker for task in tasks for start in gate.starts(task)}


async def test_ranks_are_on_one_node_where_they_fit_and_never_of_two_sections(pool):
    await pool.section("small", 2)
    await pool.section("a", 6, nodes=2)
    assert await pool.result(wide(pool, 3, nodes)) in (["a0"] * 3, ["a1"] * 3)
    assert await pool.result(wide(pool, 5, nodes)) == ["a0"] * 3 + ["a1"] * 2
    spread = wide(pool, 4, nodes, same_node=True)
    await pool.placed(spread, "no-worker")
    await pool.section("b", 4)
    assert await pool.result(spread) == ["b"] * 4


@pytest.mark.parametrize("saturation", [1.1, float("inf")])
async def test_narrow_tasks_get_the_gap_and_nothing_else(pool, gate, saturation):
    pool.scheduler.WORKER_SATURATION = saturation
    await pool.section("a", 3, nthreads=2)
    wides = [wide(pool, 2, gate.hold, task) for task in ("first", "second")]
    await pool.started(gate, 1)
    pinned = pool.client.submit(gate.note, "pinned", workers=["a-1"])
    narrow = [*pool.client.map(gate.note, range(30)), pool.client.submit(gate.note, 30)]
    await pool.result(pool.client.gather(narrow))
    assert workers_of(gate, *range(31)) == {"a-2"}
    assert not gate.starts("second") and not gate.starts("pinned")
    await pool.result(pool.client.wait_for_workers(3))
    gate.open()
    assert await pool.result(pool.client.gather([*wides, pinned])) == ["first", "second", "pinned"]


async def test_a_wide_task_passes_a_flood_of_earlier_narrow_ones(pool, gate):
    await pool.section("a", 3)
    _flood = pool.client.map(gate.hold, range(50))
    await pool.started(gate, 3)
    future = wide(pool, 2, gate.hold, "wide")
    await pool.placed(future, "no-worker")
    await pool.advance(3)
    first = [start.task for start in gate.starts()]
    for task in first[:2]:
        gate.open(task)
    await pool.started(gate, 1, "wide")
    assert len(gate.starts()) == 4
    gate.open(first[2])
    await pool.started(gate, 5)  # the third rank is the narrow tasks' again


async def test_other_wide_tasks_that_start_do_not_keep_it_from_its_turn(pool, gate):
    await pool.section("big", 3, resources={"BIG": 1})
    await pool.section("small", 2)
    with dask.annotate(resources={"BIG": 1}):
        _flood = pool.client.map(gate.hold, range(3))
    await pool.started(gate, 3)
    with dask.annotate(duration="1s", resources={"BIG": 1}):
        _earlier = pool.client.map(gate.hold, range(3, 50))
    _hopeless = wide(pool, 2, nodes, resources={"NONE": 1})
    future = wide(pool, 3, gate.note, "wide")
    for _ in range(3):
        await pool.result(wide(pool, 2, nodes))
        await pool.advance(1)
    for task in range(3):
        gate.open(task)
    assert await pool.result(future) == "wide"


async def test_a_narrow_task_passes_later_wide_ones(pool, gate):
    await pool.section("a", 2)
    _running = wide(pool, 2, gate.hold, "running")
    await pool.started(gate, 1)
    _narrow = pool.client.submit(gate.note, "narrow", priority=1)
    later = [wide(pool, 2, gate.note, task) for task in range(3)]
    await pool.placed(later[-1], "no-worker")
    gate.open()
    await pool.result(pool.client.gather(later))
    assert [start.task for start in gate.starts()][:2] == ["running", "narrow"]


@pytest.mark.pool(allowed_failures=0)
@pytest.mark.parametrize("lost", [slice(1, 2), slice(0, 1), slice(0, 3)])
async def test_the_loss_of_ranks_runs_it_again_for_free(pool, gate, lost):
    ranks = await pool.section("a", 3)
    future = wide(pool, 3, gate.hold, 0)
    await pool.started(gate, 1)
    await pool.kill(*ranks[lost])
    await pool.section("b", 3)
    await pool.advance(1)
    gate.open()
    assert await pool.result(future) == 0
    assert [start.worker for start in gate.starts()] == ["a-0", "b-0"]
    assert pool.attempts == {"lost": 1}


@pytest.mark.parametrize("is_lost", [True, False])
async def test_a_programs_failure_counts_only_once_all_its_ranks_have_answered(pool, gate, is_lost):
    _, helper = await pool.section("a", 2)
    future = wide(pool, 2, fails_at_first, gate, 0)
    await pool.started(gate, 1)
    helper.frozen = True
    gate.open()
    await pool.until(lambda: pool.scheduler.parts.attempts.outcomes._doubted, "the outcome")
    await pool.advance(10)
    assert future.status == "pending"
    helper.frozen = is_lost
    await pool.section("b", 2)
    await pool.advance(15)
    assert (await pool.result(future.exception()) is None) == is_lost


def succeeds(gate, task):
    current_task.get().program_succeeded(shielded=True)
    return gate.note(task)


async def test_a_success_frees_the_ranks_at_once_but_does_not_outlive_a_kill_just_after(pool, gate):
    ranks = await pool.section("a", 2)
    futures = [wide(pool, 2, succeeds, gate, task) for task in range(2)]
    await pool.started(gate, 2)
    assert {future.status for future in futures} == {"pending"}
    await pool.replace(ranks, "b")
    assert await pool.started(gate, 4) == ["a-0", "a-0", "b-0", "b-0"]


async def test_a_drain_keeps_its_ranks_and_a_successor_knows_them(pool, gate):
    ranks = await pool.section("a", 3)
    future = wide(pool, 2, gate.hold, "wide")
    await pool.started(gate, 1)
    await pool.end_coordinator()
    await pool.start_successor()
    await pool.result(pool.client.gather(pool.client.map(gate.note, range(20))))
    assert workers_of(gate, *range(20)) == {"a-2"}

    ranks[0].warning = "it got SIGUSR1"
    await pool.until(lambda: ranks[2].gone, "the idle rank to leave")
    await pool.advance(2)
    assert not ranks[1].gone
    gate.open()
    assert await pool.result(future) == "wide" and len(gate.starts("wide")) == 1
    await pool.until(lambda: ranks[1].gone, "the other to leave")


async def test_one_that_is_too_wide_is_reported_and_holds_nothing_up(pool):
    await pool.section("a", 2)
    future = wide(pool, 3, nodes)
    await pool.placed(future, "no-worker")
    await pool.advance(1)
    [warning] = pool.warnings
    assert "3 ranks of one section, and the most that any section has is 2" in warning
    assert len(await pool.result(wide(pool, 2, nodes))) == 2


@pytest.mark.parametrize("ranks", [0, 2.5, "four"])
async def test_a_width_that_is_no_number_fails_its_task(pool, ranks):
    await pool.section("a", 2)
    with pytest.raises(ValueError, match="must be a whole number"):
        await pool.result(wide(pool, ranks, nodes))


async def test_each_rank_must_offer_the_resources_and_fusion_keeps_the_width(pool):
    await pool.section("cpu", 2)
    await pool.section("gpu", 2, resources={"GPU": 1})
    assert await pool.result(wide(pool, 2, nodes, resources={"GPU": 1})) == ["gpu"] * 2
    bag = dask.bag.from_sequence([1], npartitions=1)
    with dask.annotate(ranks=2):
        bag = bag.map(nodes)
    assert await pool.result(pool.client.compute(bag.map(len))) == [2]


async def test_the_fleet_and_the_bill_count_all_its_threads(pool, gate):
    await pool.section("a", 3, nthreads=2)
    await pool.result(wide(pool, 2, declare, 10))
    await pool.step()
    assert pool.history.compute.useful == pytest.approx(40, abs=0.01)
    futures = [wide(pool, 2, gate.hold, task) for task in range(5)]
    hopeless = [wide(pool, 4, get_worker) for _ in range(9)]
    await pool.started(gate, 1)
    await pool.placed(hopeless[-1], "no-worker")
    backlog = pool.pool.backlog()
    [offer] = backlog.offers.values()
    needed = sections_needed(backlog.tasks, [], [SectionSource(0, 100, offer)])
    assert needed == [len(futures)]  # each takes a section of its own

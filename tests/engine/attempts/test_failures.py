"""Who is charged when a worker goes, from the rank's report to the client's error."""

import subprocess

import pytest
from distributed import Client, KilledWorker, Scheduler, get_worker

from elastic_mpi.core.failures.blame import REPORT_TIMEOUT, WAIT_FOR_SIGNAL
from elastic_mpi.core.failures.verdicts import CRASH_SETTLE
from elastic_mpi.engine.scheduler.placement.choice import RETRY_WAIT
from elastic_mpi.errors import ElasticMPIError

pytestmark = pytest.mark.core


@pytest.mark.pool(allowed_failures=1)
async def test_a_task_fails_when_it_has_crashed_more_workers_than_it_may(pool, gate):
    [rank] = await pool.section("one")
    guilty = pool.client.submit(gate.hold, "guilty")
    await pool.started(gate, 1)
    innocent = pool.client.submit(gate.note, "innocent", priority=-1)
    for crashes in (1, 2):
        await pool.started(gate, crashes, "guilty")
        await pool.crash(rank)
    error = await pool.result(guilty.exception())
    assert type(error) is KilledWorker
    assert "killed 2 workers" in error.__notes__[0]
    assert await pool.result(innocent) == "innocent"
    assert pool.attempts == {"crashed": 2}


def fail_on(gate, task, broken, *inputs):
    gate.note(task)
    if get_worker().name in broken:
        raise RuntimeError("no licence here")
    return task


BROKEN = {
    "host": ({"bad": (2, "a"), "near": (1, "a"), "good": (1, "b")}, {"bad-0", "bad-1", "near-0"}),
    "job": ({"bad": (3, "a"), "good": (1, "a")}, {"bad-0", "bad-1", "bad-2"}),
    "rank": ({"all": (2, "a")}, {"all-0"}),
}


@pytest.mark.parametrize("what", BROKEN)
@pytest.mark.parametrize("retries", [1, 2])
async def test_a_retry_goes_as_far_as_it_can_from_what_has_failed_it(pool, gate, what, retries):
    sections, broken = BROKEN[what]
    for name, (ranks, host) in sections.items():
        await pool.section(name, ranks, host=host)
    # Its input draws the task to a broken worker, at every attempt.
    data = pool.client.submit(bytes, 10**6, workers=[min(broken)])
    future = pool.client.submit(fail_on, gate, "retried", broken, data, retries=retries)
    assert await pool.result(future) == "retried"
    assert [start.worker in broken for start in gate.starts()] == [True, False]


@pytest.mark.parametrize("what", ["job", "rank"])
async def test_the_last_retry_waits_for_a_busy_worker_elsewhere(pool, gate, what):
    sections, broken = BROKEN[what]
    for name, (ranks, host) in sections.items():
        [*_, good] = await pool.section(name, ranks, host=host)
    busy = pool.client.map(gate.hold, "abc", workers=[good.name])
    await pool.started(gate, 1)
    future = pool.client.submit(fail_on, gate, "retried", broken, retries=2)
    await pool.placed(future, good.name)
    await pool.advance(2)
    assert pool.where(future) == good.name
    gate.open()
    assert await pool.result(pool.client.gather([future, *busy])) == ["retried", *"abc"]


@pytest.mark.parametrize("others_fail", [False, True])
async def test_it_goes_back_after_a_while_unless_other_tasks_fail_there(pool, gate, others_fail):
    first, other = await pool.section("all", 2)
    _endless = pool.client.submit(gate.hold, "endless", workers=[other.name])
    await pool.started(gate, 1)
    if others_fail:
        await pool.result(pool.client.submit(gate.fail_until, "other", 2).exception())
    future = pool.client.submit(gate.fail_until, "retried", 2, retries=1)
    await pool.placed(future, other.name)
    await pool.advance(RETRY_WAIT + 1)
    if others_fail:
        assert not pool.scheduler.parts.placement.retractions.unanswered
        assert pool.where(future) == other.name
        gate.open()
    assert await pool.result(future) == "retried"
    assert gate.starts("retried")[-1].worker == (other if others_fail else first).name


async def test_a_retry_beside_stock_workers_goes_to_another(pool, gate):
    async with pool.stock_worker(name="bad"), pool.stock_worker(name="good"):
        data = pool.client.submit(bytes, 10**6, workers=["bad"])
        future = pool.client.submit(fail_on, gate, "retried", {"bad"}, data, retries=1)
        assert await pool.result(future) == "retried"
    assert [start.worker for start in gate.starts()] == ["bad", "good"]


@pytest.mark.pool(allowed_failures=0)
async def test_tasks_that_shared_a_crash_are_not_charged_and_then_run_alone(pool, gate):
    [rank] = await pool.section("one", nthreads=2)
    futures = pool.client.map(gate.hold, range(2))
    await pool.started(gate, 2)
    await pool.crash(rank)
    await pool.started(gate, 3)
    await pool.advance(2)
    assert (pool.attempts, len(rank.shared.running())) == ({"bystander": 2}, 1)
    gate.open()
    assert await pool.result(pool.client.gather(futures)) == [0, 1]


@pytest.mark.pool(allowed_failures=0)
async def test_a_killed_worker_is_a_crash_only_once_its_section_has_outlived_it(pool, gate):
    [rank] = await pool.section("one")
    future = pool.client.submit(gate.hold, 0)
    await pool.started(gate, 1)
    await pool.crash(rank, "killed", "SIGKILL")
    await pool.advance(CRASH_SETTLE["killed"] - 0.25)
    assert (pool.where(future), pool.attempts) == ("no-worker", {})
    await pool.advance(1)
    assert type(await pool.result(future.exception())) is KilledWorker


@pytest.mark.parametrize("crashes", [1, 2])
async def test_attempts_are_recorded_though_a_retry_finishes_before_their_verdict(
    pool, gate, crashes
):
    [rank] = await pool.section("one")
    future = pool.client.submit(gate.hold, 0)
    await pool.started(gate, 1)
    await pool.advance(3)
    for starts in range(crashes):
        await pool.crash(rank, "killed", "SIGKILL")
        await pool.started(gate, starts + 2)
    gate.open()
    assert await pool.result(future) == 0
    assert pool.attempts == {}
    await pool.advance(CRASH_SETTLE["killed"] + 1)
    assert pool.attempts == {"crashed": crashes}
    [story] = pool.history.troubled
    assert story.outcome == "finished"
    assert [step["kind"] for step in story.steps] == [*["attempt"] * crashes, "task-finished"]


@pytest.mark.pool(allowed_failures=0)
async def test_a_worker_killed_just_before_its_rank_costs_no_strike(pool, gate):
    [rank] = await pool.section("doomed")
    future = pool.client.submit(gate.hold, 0)
    await pool.started(gate, 1)
    await pool.crash(rank, "killed", "SIGKILL")
    await pool.advance(0.5)
    await pool.kill(rank)
    await pool.section("next")
    gate.open()
    assert await pool.result(future) == 0
    assert pool.attempts == {"lost": 1}


@pytest.mark.pool(allowed_failures=0, max_losses=1)
async def test_a_section_that_was_warned_costs_nothing(pool, gate):
    [rank] = await pool.section("warned")
    future = pool.client.submit(gate.hold, 0)
    await pool.started(gate, 1)
    rank.warning = "it got SIGTERM"
    await pool.advance(3)
    await pool.kill(rank)
    await pool.section("next")
    gate.open()
    assert await pool.result(future) == 0
    assert (pool.attempts, pool.history.lost_seconds) == ({"cancelled": 1}, 3)


@pytest.mark.pool(max_losses=2)
async def test_a_task_fails_at_max_losses_unless_the_last_is_explained_in_time(pool, gate):
    future = pool.client.submit(gate.hold, 0)

    async def lose(name):
        ranks = await pool.section(name)
        await pool.until(lambda: name in {start.section for start in gate.starts()}, "a start")
        await pool.started(gate, 1)
        await pool.kill(*ranks)
        await pool.advance(WAIT_FOR_SIGNAL / 2)

    await lose("first")
    await lose("second")
    pool.pool.job_explained(pool.pool.by_id["second"], "its job was preempted", True)
    await pool.advance(2 * WAIT_FOR_SIGNAL)
    assert future.status == "pending"
    await lose("third")
    await pool.advance(WAIT_FOR_SIGNAL)
    assert "--max-losses is 2" in str(await pool.result(future.exception()))


async def test_stock_dask_fails_a_task_under_losses_that_the_pool_does_not_charge(pool, gate):
    """The control: the same four losses, under each scheduler."""

    async def after_four_losses(scheduler, client, task):
        future = client.submit(gate.hold, task)
        for losses in range(4):
            async with pool.stock_worker(scheduler) as worker:
                await pool.started(gate, losses + 1, task)
                await pool.cut_off(worker, scheduler)
        return future

    local = {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"}
    async with Scheduler(**local) as stock, Client(stock.address, asynchronous=True) as client:
        future = await after_four_losses(stock, client, "stock")
        assert type(await pool.result(future.exception())) is KilledWorker
    future = await after_four_losses(pool.scheduler, pool.client, "ours")
    await pool.section("last")
    gate.open()
    assert await pool.result(future) == "ours"


async def test_a_task_is_held_until_a_rank_that_says_nothing_is_given_up(pool, gate):
    [rank] = await pool.section("frozen")
    future = pool.client.submit(gate.hold, 0)
    await pool.started(gate, 1)
    await pool.section("other")
    rank.frozen = True
    await pool.cut_off(rank.worker)
    await pool.advance(19.5)
    assert pool.where(future) == "no-worker"
    await pool.advance(2)
    await pool.placed(future, "other-0")
    assert pool.attempts == {"lost": 1}


async def test_a_worker_that_has_only_lost_its_connection_is_ended_before_its_task_moves(
    pool, gate
):
    [rank] = await pool.section("deaf")
    future, first = pool.client.submit(gate.hold, 0), rank.worker
    await pool.started(gate, 1)
    await pool.section("other")
    await pool.cut_off(first)
    await pool.advance(REPORT_TIMEOUT - 0.5)
    assert pool.where(future) == "no-worker"
    await pool.advance(1)
    await pool.started(gate, 2)
    assert rank.worker is not first and pool.attempts == {"cancelled": 1}


async def test_an_exception_uses_retries_and_no_strike(pool, gate):
    await pool.section("one")
    future = pool.client.submit(gate.fail_until, 0, 9, retries=2)
    assert str(await pool.result(future.exception())) == "start 3"
    await pool.step()
    assert (pool.attempts, pool.history.totals.tasks["failed"]) == ({"raised": 3}, 1)


def with_a_signalled_subprocess(gate):
    gate.note(0)
    return len(gate.starts()) > 1 or subprocess.call(["sh", "-c", "kill -TERM $$"])


async def outcome_is_held(pool, gate):
    [rank] = await pool.section("first")
    future = pool.client.submit(with_a_signalled_subprocess, gate)
    [ws] = pool.scheduler.workers.values()
    await pool.until(lambda: ws.long_running, "the outcome")
    return rank, future


async def test_an_outcome_is_believed_if_no_warning_follows_its_subprocesss_end(pool, gate):
    _, future = await outcome_is_held(pool, gate)
    assert future.status == "pending"
    await pool.advance(1)
    assert await pool.result(future) == -15


async def test_and_is_thrown_away_if_one_does(pool, gate):
    rank, future = await outcome_is_held(pool, gate)
    rank.warning = "it got SIGTERM"
    await pool.section("second")
    await pool.until(lambda: len(gate.starts()) == 2, "the second attempt")
    await pool.advance(1)
    assert await pool.result(future) is True
    assert pool.attempts == {"cancelled": 1}


def fails_on_bad(task, gate):
    gate.hold(task)
    assert get_worker().name != "bad-0"


@pytest.mark.filterwarnings("ignore:elastic-mpi")
async def ban_a_host(pool, gate):
    await pool.section("bad", nthreads=20)
    futures = pool.client.map(fails_on_bad, range(20), gate=gate, retries=1)
    await pool.started(gate, 20)
    await pool.section("good")
    gate.open()
    await pool.result(pool.client.gather(futures))
    await pool.until(lambda: pool.history.sections["bad"].state == "left", "the drain")


@pytest.mark.filterwarnings("ignore:elastic-mpi")
@pytest.mark.parametrize("pool", [{"ban_time": 30.0}], indirect=True)
@pytest.mark.parametrize("by_hand", [False, True])
async def test_a_host_that_fails_tasks_which_succeed_elsewhere_is_banned_for_a_while(
    pool, gate, by_hand
):
    await ban_a_host(pool, gate)
    assert pool.history.sections["good"].state == "active"
    assert pool.scheduler.parts.commands.present().bans == {"bad": 30}
    await pool.section("again", host="bad")
    await pool.until(lambda: pool.history.sections["again"].state == "left", "the second drain")
    if by_hand:
        with pytest.raises(ElasticMPIError, match=r"good is not banned\. The banned hosts: bad"):
            pool.pool.unban(["good"])
        assert pool.pool.unban([]) == ["bad"]
    else:
        await pool.advance(31)
    await pool.section("mended", host="bad")
    await pool.advance(1)
    assert (pool.history.sections["mended"].state, list(pool.pool.banned_hosts())) == ("active", [])

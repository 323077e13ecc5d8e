"""The tasks that a task has submitted outlive its worker, until it asks again or ends."""

import asyncio
import threading

import dask.config
import pytest
from distributed import get_client, get_worker, secede
from distributed.comm import CommClosedError, connect
from harness.freezing import frozen
from harness.waiting import wait_until

from elastic_mpi.engine.scheduler.failover.replays import Replays
from elastic_mpi.engine.scheduler.state.records import Withhold

pytestmark = [pytest.mark.core, pytest.mark.filterwarnings("ignore:.*vanished without")]


@pytest.fixture(autouse=True)
def a_client_for_each_worker(monkeypatch):
    """As in processes of their own. Dask would share the first one, and leave it the default."""

    def no_default():
        raise ValueError("no default client")

    monkeypatch.setattr("distributed.client.default_client", no_default)
    with dask.config.set(scheduler=None):
        yield


def attempt(gate, name):
    """Notes a start, and gives the name of the gate at which this attempt waits."""
    gate.note(name)
    secede()
    return f"{name}{len(gate.starts(name))}"


def wait_at(gate, name):
    gate.note(f"at-{name}")
    worker = get_worker()
    wait_until(lambda: gate.is_open(name), "the gate")
    if worker.status.name != "running":
        raise RuntimeError("a real worker would have taken this thread with it")


def parent(gate, name="parent", in_thread=False):
    """It waits at `before-parent1` and so on, asks for two children, and waits at `parent1`."""
    me, client, children = attempt(gate, name), get_client(), []
    if me != f"{name}1":
        wait_at(gate, f"before-{me}")

    def submit():
        children.append(client.submit(gate.note, "done", key="done", workers=["safe-0"]))
        children[0].result()
        children.append(client.submit(gate.hold, "slow", key="slow", workers=["safe-0"]))

    if in_thread:
        (thread := threading.Thread(target=submit)).start()
        thread.join()
    else:
        submit()
    wait_at(gate, me)
    return client.gather(children)


def grandparent(gate):
    me = attempt(gate, "grandparent")
    if me != "grandparent1":
        wait_at(gate, f"before-{me}")
    options = {"key": "parent", "resources": {"parents": 1}}
    return get_client().submit(parent, gate, **options).result()


def submit(pool, task, *arguments):
    return pool.client.submit(task, *arguments, key=task.__name__, resources={"parents": 1})


async def host(pool, name):
    [rank] = await pool.section(name, resources={"parents": 2}, nthreads=2)
    return rank


async def lose(pool, rank):
    """Its client's connection stays open, as a frozen one's does. Returns when that is gone too."""
    client = rank.worker._client
    client._reconnect = client._close  # the dead do not dial again
    await pool.until(
        lambda: pool.scheduler.parts.clients.callers.homes_of(client.id), "news of its client"
    )
    await pool.step()
    await pool.kill(rank)
    await pool.until(lambda: client.id not in pool.scheduler.clients, "its client's removal")
    await pool.step()


async def with_children(pool, gate, task=parent, *arguments):
    await pool.section("safe")
    rank = await host(pool, "first")
    future = submit(pool, task, gate, *arguments)
    await pool.started(gate, 1, "slow")
    await pool.started(gate, 1, "at-parent1")
    return rank, future


async def nothing_is_left(pool, *keys):
    await pool.until(lambda: set(pool.scheduler.tasks) == set(keys), "the children's release")
    await pool.until(
        lambda: not any("children" in name for name in pool.scheduler.clients), "the holder to go"
    )


def starts(gate):
    return len(gate.starts("done")), len(gate.starts("slow"))


@pytest.mark.parametrize("in_thread", [False, True])
async def test_children_run_once_across_several_losses(pool, gate, in_thread):
    rank, future = await with_children(pool, gate, parent, "parent", in_thread)
    await lose(pool, rank)
    rank = await host(pool, "second")
    await pool.started(gate, 1, "at-before-parent2")
    await lose(pool, rank)  # before it has asked again
    gate.open("before-parent3")
    rank = await host(pool, "third")
    await pool.started(gate, 1, "at-parent3")
    await lose(pool, rank)  # and after
    last = await host(pool, "last")
    await pool.started(gate, 1, "at-before-parent4")
    for name in ("before-parent4", "parent4", "slow"):
        gate.open(name)
    assert await pool.result(future) == ["done", "slow"]
    assert starts(gate) == (1, 1)
    assert last.worker._client.status == "running"
    await nothing_is_left(pool, "parent")


async def test_children_may_arrive_before_the_news_of_their_client(pool, gate):
    await pool.section("safe")
    rank = await host(pool, "first")
    log_event, overtaken = rank.worker.log_event, []
    rank.worker.log_event = lambda *event: overtaken.append(event)
    future = submit(pool, parent, gate, "parent", True)
    await pool.started(gate, 1, "slow")
    for event in overtaken:
        log_event(*event)
    await lose(pool, rank)
    assert {"done", "slow"} < set(pool.scheduler.tasks)
    future.release()
    await nothing_is_left(pool)


async def test_the_children_of_a_nested_parent_run_once(pool, gate):
    rank, future = await with_children(pool, gate, grandparent)
    await lose(pool, rank)
    await host(pool, "second")
    for name in ("before-grandparent2", "before-parent2", "parent2", "slow"):
        gate.open(name)
    assert await pool.result(future) == ["done", "slow"]
    assert starts(gate) == (1, 1)
    await nothing_is_left(pool, "grandparent")


@pytest.mark.parametrize("task", [parent, grandparent])
async def test_children_are_released_with_their_parent(pool, gate, task):
    rank, future = await with_children(pool, gate, task)
    await lose(pool, rank)
    assert {"done", "slow"} < set(pool.scheduler.tasks)
    future.release()
    await nothing_is_left(pool)


@pytest.mark.pool(max_losses=1)
async def test_children_are_released_when_their_parent_fails(pool, gate):
    rank, future = await with_children(pool, gate)
    await lose(pool, rank)
    await pool.advance(30)
    await pool.placed(future, "erred")
    await nothing_is_left(pool, "parent")


async def test_children_outlive_a_worker_that_closes_its_client_first(pool, gate):
    rank, _ = await with_children(pool, gate)
    rank.warning = "it got SIGTERM"
    await pool.until(
        lambda: pool.scheduler.parts.state.workers.withheld[Withhold.DRAINING], "the drain"
    )
    client = rank.worker._client
    await client.close()
    await pool.until(lambda: client.id not in pool.scheduler.clients, "its client's removal")
    await pool.kill(rank)
    assert {"done", "slow"} < set(pool.scheduler.tasks)


def drops_its_child(gate):
    secede()
    get_client().submit(gate.note, "dropped", key="dropped").result()
    wait_at(gate, "end")


async def test_a_child_that_a_living_parent_drops_is_released(pool, gate):
    await host(pool, "only")
    future = submit(pool, drops_its_child, gate)
    await pool.started(gate, 1, "at-end")
    await pool.until(lambda: set(pool.scheduler.tasks) == {future.key}, "the child's release")


def keeps_its_child_close(gate):
    attempt(gate, "parent")
    here = [get_worker().address]
    return get_client().submit(gate.hold, "close", key="close", workers=here).result()


async def test_a_child_that_was_tied_to_the_lost_worker_is_tied_to_the_next(pool, gate):
    rank = await host(pool, "first")
    future = submit(pool, keeps_its_child_close, gate)
    await pool.started(gate, 1, "close")
    await lose(pool, rank)
    await host(pool, "second")
    assert await pool.started(gate, 2, "close") == ["first-0", "second-0"]
    gate.open("close")
    assert await pool.result(future) == "close"


def gathers(gate):
    secede()
    return get_client().submit(gate.big, 1, 10**6, key="big").result()[0]


async def test_a_parent_does_not_wait_for_the_frozen_holder_of_a_result(pool, gate):
    [cold] = await pool.section("cold")
    result = pool.client.submit(gate.big, 1, 10**6, key="big")
    await pool.until(lambda: pool.history.totals.kept.get("results"), "the copy")
    await host(pool, "warm")
    with frozen(pool, cold) as worker:
        future = submit(pool, gathers, gate)
        await worker.called()
        await worker.evict()
        assert await pool.result(future) == 1
    assert (result.status, len(gate.starts())) == ("finished", 1)


async def graphs_are_confirmed(pool, rank):
    """A successor then gets them in a replay, after their keys."""
    links = [client.scheduler_comm.comm._link for client in (pool.client, rank.worker._client)]
    graphs = [graph for link in links for graph in link._replay.submissions.graphs.values()]
    await pool.until(lambda: all(graph.is_confirmed for graph in graphs), "the confirmations")


async def test_children_may_reach_a_successor_before_the_graph_of_their_parent(
    pool, gate, monkeypatch
):
    rank, future = await with_children(pool, gate)
    await graphs_are_confirmed(pool, rank)
    load, has_child = Replays._load_part, asyncio.Event()

    async def children_first(self, client, graph, keys):
        if "parent" in keys:
            await has_child.wait()
        else:
            await pool.until(lambda: "parent" in self._scheduler.tasks, "the script's futures")
        await load(self, client, graph, keys)
        has_child.set()

    monkeypatch.setattr(Replays, "_load_part", children_first)
    await pool.end_coordinator()
    await pool.start_successor()
    await pool.result(has_child.wait(), "a child's graph")
    gate.open()
    assert await pool.result(future) == ["done", "slow"]
    assert [len(gate.starts(task)) for task in ("parent", "done", "slow")] == [1, 1, 1]


@pytest.mark.parametrize("in_thread", [False, True])
@pytest.mark.parametrize("confirmed", [False, True])
async def test_a_successor_holds_children_as_well(pool, gate, in_thread, confirmed):
    rank, future = await with_children(pool, gate, parent, "parent", in_thread)
    if confirmed:
        await graphs_are_confirmed(pool, rank)
    await pool.end_coordinator()
    await pool.start_successor()
    await pool.until(
        lambda: pool.scheduler.parts.failover.recovered.ran_on == 2, "both to be taken over"
    )
    await lose(pool, rank)
    await host(pool, "second")
    for name in ("before-parent2", "parent2", "slow"):
        gate.open(name)
    assert await pool.result(future) == ["done", "slow"]
    assert starts(gate) == (1, 1)
    await nothing_is_left(pool, "parent")


def asks_for_a_sum():
    secede()
    return get_client().submit(sum, [1, 2]).result()


async def test_a_first_client_may_miss_the_coordinator_before_its_worker_does(pool, monkeypatch):
    await host(pool, "only")
    first, has_failed = pool.scheduler.address, asyncio.Event()

    async def never_answer(**_):
        await asyncio.Event().wait()

    async def dial(address, *arguments, **options):
        if address == first:
            pool.scheduler.handlers["echo"] = never_answer
            has_failed.set()
            raise CommClosedError("it went away")
        return await connect(address, *arguments, **options)

    monkeypatch.setattr("distributed.client.connect", dial)
    future = submit(pool, asks_for_a_sum)
    await pool.result(has_failed.wait(), "the task to make a client")
    await pool.end_coordinator()
    await pool.start_successor()
    assert await pool.result(future) == 3


async def test_a_first_client_that_a_living_coordinator_never_takes_fails(pool, monkeypatch):
    async def dial(*_, **__):
        raise CommClosedError("it hangs up")

    await host(pool, "only")
    monkeypatch.setattr("distributed.client.connect", dial)
    with pytest.raises(CommClosedError, match="it hangs up"):
        await pool.result(submit(pool, asks_for_a_sum))

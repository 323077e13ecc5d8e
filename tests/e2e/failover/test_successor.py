"""The coordinator ends and another starts. Clients and running tasks carry on."""

import os
import signal
import socket
import sys
import time
from collections import Counter
from functools import partial

import pytest
from distributed import (
    Event,
    KilledWorker,
    Lock,
    Queue,
    Variable,
    WorkerPlugin,
    fire_and_forget,
    get_worker,
    wait,
    worker_client,
)
from distributed.diagnostics.plugin import Environ, SchedulerPlugin
from harness.kept import kept_results
from harness.tasks import crash
from harness.waiting import TIMEOUT, wait_until

import elastic_mpi


class Succession:
    def __init__(self, pool, *flags, ranks=2):
        self.pool, self._flags = pool, flags
        self.coordinator = pool.coordinator(*flags)
        self.section = pool.section("a", ranks)
        self.client = pool.client(ranks)

    def end(self, number=signal.SIGKILL):
        self.coordinator.signal(number)
        self.coordinator.wait()

    def start(self):
        self.coordinator = self.pool.coordinator(*self._flags)

    def change(self, number=signal.SIGKILL):
        self.end(number)
        self.start()


def starts(gate):
    return Counter(start.task for start in gate.starts())


def once(*tasks):
    return dict.fromkeys(map(str, tasks), 1)


def latest_journal(pool):
    return max(pool.folder.glob("*.state/runs/[0-9]*")) / "journal.jsonl"


def journal_says(pool, text):
    journal = latest_journal(pool)
    return journal.exists() and text in journal.read_text()


def fail_when_open(gate, task):
    raise ValueError(gate.hold(task))


@pytest.mark.core
@pytest.mark.parametrize(
    ("number", "flags"),
    [(signal.SIGKILL, []), (signal.SIGTERM, ["--resume"]), (signal.SIGKILL, ["--no-keep"])],
)
def test_every_task_starts_once_through_two_changes(pool, gate, number, flags):
    run = Succession(pool, *flags, ranks=3)
    client = run.client
    data = client.scatter(b"x" * 10**6)
    done = [client.submit(gate.note, f"done{n}", data, pure=False) for n in range(3)]
    failed = client.submit(gate.fail_until, "failed", 5)
    wait([*done, failed], TIMEOUT)
    long, short = (client.submit(gate.hold, name, data, pure=False) for name in ("long", "short"))
    raises = client.submit(fail_when_open, gate, "raises")
    gate.wait_for_starts(7)
    after = client.submit(gate.note, "after", long, short, *done)
    workers = client.run(os.getpid)

    run.end(number)
    gate.open("short")
    gate.open("raises")
    run.section.wait_for_output("ValueError('raises')")
    meanwhile = client.submit(len, data)
    del data
    run.start()
    assert (short.result(TIMEOUT), meanwhile.result(TIMEOUT)) == ("short", 10**6)
    assert str(raises.exception(TIMEOUT)) == "raises"
    wait_until(lambda: journal_says(pool, '"ran_on":1'), "the journal to be written")

    run.change(number)
    assert client.gather(done) == ["done0", "done1", "done2"]
    assert str(failed.exception(TIMEOUT)) == "start 1"
    gate.open()
    assert after.result(TIMEOUT) == "after"
    names = "done0", "done1", "done2", "failed", "long", "short", "raises", "after"
    assert starts(gate) == once(*names)
    assert client.run(os.getpid) == workers

    status = pool.json("status")
    assert [(each["id"], each["state"]) for each in status["sections"]] == [("a", "active")]
    assert [each["tasks_carried"] for each in status["takeovers"]] == [1, 1]
    assert status["tasks"]["interrupted"] == 0


def test_finished_work_outlives_the_coordinator_and_all_workers(pool, gate):
    run = Succession(pool)
    client = run.client
    data = client.scatter({"data": 5})["data"]
    chain = client.submit(gate.slow, 0, data)
    for step in range(1, 5):
        chain = client.submit(gate.slow, step, chain)
    large = client.submit(gate.big, 7, 10**6, pure=False)
    wait([chain, large], TIMEOUT)
    cut = client.submit(gate.hold, "cut", chain, data)
    gate.wait_for_starts(1, "cut")
    wait_until(lambda: pool.json("tasks")["tasks"][0]["age"] > 2, "it to have run for a while")

    run.end()
    run.section.kill_all()
    run.start()
    pool.section("a", 1)
    gate.open()
    assert client.gather([chain, large, data, cut]) == [5, bytes([7]) * 10**6, 5, "cut"]
    assert starts(gate) == {**once(0, 1, 2, 3, 4, 7), "cut": 2}
    status = pool.json("status")
    assert {each["id"]: each["state"] for each in status["sections"]} == {
        "a": "lost",
        "a#2": "active",
    }
    [takeover] = status["takeovers"]
    assert takeover["tasks_interrupted"] == status["tasks"]["interrupted"] == 1
    assert takeover["lost"] == status["compute"]["lost"] > 1
    assert "compute lost in 1 interrupted attempt" in pool.cli("explain").output


@pytest.mark.parametrize("unwritten", [0, 1])
def test_a_coordinator_that_is_killed_before_it_has_a_journal_is_in_the_history(pool, unwritten):
    for number in range(2):
        coordinator, contact = pool.coordinator(), pool.contact()
        wait_until(partial(journal_says, pool, contact.pool), "the journal to be written")
        coordinator.kill_all()
        if number == unwritten:  # No signal can be timed to come before the first write.
            latest_journal(pool).unlink()
    pool.coordinator()
    status = pool.json("status")
    assert status["pool"]["coordinators"] == 3
    assert [each["from_host"] for each in status["takeovers"]] == [contact.host] * 2
    assert all(each["at"] > status["pool"]["started_at"] for each in status["takeovers"])
    assert all(0 <= each["pause"] < TIMEOUT for each in status["takeovers"])
    assert "The coordinator has moved 2 times" in pool.cli("explain").output


def test_a_coordinator_that_could_not_start_is_not_in_the_history(pool):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        ports = ["--scheduler-port", taken.getsockname()[1], "--dashboard-address", "127.0.0.1:0"]
        failed = pool.cli("coordinator", "--interface", "lo", "--no-dashboard", *ports)
    assert failed.code and "in use" in failed.output, failed.output
    pool.coordinator()
    status = pool.json("status")
    assert (status["pool"]["coordinators"], status["takeovers"]) == (1, [])


def test_a_key_that_is_used_again_gets_nothing_of_its_earlier_task(pool, gate):
    run = Succession(pool)
    client = run.client
    finished = client.submit(gate.slow, "old", "old", key="x")
    running = client.submit(gate.hold, "old-running", key="y")
    assert finished.result(TIMEOUT) == "old"
    gate.wait_for_starts(2)
    run.end()
    del finished, running
    wait_until(lambda: not client.futures, "their release")
    anew = [client.submit(str, "new", key=key) for key in "xy"]
    run.start()
    assert [future.result(TIMEOUT) for future in anew] == ["new", "new"]


def test_what_has_no_copy_is_computed_again_or_named_as_lost(pool, gate):
    run = Succession(pool, "--no-keep")
    client = run.client
    data, result = client.scatter({"data": 1})["data"], client.submit(gate.note, "result")
    wait(result, TIMEOUT)
    run.end()
    run.section.kill_all()
    run.start()
    pool.section("b", 1)
    assert result.result(TIMEOUT) == "result"
    with pytest.raises(elastic_mpi.ElasticMPIError, match="'data' was lost in a change"):
        data.result(TIMEOUT)


def hold_with_child(gate, lock):
    with lock, worker_client() as client:
        return client.submit(gate.hold, "child", pure=False).result()


def save_when_open(gate):
    if elastic_mpi.restore(None):
        return "restored"
    gate.hold("saves")
    gate.note("is-saving")
    elastic_mpi.checkpoint("state")
    return gate.note("has-saved")


def submit_when_open(gate):
    gate.hold("submits")
    gate.note("is-submitting")
    with worker_client() as client:
        return client.submit(gate.hold, "late-child").result()


def test_tasks_that_hold_the_gil_or_a_lock_or_call_the_pool_run_on(pool, gate):
    run = Succession(pool, ranks=6)
    client = run.client
    names = {
        name: address for address, name in client.run(lambda dask_worker: dask_worker.name).items()
    }
    gil = client.submit(gate.hold_the_gil, "gil", workers=names["a-0"], allow_other_workers=True)
    gate.wait_for_starts(1)
    saves = client.submit(save_when_open, gate)
    submits = client.submit(submit_when_open, gate)
    parent = client.submit(hold_with_child, gate, Lock("the lock"))
    gate.wait_for_starts(4)
    fire_and_forget(client.submit(gate.note, "unattended", parent))

    run.end()
    gate.open("saves")
    gate.open("submits")
    gate.wait_for_starts(1, "is-saving")
    gate.wait_for_starts(1, "is-submitting")
    assert not gate.starts("has-saved")
    run.start()
    assert not Lock("the lock").acquire(timeout=0.5)
    assert client.submit(abs, -1).result(TIMEOUT) == 1
    gate.open()
    assert client.gather([gil, saves, submits, parent]) == [
        "gil",
        "has-saved",
        "late-child",
        "child",
    ]
    gate.wait_for_starts(1, "unattended")
    assert starts(gate) == once(
        "gil",
        "saves",
        "is-saving",
        "has-saved",
        "submits",
        "is-submitting",
        "late-child",
        "child",
        "unattended",
    )
    assert Lock("the lock").acquire(timeout=TIMEOUT)


def crash_when_open(gate):
    number = len(gate.starts()) + 1
    gate.hold(number)
    crash("segfault")


def test_a_poison_task_gets_no_fresh_budget(pool, gate):
    run = Succession(pool)
    poison = run.client.submit(crash_when_open, gate)
    gate.open(1)
    gate.open(2)
    gate.wait_for_starts(3)
    wait_until(lambda: pool.history().totals.attempts.get("crashed") == 2, "two verdicts")
    run.change(signal.SIGTERM)
    wait_until(lambda: pool.json("status")["tasks"]["running"] == 1, "it to be taken over")
    gate.open()
    with pytest.raises(KilledWorker):
        poison.result(TIMEOUT)
    assert len(gate.starts()) == 4


class Counted(WorkerPlugin):
    def setup(self, worker):
        worker.setups = getattr(worker, "setups", 0) + 1


class Answering(SchedulerPlugin):
    def start(self, scheduler):
        scheduler.handlers["answer"] = lambda: 42


class Tally:
    def add(self):
        return 1


def surroundings():
    import uploaded

    return uploaded.VALUE, get_worker().setups, os.environ["FROM_PLUGIN"]


def test_plugins_stay_and_what_does_not_is_named(pool, tmp_path):
    run = Succession(pool, ranks=1)
    (module := tmp_path / "elsewhere" / "uploaded.py").parent.mkdir()
    module.write_text("VALUE = 7")
    with pool.client() as gone:
        gone.upload_file(str(module))
        for plugin in (Counted(), Answering(), Environ({"FROM_PLUGIN": "yes"})):
            gone.register_plugin(plugin)
    client = run.client
    queue, variable, event = Queue("q", client), Variable("v", client), Event("e", client)
    queue.put(1)
    variable.set(1)
    event.set()
    client.publish_dataset(1, name="d")
    client.set_metadata("m", 1)
    actor = client.submit(Tally, actor=True)
    wait(actor, TIMEOUT)

    run.change()
    pool.section("b", 1)
    client.wait_for_workers(2, timeout=TIMEOUT)
    for worker in ("a-0", "b-0"):
        assert client.submit(surroundings, workers=worker, pure=False).result() == (7, 1, "yes")
    assert client.sync(client.scheduler.answer) == 42
    lost = {
        "Queue 'q'": queue.qsize,
        "Variable 'v'": variable.get,
        "Event 'e'": event.is_set,
        "dataset 'd'": client.list_datasets,
        "metadata 'm'": lambda: client.get_metadata("m", None),
        f"actor '{actor.key}'": actor.result,
    }
    for name, use in lost.items():
        with pytest.raises(elastic_mpi.ElasticMPIError, match=f"The {name} was lost"):
            use()
    variable.set(2)
    assert variable.get() == 2


def noted(frame, gate, partition_info=None):
    number = partition_info["number"]
    gate.hold(number) if number >= 6 else gate.note(number)
    return frame


@pytest.mark.parametrize("shuffle", ["files", "p2p"])
def test_a_shuffle_and_a_persisted_collection_go_on(pool, gate, shuffle):
    import dask.dataframe as dd
    import pandas as pd

    run = Succession(pool, "--shuffle", shuffle)
    table = pd.DataFrame({"group": [n % 37 for n in range(4000)], "value": range(4000)})
    persisted = dd.from_pandas(table, npartitions=8).persist()
    wait(persisted, TIMEOUT)
    slow = persisted.map_partitions(noted, gate, meta=table.iloc[:0])
    future = run.client.compute(slow.shuffle("group", npartitions=5, force=True))
    wait_until(lambda: {"6", "7"} & starts(gate).keys(), "the shuffle to be under way")
    run.change()
    run.client.nthreads()
    gate.open()
    assert future.result(TIMEOUT).sort_values("value").equals(table)
    assert persisted.value.sum().compute() == table.value.sum()
    if shuffle == "files":
        assert starts(gate) == once(*range(8))


SCRIPT = """
import dataclasses, sys
import numpy
from distributed import Client, wait
from harness.tasks import Gate

@dataclasses.dataclass
class Case:
    number: int

def run(case, gate):
    gate.hold(case.number)
    return case

gate, client = Gate(sys.argv[1]), Client(scheduler_file="scheduler.json")
array = numpy.ones(10**5)
futures = [client.submit(run, Case(n), gate) for n in range(6)]
total = client.submit(lambda array, _: array.sum(), array, futures)
wait(futures[0])
array[:] = 0
print("changed", flush=True)
print(client.gather(futures) == [Case(n) for n in range(6)], total.result())
"""


def test_an_unchanged_script_with_its_own_classes_goes_on_and_is_known_to_have_succeeded(
    pool, gate
):
    run = Succession(pool, "--resume")
    run.client.close()
    script = pool.processes.start("script", [sys.executable, "-c", SCRIPT, gate.folder])
    gate.open(0)
    gate.open(1)
    script.wait_for_output("changed")
    gate.wait_for_starts(4)
    run.end()
    script.wait_for_output("Lost the coordinator")
    run.start()
    gate.open()
    assert script.wait() == 0, script.output
    assert "True 100000.0" in script.output
    assert starts(gate) == once(*range(6))
    assert pool.cli("stop").code == 0
    assert len(kept_results(pool)) == 7
    assert "Offering" not in pool.coordinator("--resume").output


def test_the_tasks_of_a_client_that_has_died_too_are_ended(pool, gate):
    run = Succession(pool, ranks=1)
    run.client.close()
    script = pool.processes.start("script", [sys.executable, "-c", SCRIPT, gate.folder])
    gate.wait_for_starts(1)
    run.end()
    script.kill_all()
    run.start()
    assert pool.client().submit(time.time).result(TIMEOUT)
    assert pool.json("status")["takeovers"][0]["tasks_interrupted"] == 1

"""The coordinator and the client may die too."""

import os
import signal
import sys
from pathlib import Path

import pytest
from harness.kept import kept_results
from harness.waiting import wait_until

MODEL = """
def simulate(gate, task):
    (gate.hold if task >= 6 else gate.note)(task)
    return task * {factor}
"""

SWEEP = """
import sys
import dask
from distributed import Client
from harness.tasks import Gate
import model

gate = Gate("gate")
def own(task):
    return model.simulate(gate, task)

with Client(scheduler_file="scheduler.json") as client:
    if "delayed" in sys.argv:
        futures = client.compute([dask.delayed(own)(task) for task in range(8)])
    else:
        futures = client.map(model.simulate, [gate] * 4, range(4))
        futures += [client.submit(own, task) for task in range(4, 8)]
    print("total", client.submit(sum, futures).result())
"""


class Run:
    """A sweep of eight tasks, interrupted when six have finished."""

    def __init__(self, pool, gate, *flags):
        self.pool, self.gate = pool, gate
        self.env = {"PYTHONPATH": f"{pool.folder}:{__file__.rpartition('/e2e/')[0]}"}
        self.env["PYTHONDONTWRITEBYTECODE"] = "1"
        self.write_model(10)
        (pool.folder / "sweep.py").write_text(SWEEP)
        self.coordinator = pool.coordinator(*flags, env=self.env)
        self.section = pool.section("lasting", 1, "--nthreads", "3", env=self.env)

    def write_model(self, factor):
        (self.pool.folder / "model.py").write_text(MODEL.format(factor=factor))

    def sweep(self, *arguments):
        argv = [sys.executable, "sweep.py", *arguments]
        return self.pool.processes.start("sweep", argv, self.env)

    def interrupt(self, number, *arguments):
        sweep = self.sweep(*arguments)
        self.gate.wait_for_starts(8)
        wait_until(lambda: self.records_on_disk() == 6, "six results on disk")
        if number:
            self.coordinator.signal(number)
            assert self.coordinator.wait() == (0 if number == signal.SIGTERM else -number)
        sweep.kill_all()

    def records_on_disk(self):
        files = self.pool.folder.glob("scheduler.json.state/runs/*/kept/*.seg")
        return sum(path.read_bytes().count(b"\xa6result") for path in files)

    def finish(self, *arguments):
        """The total, and the tasks that were started to get it."""
        before = len(self.gate.starts())
        self.gate.open()
        sweep = self.sweep(*arguments)
        assert sweep.wait() == 0
        return sweep.output.split("total ")[1].split()[0], {
            int(start.task) for start in self.gate.starts()[before:]
        }

    def succeed(self, *flags):
        self.coordinator = self.pool.coordinator(*flags, env=self.env)
        self.pool.wait_for_state("lasting", "active")


@pytest.mark.parametrize(
    "number", [pytest.param(signal.SIGKILL, marks=pytest.mark.core), signal.SIGTERM]
)
def test_a_resumed_sweep_computes_only_what_was_unfinished(pool, gate, number):
    run = Run(pool, gate, "--resume")
    run.interrupt(number)
    run.succeed("--resume")
    assert run.finish() == ("280", {6, 7})
    run.coordinator.wait_for_output("Reused 6 kept results")
    assert pool.cli("stop").code == 0
    assert len(kept_results(pool)) == 9


def test_a_client_that_died_is_run_again_on_the_same_coordinator(pool, gate):
    run = Run(pool, gate, "--resume")
    run.interrupt(None)
    wait_until(lambda: pool.history().totals.kept["results"] == 0, "Dask to release the keys")
    total, started = run.finish()
    assert total == "280"
    assert started <= {6, 7}


def test_an_edited_module_gives_fresh_results_and_the_log_says_why(pool, gate):
    run = Run(pool, gate, "--resume")
    run.interrupt(signal.SIGKILL)
    run.write_model(20)
    run.succeed("--resume")
    assert run.finish() == ("560", set(range(8)))
    run.coordinator.wait_for_output("model.py has changed since")


def test_default_delayed_keys_are_not_reused_and_the_log_says_what_helps(pool, gate):
    run = Run(pool, gate, "--resume")
    run.interrupt(signal.SIGKILL, "delayed")
    run.succeed("--resume")
    assert run.finish("delayed") == ("280", set(range(8)))
    run.coordinator.wait_for_output("pure=True")


def test_without_the_flag_nothing_is_reused_or_deleted(pool, gate):
    run = Run(pool, gate, "--resume")
    run.interrupt(signal.SIGKILL)
    run.succeed()
    assert "Found 6 results of earlier runs" in run.coordinator.output
    assert run.finish() == ("280", set(range(8)))
    assert pool.cli("stop").code == 0
    assert len(kept_results(pool)) == 6 + 9


def test_what_a_pool_has_computed_without_the_flag_stays_and_is_not_reused(pool, gate):
    run = Run(pool, gate)
    run.interrupt(signal.SIGKILL)
    run.succeed("--resume")
    assert run.finish() == ("280", set(range(8)))
    assert pool.cli("stop").code == 0
    assert len(kept_results(pool)) == 6 + 9


@pytest.mark.parametrize("flag", ["--resume", "--no-resume"])
def test_only_with_the_flag_do_workers_look_at_arguments_and_packages(pool, flag):
    def watch(dask_worker):
        dask_worker.looked_at = []

        def watched(call):
            def look(path=".", *arguments, **options):
                dask_worker.looked_at.append(str(path))
                return call(path, *arguments, **options)

            return look

        for name in ("stat", "lstat", "scandir"):
            setattr(os, name, watched(getattr(os, name)))

    def task(texts):
        return __import__("genetics").__name__

    package = pool.folder / "site-packages" / "genetics"
    package.mkdir(parents=True)
    (package / "__init__.py").touch()
    pool.coordinator(flag)
    pool.section("a", 1, env={"PYTHONPATH": str(package.parent)})
    client = pool.client(1)
    client.run(watch)
    assert client.submit(task, ["BRCA1", "TP53"]).result() == "genetics"
    [paths] = client.run(lambda dask_worker: dask_worker.looked_at).values()
    seen = [any(part in path for path in paths) for part in ("BRCA1", str(package))]
    assert seen == [flag == "--resume"] * 2


def test_a_damaged_result_is_computed_again(pool, gate):
    run = Run(pool, gate, "--resume")
    run.interrupt(signal.SIGKILL)
    [segment] = pool.folder.glob("scheduler.json.state/runs/*/kept/*.seg")
    content = bytearray(segment.read_bytes())
    content[-3] ^= 1
    segment.write_bytes(content)
    run.succeed("--resume")
    total, started = run.finish()
    assert (total, len(started)) == ("280", 3)


def resume_after(pool, coordinator, client):
    coordinator.signal(signal.SIGTERM)
    assert coordinator.wait() == 0
    client.close()
    pool.coordinator("--resume")


def test_a_checkpoint_outlives_the_coordinator(pool, gate):
    def task():
        import elastic_mpi

        if earlier := elastic_mpi.restore():
            return earlier
        elastic_mpi.checkpoint("half way")
        return gate.hold(0)

    first = pool.coordinator("--resume")
    pool.section("lasting", 1)
    client = pool.client(1)
    future = client.submit(task)
    gate.wait_for_starts(1)
    resume_after(pool, first, client)
    assert pool.client(1).submit(task, key=future.key).result(60) == "half way"


@pytest.mark.slow
def test_large_results_and_checkpoints_outlive_everything_and_bypass_the_coordinator(pool, gate):
    def train():
        import elastic_mpi

        if state := elastic_mpi.restore():
            return len(state)
        elastic_mpi.checkpoint(bytes(150 * 10**6))
        return gate.hold("saved")

    def submit(client):
        results = client.map(gate.big, range(2), nbytes=200 * 10**6, key=["big-0", "big-1"])
        return results, client.submit(train, key="train", priority=-1)

    first, section = pool.coordinator("--resume"), pool.section("one", 1)
    client = pool.client(1)
    futures = submit(client)
    gate.wait_for_starts(3)
    segments = pool.folder.glob
    wait_until(
        lambda: sum(p.read_bytes().count(b".dat") for p in segments("*.state/*/*/*/*.seg")) == 3,
        "the index",
    )
    peak = Path(f"/proc/{first.pid}/status").read_text().partition("VmHWM:")[2].split()[0]
    assert int(peak) < 200_000  # kB
    first.kill_all()
    section.kill_all()
    client.close()
    pool.coordinator("--resume")
    pool.section("two", 1)
    client = pool.client(1)
    results, training = futures = submit(client)
    assert client.gather([*client.map(lambda big: big[-1], results), training]) == [
        0,
        1,
        150 * 10**6,
    ]
    assert len(gate.starts()) == 3
    del futures


@pytest.mark.filterwarnings("ignore:elastic-mpi")
def test_a_signalled_coordinator_fetches_mirrored_results_for_its_successor(pool, gate):
    def cannot_write():
        files = sys.modules["elastic_mpi.store.results.files"]
        files.opened_to_write = lambda *_, **__: os.stat("/proc/none")

    first = pool.coordinator("--resume")
    for name in ("one", "two"):
        pool.section(name, 1)
    client = pool.client(2)
    client.run(cannot_write)  # as on hosts that do not see the state folder
    future = client.submit(gate.big, 1, 40 * 2**20)
    first.wait_for_output("cannot write to the state folder")
    wait_until(lambda: pool.history().totals.kept["mirrored"], "the mirror")
    resume_after(pool, first, client)
    assert pool.client(2).submit(gate.big, 1, 40 * 2**20, key=future.key).result(60)[-1] == 1
    assert len(gate.starts()) == 1


@pytest.mark.slow
def test_a_kill_in_mid_shuffle_drops_no_row(pool, gate):
    import dask
    import dask.dataframe as dd
    import pandas as pd

    def pause(part):
        gate.hold(0) if part.index[0] >= 900 else gate.note(1)
        return part

    table = pd.DataFrame({"key": [row % 17 for row in range(1000)]})
    with dask.config.set({"dataframe.shuffle.method": "p2p"}):
        frame = dd.from_pandas(table, npartitions=10).map_partitions(pause, meta=table.iloc[:0])
        frame = frame.shuffle("key").optimize()
    first = pool.coordinator("--resume")
    pool.section("lasting", 2)
    client = pool.client(2)
    future = client.compute(frame)
    gate.wait_for_starts(10)
    resume_after(pool, first, client)
    del future
    gate.open()
    pd.testing.assert_frame_equal(pool.client(2).compute(frame).result(60).sort_index(), table)

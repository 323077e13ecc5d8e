"""`elastic-mpi results` and `read_results` give what real pools have kept."""

import sys
import time

import numpy
import pytest
from harness.waiting import wait_until

import elastic_mpi
from elastic_mpi import ElasticMPIError

MODEL = """
import dataclasses, time
import numpy

@dataclasses.dataclass
class Mesh:
    cells: int

def simulate(size, mesh):
    time.sleep(0.2)
    return size * {factor}

def field(size):
    time.sleep(0.5)
    return numpy.arange(size)
"""

SCRIPT = r"""
import dataclasses, sys
import dask
from distributed import Client
import kept_model as model

@dataclasses.dataclass
class Point:
    x: int
    def doubled(self):
        return 2 * self.x

class Unprintable:
    def __repr__(self):
        raise SystemExit

def echo(*values):
    return len(values)

client = Client(scheduler_file="scheduler.json")
part = dask.delayed(model.simulate, pure=True)(5, mesh="tail")
if "part" in sys.argv:
    client.compute(part).result()
    raise RuntimeError("The script fails.")
futures = [
    client.submit(model.simulate, 3, mesh="wing", key=("wing", 3)),
    client.submit(model.field, 2_000_000, key="field"),
    client.submit(model.Mesh, 8, key="mesh"),
    client.submit(Point, 4, key="point"),
    client.submit(echo, client.scatter([[1, 2]])[0], Unprintable(), key="[red]\x1b[2J"),
    client.compute(dask.delayed(abs)(part, dask_key_name="outer"), optimize_graph=False),
]
client.gather(futures)
raise RuntimeError("The script fails.")
"""


def run_failing_script(pool, factor, *arguments):
    """Run the script on a pool of its own, and stop that."""
    env = {"PYTHONPATH": str(pool.folder), "PYTHONDONTWRITEBYTECODE": "1"}
    (pool.folder / "kept_model.py").write_text(MODEL.format(factor=factor))
    (pool.folder / "script.py").write_text(SCRIPT)
    coordinator = pool.coordinator("--resume", env=env)
    section = pool.section("only", 1, "--nthreads", "3", env=env)
    script = pool.processes.run("script", [sys.executable, "script.py", *arguments], env)
    assert "The script fails." in script.output
    assert pool.cli("stop").code == 0
    coordinator.wait()
    section.wait()


def by_key(pool, **options):
    return {each.key: each for each in elastic_mpi.read_results(pool.scheduler_file, **options)}


def files_of(pool):
    paths = pool.folder.glob("scheduler.json.state/**/*")
    return {path: path.stat().st_ctime_ns for path in paths}


def test_what_a_failed_script_has_left_is_listed_and_loads(pool, monkeypatch):
    began = time.time()
    run_failing_script(pool, 10)
    before = files_of(pool)

    results = by_key(pool)
    assert set(results) == {("wing", 3), "field", "mesh", "point", "[red]\x1b[2J", "outer"}
    wing = results["wing", 3]
    assert (wing.call, wing.load(), wing.run) == ("simulate(3, mesh='wing')", 30, 1)
    assert began < wing.time < time.time()
    assert wing.seconds >= 0.2
    assert results["[red]\x1b[2J"].call.endswith(", <Unprintable>)")
    assert results["point"].load().doubled() == 8

    field = results["field"].load()
    assert numpy.array_equal(field, numpy.arange(2_000_000))
    assert field.flags.writeable
    assert results["field"].size == pytest.approx(field.nbytes, rel=0.01)

    with pytest.raises(ElasticMPIError, match=r"'mesh'.* needs the module kept_model"):
        results["mesh"].load()
    monkeypatch.syspath_prepend(pool.folder)
    assert results["mesh"].load().cells == 8
    del sys.modules["kept_model"]

    [inner] = [each for each in by_key(pool, inner=True).values() if each.inner]
    assert (inner.call, inner.load()) == ("simulate(5, mesh='tail')", 50)

    listed = pool.cli("results").output
    assert "simulate(3, mesh='wing')" in listed
    assert "[red]" in listed
    assert "\x1b" not in listed
    assert "6 results (16 MB)" in listed
    assert "Not shown: 1 inner result (add --inner)." in listed
    [row] = pool.json("results", "wing")["results"]
    assert (row["key"], row["call"], row["time"]) == (["wing", 3], wing.call, wing.time)
    assert files_of(pool) == before

    assert pool.cli("discard").code == 0
    for key in ("field", "point"):
        with pytest.raises(ElasticMPIError, match="has been deleted since it was listed"):
            results[key].load()
    assert pool.cli("results").output.startswith("No results in ")


def test_a_later_run_supersedes_a_result_with_the_same_key_and_call(pool):
    run_failing_script(pool, 10)
    run_failing_script(pool, 100)

    def wings(**options):
        results = elastic_mpi.read_results(pool.scheduler_file, **options)
        return [(each.run, each.load()) for each in results if each.key == ("wing", 3)]

    assert wings() == [(2, 300)]
    assert wings(previous=1) == [(1, 30)]
    assert wings(all_runs=True) == [(1, 30), (2, 300)]
    assert len(pool.json("results", "wing", "--all-runs")["results"]) == 2
    assert "goes too far back" in pool.cli("results", "--previous", "2").output


def test_an_inner_result_is_listed_once_a_later_script_has_asked_for_it(pool):
    run_failing_script(pool, 10)
    [inner] = [each for each in by_key(pool, inner=True).values() if each.inner]
    run_failing_script(pool, 10, "part")
    reused = by_key(pool)[inner.key]
    assert (reused.run, reused.time, reused.inner, reused.load()) == (1, inner.time, False, 50)


def test_results_of_a_running_pool_load_after_it_has_moved_them(pool):
    pool.coordinator()
    pool.section("only", 1)
    client = pool.client(1)
    futures = [client.submit(str.zfill, str(n), 1000, key=("padded", n)) for n in range(200)]
    client.gather(futures)
    wait_until(lambda: len(by_key(pool)) == 200, "all results on disk")
    results = by_key(pool)
    segments = list(pool.folder.glob("scheduler.json.state/runs/*/kept/*.seg"))

    del futures[1:]
    wait_until(lambda: len(client.who_has()) == 1, "their release")
    assert pool.cli("discard").code == 0
    wait_until(lambda: not any(path.exists() for path in segments), "a compaction")
    assert results["padded", 0].load() == "0" * 1000
    assert list(by_key(pool)) == [("padded", 0)]

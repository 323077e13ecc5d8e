"""With --cache, a run after a success computes only what a change concerns."""

import shutil
import signal
import sys
from pathlib import Path

import pytest
from harness.kept import kept_results
from harness.kernel import Kernel

SAMPLES = Path(__file__).parents[2] / "samples"
PIPELINE = """
import dask, numpy
from distributed import Client
from harness.tasks import Gate

def read(gate, name):
    gate.note(name)
    return numpy.full(200_000, float(open(name).read()))

def total(gate, parts):
    gate.note("total")
    return FACTOR * sum(part[0] for part in parts)

def compute(client):
    gate = Gate("gate")
    names = ["a.txt", "b.txt", "c.txt", "d.txt"]
    if STYLE == "futures":
        parts = client.map(read, [gate] * 4, names)
        return client.submit(total, gate, parts).result()
    parts = [dask.delayed(read, pure=True)(gate, name) for name in names]
    return dask.delayed(total, pure=True)(gate, parts).compute()
"""
ALL = ["a.txt", "b.txt", "c.txt", "d.txt", "total"]


@pytest.fixture
def inputs(pool):
    for name in ALL[:4]:
        (pool.folder / name).write_text("1")


def pipeline(style, factor=1):
    return f"STYLE = {style!r}\nFACTOR = {factor}\n{PIPELINE}\n"


def started_since(gate, count):
    return sorted(start.task for start in gate.starts()[count:])


@pytest.mark.parametrize("style", ["futures", pytest.param("delayed", marks=pytest.mark.core)])
def test_a_change_recomputes_only_what_depends_on_it(pool, gate, inputs, style):
    def run(factor=1):
        before = len(gate.starts())
        code = pipeline(style, factor) + "print(compute(Client(scheduler_file='scheduler.json')))"
        done = pool.processes.run("pipeline", [sys.executable, "-c", code])
        assert done.code == 0, done.output
        return float(done.output), started_since(gate, before)

    first = pool.coordinator("--resume" if style == "futures" else "--cache")
    pool.section("lasting", 1)
    assert run() == (4, ALL)
    first.signal(signal.SIGTERM)
    assert first.wait() == 0
    second = pool.coordinator("--cache")
    (pool.folder / "b.txt").write_text("20")
    assert run() == (23, ["b.txt", "total"])
    second.wait_for_output("Reused 3 kept results. Not reused: the input b.txt has changed")
    assert run(factor=2) == (46, ["total"])
    assert run() == (23, [])
    assert pool.cli("stop").code == 0
    reports = [line for line in second.output.splitlines() if "Reused" in line]
    assert "the function of 'total', or a global that it uses, has changed (" in reports[-2]
    assert "Not reused" not in reports[-1]


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["cache", "resume"])
def test_a_notebook_runs_a_cell_again_and_restarts_its_kernel(pool, gate, inputs, setting):
    def run_cell():
        before = len(gate.starts())
        return float(kernel.run("print(compute(client))")), started_since(gate, before)

    start = pipeline("futures") + (
        "from elastic_mpi import ElasticCluster\n"
        f"cluster = ElasticCluster(sections=1, ranks=1, {setting}=True, dashboard=False,\n"
        "                         dashboard_address='127.0.0.1:0')\n"
        "client = Client(cluster)"
    )
    kernel = Kernel(pool.processes)
    kernel.run(start)
    assert run_cell() == (4, ALL)
    kernel.run("while cluster.scheduler.tasks: __import__('time').sleep(0.01)")
    assert run_cell() == (4, [] if setting == "cache" else ALL)
    kernel.client.shutdown(restart=True)
    assert kernel.process.wait() == 0
    kernel.client.stop_channels()

    (pool.folder / "b.txt").write_text("20")
    kernel = Kernel(pool.processes)
    kernel.run(start)
    assert run_cell() == (23, ["b.txt", "total"])
    kernel.client.stop_channels()


@pytest.mark.parametrize("flag", ["--cache", "--no-cache"])
def test_results_of_the_first_format_stay(pool, flag):
    shutil.copytree(SAMPLES / "kept-format-1", pool.folder / "scheduler.json.state")
    pool.coordinator(flag)
    assert pool.cli("stop").code == 0
    assert kept_results(pool) == ["square", "square"]

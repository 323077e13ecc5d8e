"""A script's tasks run the code that the script had when it submitted them."""

import ast
import contextlib
import subprocess
import sys
import textwrap

import pytest
from harness.waiting import TIMEOUT

MODEL = """
import importlib, os
def version(gate=None, name=None):
    if gate:
        gate.hold(name)
    return {0}
def lazily(_=None):
    return importlib.import_module("helper").VERSION
def shift(values):
    return values + lazily()
def where():
    return __file__
class Kept:
    def version(self):
        return {0}
"""

BEGINNING = f"""
import importlib, os, sys
import dask
from distributed import Client, get_client, wait
from harness.tasks import Gate
gate = Gate("gate")
def connect():
    return Client(scheduler_file="scheduler.json", timeout={TIMEOUT})
"""

# This script is a small notebook: it runs each cell that it is sent, and answers with its last
# line.
KERNEL = """
import ast, sys
for line in sys.stdin:
    *statements, last = ast.literal_eval(line).strip().splitlines()
    exec("\\n".join(statements))
    print(repr(eval(last)), flush=True)
"""


class Notebook:
    def __init__(self, folder, *flags):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        (folder / "kernel.py").write_text(BEGINNING + KERNEL)
        self._kernel = subprocess.Popen([sys.executable, *flags, "kernel.py"], cwd=folder, **pipes)

    def __call__(self, cell):
        print(repr(textwrap.dedent(cell)), file=self._kernel.stdin, flush=True)
        return ast.literal_eval(self._kernel.stdout.readline())

    def close(self):
        try:
            self._kernel.communicate(timeout=TIMEOUT)
        finally:
            self._kernel.kill()


@pytest.fixture
def notebooks(pool, gate, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    edit(pool, 1)
    with contextlib.ExitStack() as stack:
        yield lambda *flags: stack.enter_context(contextlib.closing(Notebook(pool.folder, *flags)))
        gate.open()


@pytest.fixture
def run(notebooks):
    return notebooks()


def edit(pool, version):
    """Each version has another size, as Python's cache cannot tell two of one second apart."""
    (pool.folder / "model.py").write_text(MODEL.format(version) + "#" * version)
    (pool.folder / "helper.py").write_text(f"VERSION = {version}\n" + "#" * version)


@pytest.mark.parametrize("change", ["edited", "broken", "deleted"])
def test_a_change_during_a_run_reaches_no_new_worker(pool, gate, run, change):
    pool.coordinator()
    first = pool.section("first", 1)
    run("import model; client = connect(); held = client.submit(model.version, gate, 1)\n0")
    gate.wait_for_starts(1)
    edit(pool, 2)
    for path in (pool.folder / "model.py", pool.folder / "helper.py"):
        if change == "broken":
            path.write_text("def half_typed(")
        elif change == "deleted":
            path.unlink()
    first.kill_all()
    pool.section("second", 1)
    gate.open()
    assert run("held.result(), client.submit(model.lazily).result()") == (1, 1)
    assert run("client.submit(model.where).result()") == str(pool.folder / "model.py")


def test_after_a_reload_new_tasks_run_the_new_code_and_old_ones_the_old(pool, gate, run):
    pool.coordinator()
    pool.section("one", 1)
    run("""
        import model, helper
        client = connect()
        done, lazy, kept = map(client.submit, [model.version, model.lazily, model.Kept])
        drawn = client.submit(os.urandom, 2**20)
        seen = client.gather([done, lazy, kept, drawn])[-1]
        waiting = [client.submit(model.version, gate, n) for n in range(4)]
        0""")
    gate.wait_for_starts(1)
    edit(pool, 2)
    run("""
        importlib.reload(model), importlib.reload(helper)
        new = [client.submit(model.version, priority=9), client.submit(model.lazily)]
        0""")
    gate.open()
    assert run("client.gather(new), client.gather(waiting)") == ([2, 2], [1] * 4)
    assert run("done.result(), lazy.result(), drawn.result() == seen") == (1, 1, True)
    assert run("client.submit(lambda each: each.version(), kept).result()") == 2
    assert len(gate.starts()) == 4


def test_a_collection_that_is_built_again_after_a_reload_is_computed_again(pool, run):
    pool.coordinator()
    pool.section("one", 1)
    build = """
        frame = dd.from_dict({"x": [0, 0]}, 2).x.map_partitions(model.shift).persist()
        array = da.zeros(2, int, chunks=1).map_blocks(model.shift).persist()
        held += [frame, array]
        int(frame.sum().compute()), int(array.sum().compute())"""
    run("import model, dask.array as da, dask.dataframe as dd; held = [connect()]\n0")
    run("import helper\n0")
    assert run(build) == (2, 2)
    edit(pool, 2)
    run("importlib.reload(helper)\n0")
    assert run(build) == (4, 4)


def test_each_script_on_a_pool_gets_its_own_version(pool, notebooks):
    pool.coordinator()
    pool.section("one", 1)
    first, second = notebooks(), notebooks()
    start = "import model; client = connect(); held = client.submit(model.version)\nheld.result()"
    assert first(start) == 1
    edit(pool, 2)
    assert second(start) == 2
    again = "client.submit(model.lazily, pure=False).result()"
    assert [first(again), second(again), first("held.result()")] == [1, 2, 1]


def test_the_tasks_of_a_task_have_its_version(pool, run):
    pool.coordinator()
    pool.section("one", 2)
    run("import model; client = connect()\n0")
    edit(pool, 2)
    assert run("""
        def parent():
            with __import__("distributed").worker_client() as inner:
                return inner.gather(inner.map(model.lazily, range(8)))
        set(client.submit(parent).result())""") == {1}


def test_a_successor_has_the_scripts_version(pool, gate, run):
    coordinator = pool.coordinator()
    run("import model; client = connect(); future = client.submit(model.version, gate, 1)\n0")
    edit(pool, 2)
    coordinator.kill_all()
    pool.coordinator()
    pool.section("late", 1)
    gate.open()
    assert run("future.result()") == 1


def test_an_edit_between_the_import_and_the_connection_changes_nothing(pool, run):
    pool.coordinator()
    pool.section("one", 1)
    run("import model\n0")
    edit(pool, 2)
    assert run("connect().submit(model.version).result()") == 1


def test_such_an_edit_is_an_error_if_python_has_cached_nothing(pool, notebooks):
    pool.coordinator()
    pool.section("one", 1)
    run = notebooks("-B")
    run("import model\n0")
    edit(pool, 2)
    error = run("error = connect().submit(model.version).exception()\nf'{error} {error.__cause__}'")
    assert "model.py was edited after the script had imported it" in error


def test_an_uploaded_file_still_replaces_a_module(pool, run):
    pool.coordinator()
    pool.section("one", 1)
    (other := pool.folder / "other").mkdir()
    (other / "helper.py").write_text("VERSION = 'uploaded'")
    assert run("import model; client = connect()\nclient.submit(model.lazily).result()") == 1
    run("client.upload_file('other/helper.py')\n0")
    assert run("client.submit(model.lazily, pure=False).result()") == "uploaded"


def test_a_worker_that_has_preloaded_another_version_is_replaced(pool, run):
    pool.coordinator()
    pool.section("one", 1, "--preload", "model")
    pool.client(1)
    edit(pool, 2)
    assert run("import model\nconnect().submit(model.version).result()") == 2


def test_a_cluster_in_a_notebook_follows_a_reload(pool, run):
    assert (
        run("""
        import elastic_mpi, model
        cluster = elastic_mpi.ElasticCluster(ranks=1, dashboard_address="127.0.0.1:0")
        client = Client(cluster)
        client.submit(model.version).result()""")
        == 1
    )
    edit(pool, 2)
    assert run("importlib.reload(model)\nclient.submit(model.version).result()") == 2
    run("client.close(); cluster.close()\n0")

"""`initialize` and `execute` work in scripts as dask-mpi's users write them."""

import re
import sys
import textwrap

import dask_mpi
import pytest
from harness.pool import mpirun

import elastic_mpi

PRELUDE = """
import os, sys
from distributed import Client, KilledWorker
from mpi4py.MPI import COMM_WORLD as world
from elastic_mpi import execute
from elastic_mpi import initialize
from elastic_mpi import send_close_signal

def names(client):
    return {worker["name"] for worker in client.scheduler_info()["workers"].values()}
"""
ON_LOOPBACK = {
    "DASK_ELASTIC_MPI__INTERFACE": "lo",
    "DASK_ELASTIC_MPI__DASHBOARD": "false",
    "DASK_ELASTIC_MPI__DASHBOARD_ADDRESS": "127.0.0.1:0",
}


@pytest.fixture
def script(pool):
    def start(ranks, body):
        path = pool.folder / "script.py"
        path.write_text(PRELUDE + textwrap.dedent(body))
        return pool.processes.start("script", [*mpirun(ranks), sys.executable, path], ON_LOOPBACK)

    return start


def assert_ends_well(job):
    assert job.wait() == 0
    assert "Traceback" not in job.output


@pytest.mark.core
def test_initialize_makes_a_pool_that_more_sections_can_join(pool, script):
    job = script(
        3,
        """
        assert initialize(scheduler_file="scheduler.json", resources={"own": 1}) is True
        assert world.rank == 1
        client = Client()  # It is never closed.
        client.wait_for_workers(2)
        assert names(client) == {2, "extra-0"}
        assert client.submit(abs, -1, workers=2).result() == 1
        crash = client.submit(os._exit, 7, resources={"own": 1})
        assert isinstance(crash.exception(), KilledWorker)
        print("finished")
        """,
    )
    extra = pool.section("extra", 1)
    assert (job.wait(), extra.wait()) == (0, 0)
    assert job.output.count("finished\n") == 1
    assert "Traceback" not in job.output


def test_initialize_leaves_the_callers_mpi_as_it_was(script):
    job = script(
        4,
        """
        comm = world.Split(world.rank == 3)
        if world.rank != 3:
            is_client = initialize(comm=comm, exit=False)
            assert is_client == (world.rank == 1)
            if is_client:
                send_close_signal()  # It comes at once, and no worker may miss it.
        assert world.allreduce(1) == 4
        """,
    )
    assert_ends_well(job)


def test_execute_with_everything_on_one_rank(script):
    job = script(
        1,
        """
        def main(number, *, expected):
            with Client() as client:
                assert names(client) == {"solo-0"}
                assert client.submit(abs, number).result() == expected

        execute(main, [-2], {"expected": 2}, client_rank=0, exclusive_workers=False,
                worker_name="solo")
        print("returned")
        """,
    )
    assert_ends_well(job)
    assert "returned" in job.output


def test_a_worker_starts_while_a_thread_of_the_script_opens_and_closes_files(script):
    job = script(
        4,
        """
        import threading

        def churn():
            files = [os.open(os.devnull, os.O_RDONLY) for _ in range(200)]
            while not done.wait(0.001):
                for file in files[:100]:
                    os.close(file)
                done.wait(0.001)
                files[:100] = [os.open(os.devnull, os.O_RDONLY) for _ in range(100)]

        def main():
            with Client() as client:
                assert names(client) == {2, 3}

        done = threading.Event()
        if world.rank > 1:
            threading.Thread(target=churn).start()
        try:
            execute(main)
        finally:
            done.set()
        """,
    )
    assert_ends_well(job)


def test_a_rank_that_does_not_fork_leaves_the_files_of_its_script_alone(script):
    job = script(
        3,
        """
        def main():
            with Client() as client:
                assert client.submit(os.path.getsize, "log-2").result() == 0

        with open(f"log-{world.rank}", "w") as log:
            log.write("half a line")
            execute(main, nanny=False)
        """,
    )
    assert_ends_well(job)


def test_execute_without_a_nanny_lets_tasks_use_mpi(script):
    job = script(
        4,
        """
        workers = world.Split(world.rank in (0, 1))

        def total():
            import __main__
            return __main__.workers.allreduce(__main__.world.rank + 10)

        def main():
            with Client() as client:
                futures = [client.submit(total, workers=rank, pure=False) for rank in (0, 1)]
                assert client.gather(futures) == [21, 21]

        execute(main, client_rank=2, scheduler_rank=3, nanny=False)
        assert world.allreduce(1) == 4
        """,
    )
    assert_ends_well(job)


def test_execute_joins_a_pool_and_stops_it_at_the_end(pool, script):
    job = script(
        2,
        """
        def main():
            with Client() as client:
                assert client.submit(abs, -1).result() == 1

        execute(main, scheduler=False, scheduler_file="scheduler.json")
        """,
    )
    coordinator = pool.coordinator()
    assert_ends_well(job)
    assert coordinator.wait() == 0


@pytest.mark.parametrize(
    "start",
    [
        pytest.param("execute(lambda: 1 / 0)", marks=pytest.mark.core),
        "execute(lambda: 1 / 0, client_rank=0)",
        "initialize(exit=False) and 1 / 0",
    ],
)
def test_a_client_that_raises_ends_the_job_though_others_wait_for_it(script, start):
    job = script(3, f"{start}\nworld.Barrier()")
    assert job.wait() == 1
    assert job.output.count("ZeroDivisionError") == 1


def test_the_scripts_exit_code_is_the_jobs(script):
    assert script(3, "initialize()\nsys.exit(7)").wait() == 7


def test_a_bad_argument_is_reported_once(script):
    job = script(
        3,
        """
        from elastic_mpi import ElasticMPIError
        try:
            initialize(interface="ib7", exit=False)
        except ElasticMPIError:
            initialize(memory_limit="lots")
        """,
    )
    assert job.wait() == 2
    assert (job.output.count("'ib7'"), job.output.count("'lots'")) == (1, 1)
    assert "Traceback" not in job.output


def test_too_few_ranks_raise_dask_mpis_exception(script):
    assert elastic_mpi.WorldTooSmallException is dask_mpi.WorldTooSmallException
    job = script(
        1,
        """
        from dask_mpi import WorldTooSmallException
        try:
            execute(print)
        except WorldTooSmallException:
            initialize()
        """,
    )
    assert job.wait() == 1
    assert "needs at least 3" in job.output


MODEL = """
import random, threading
from concurrent.futures import ThreadPoolExecutor
import numpy

threads = ThreadPoolExecutor(1)
unseeded, own = numpy.random.default_rng(), random.Random(7)
by_rank = connection = None
TABLE, OPTIONS, PLUGINS = numpy.ones(9 * 2**20), {}, []

class Solver:
    steps = 1
    def __init__(self):
        self.rng, self.lock, self.is_fitted = numpy.random.RandomState(5), threading.Lock(), False

solver = Solver()

def total(n):
    return threads.submit(sum, range(n)).result()

def draw():
    generators = numpy.random, by_rank, own, unseeded, random, solver.rng
    return [each.random() for each in generators]

def settings(options=OPTIONS):
    import plugin
    return options, Solver.steps, TABLE[-1], connection.locked(), solver.is_fitted, PLUGINS
"""


@pytest.mark.parametrize(
    ("start", "uses_threads"),
    [
        pytest.param("initialize()", False, marks=pytest.mark.core),
        ("initialize()", True),
        ("execute(main, exclusive_workers=False)", False),
    ],
)
def test_each_worker_has_all_that_the_script_has_set_up(pool, script, start, uses_threads):
    (pool.folder / "library").mkdir()
    (pool.folder / "library" / "model.py").write_text(MODEL)
    (pool.folder / "library" / "plugin.py").write_text("import model; model.PLUGINS.append(1)")
    job = script(
        3 if start == "initialize()" else 2,
        f"""
        import logging, random, threading
        import dask, numpy, pandas
        sys.path.insert(0, os.path.abspath("library"))
        import model, plugin

        if {uses_threads}:
            model.total(3)
        model.Solver.steps = world.bcast(3)
        model.TABLE *= 2
        model.OPTIONS["fast"] = model.solver.is_fitted = True
        model.by_rank = numpy.random.default_rng(world.rank)
        model.connection = threading.Lock()
        model.connection.acquire()
        random.seed(1)
        numpy.random.seed(2)
        pandas.set_option("display.max_rows", 7)
        GREETING = "hello"
        os.environ["SET_BY_SCRIPT"] = "yes"
        dask.config.set(own_setting=4)
        logging.basicConfig(filename="own.log", format="logged: %(message)s")
        logging.getLogger("own").setLevel(logging.INFO)
        buffered = open("buffered", "a")
        buffered.write(".")
        os.chdir("library")

        def surroundings():
            logging.getLogger("own").info("by a task")
            found = os.environ["SET_BY_SCRIPT"], os.getcwd(), sys.argv
            options = dask.config.get("own_setting"), pandas.get_option("display.max_rows")
            return *found, *options, sys.modules["__main__"].GREETING

        def main():
            client, drawn = Client(), []
            worker = 2 if world.size == 3 else 0
            def call(*task):
                return client.submit(*task, workers=[worker], pure=False).result(60)
            for _ in range(3):
                assert call(model.total, 10) == 45
                assert call(model.settings) == ({{"fast": True}}, 3, 2, True, True, [1])
                assert call(surroundings) == ("yes", os.getcwd(), sys.argv, 4, 7, "hello")
                drawn += call(model.draw)
                client.restart_workers([worker])
            seeded = numpy.random.RandomState(2), numpy.random.default_rng(worker), random.Random(7)
            assert drawn[:3] == [each.random() for each in seeded]
            assert len(set(drawn)) == len(drawn), drawn
            print("finished")

        if {start}:
            main()
        """,
    )
    assert_ends_well(job)
    assert "finished" in job.output
    assert (pool.folder / "own.log").read_text().count("logged: by a task") == 3
    assert (pool.folder / "buffered").read_text() == "." * (3 if start == "initialize()" else 2)
    assert ("Workers run in their ranks" in job.output) == uses_threads


def test_a_script_that_has_used_the_threads_of_compiled_code_is_not_forked(script):
    job = script(
        3,
        """
        import io, pyarrow.csv
        def rows():
            return len(pyarrow.csv.read_csv(io.BytesIO(b"a\\n1\\n2")))
        assert rows() == 2
        initialize()
        assert Client().submit(rows).result(60) == 2
        """,
    )
    assert_ends_well(job)
    assert "Workers run in their ranks" in job.output


def test_a_worker_has_what_cannot_be_pickled_and_leaves_the_scripts_exit_handlers(pool, script):
    (pool.folder / "input").write_text("abc")
    job = script(
        3,
        """
        from concurrent.futures import ThreadPoolExecutor
        import atexit
        atexit.register(print, "the script ends")
        file = open("input", "rb", buffering=0)
        file.read(1)
        initialize(worker_options={"executor": ThreadPoolExecutor(1)})
        client = Client()
        for _ in range(2):
            assert client.submit(lambda: sys.modules["__main__"].file.read()).result(60) == b"bc"
            client.restart()
        """,
    )
    assert_ends_well(job)
    assert job.output.count("the script ends") == 3


@pytest.mark.slow
def test_resume_compares_what_a_script_imports_and_sets_before_initialize(pool, script):
    (package := pool.folder / "site-packages" / "library").mkdir(parents=True)
    (pool.folder / "config.py").write_text("import time; SCALE = 10**6; STARTED = time.time()")

    def run(version, scale):
        (package / "__init__.py").write_text("from library.inner import VERSION")
        (package / "inner.py").write_text(f"VERSION = {version}")
        job = script(
            3,
            f"""
            sys.path.append(os.path.abspath("site-packages"))
            import config, library
            config.SCALE = {scale}
            initialize(scheduler_file="scheduler.json", resume=True)
            def task():
                print("computes", flush=True)
                return library.VERSION * config.SCALE
            print("answer", Client().submit(task).result(60), "and", flush=True)
            typo
            """,
        )
        job.wait()
        return int(re.search(r"answer (\d+)", job.output)[1]), "computes" in job.output

    runs = [run(1, 1), run(1, 1), run(20, 1), run(20, 3)]
    assert runs == [(1, True), (1, False), (20, True), (60, True)]


@pytest.mark.slow
def test_cache_compares_what_a_module_has_read_before_initialize(pool, script):
    (pool.folder / "config.py").write_text("import json; SCALE = json.load(open('scale.json'))")

    def run(scale):
        (pool.folder / "scale.json").write_text(str(scale))
        job = script(
            3,
            """
            import config
            initialize(scheduler_file="scheduler.json", cache=True)
            def task():
                print("computes", flush=True)
                return config.SCALE
            print("answer", Client().submit(task).result(60), "and", flush=True)
            """,
        )
        job.wait()
        return int(re.search(r"answer (\d+)", job.output)[1]), "computes" in job.output

    assert [run(1), run(1), run(2)] == [(1, True), (1, False), (2, True)]


def test_initialize_takes_an_empty_dashboard_address(script):
    job = script(
        3,
        """
        initialize(dashboard=False, dashboard_address="", local_directory=None)
        assert Client().submit(abs, -1).result() == 1
        """,
    )
    assert_ends_well(job)

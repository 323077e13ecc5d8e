"""Reuse when files change during a run, when tasks use different modules, and what it costs."""

import json
import os
import sys
import textwrap

import pytest
from harness.waiting import wait_until

PRELUDE = """
import json, os, subprocess, sys, time
from distributed import Client

client = Client(scheduler_file="scheduler.json")

def note(name):
    with open("starts", "a") as file: print(name, file=file)
    return 0

def wait_for(path):
    subprocess.run(f"until [ -e {path}-now ]; do sleep 0.05; done", shell=True, timeout=150)
"""
EPILOGUE = """
print("answers", json.dumps(client.gather(futures)), flush=True)
while not os.path.exists("end"): time.sleep(0.05)
raise SystemError("so that its results stay")
"""


@pytest.fixture
def sweep(pool):
    def start(code):
        (pool.folder / "sweep.py").write_text(PRELUDE + textwrap.dedent(code) + EPILOGUE)
        (pool.folder / "starts").write_text("")
        return pool.processes.start("sweep", [sys.executable, "-B", "sweep.py"])

    return start


def finish(pool, script):
    """Return the script's answers, and the tasks that it has started."""
    (pool.folder / "end").touch()
    script.wait()
    answers = json.loads(script.output.partition("answers ")[2].splitlines()[0])
    return answers, sorted((pool.folder / "starts").read_text().split())


def test_inputs_that_are_edited_while_the_script_or_their_tasks_run(pool, sweep):
    code = """
        def read(name, path, is_slow):
            if name == "python": value = int(open(path).read())
            else: value = int(subprocess.check_output(["cat", path]))
            note(name)
            if is_slow: wait_for("go")
            return value
        futures = [client.submit(read, "finished", "a.txt", False)]
        futures[0].result()
        futures += [client.submit(read, n, f"{n}.txt", True) for n in ("python", "program")]
    """
    inputs = [pool.folder / f"{name}.txt" for name in ("a", "python", "program")]
    for path in inputs:
        path.write_text("1")
    coordinator = pool.coordinator("--resume")
    pool.section("one", 1, "--nthreads", "2")
    script = sweep(code)
    wait_until(lambda: len((pool.folder / "starts").read_text().split()) == 3, "all to have read")
    for path in inputs:
        path.write_text("2")
    (pool.folder / "go-now").touch()
    assert finish(pool, script)[0] == [1, 1, 1]
    assert finish(pool, sweep(code)) == ([2, 2, 2], ["finished", "program", "python"])
    assert "program.txt, which changed while it ran" in coordinator.output


def test_an_edited_module_spares_the_tasks_that_do_not_use_it(pool, sweep):
    code = """
        import first, second
        def through_a_name(name): return note(name) + sys.modules[name].value()
        def call(name, function): return note(name) + function()
        futures = [client.submit(call, "second", second.value)]
        futures[0].result()
        futures.append(client.submit(call, "first", first.value))
        futures.append(client.submit(through_a_name, "sec" + "ond"))
    """
    (pool.folder / "first.py").write_text("def value():\n import common\n return common.V")
    (pool.folder / "common.py").write_text("V = 1")
    (pool.folder / "second.py").write_text("def value(): return 10")
    pool.coordinator("--resume")
    pool.section("one", 1, env={"PYTHONDONTWRITEBYTECODE": "1"})
    assert finish(pool, sweep(code))[0] == [10, 1, 10]
    (pool.folder / "second.py").write_text("def value(): return 20")
    assert finish(pool, sweep(code)) == ([20, 1, 20], ["second", "second"])
    (pool.folder / "common.py").write_text("V = 2")
    answers, starts = finish(pool, sweep(code))
    assert (answers, starts.count("first")) == ([20, 2, 20], 1)


def test_siblings_that_write_in_compiled_code_at_the_same_time(pool, sweep):
    code = """
        def task(folder, n):
            import netCDF4
            with netCDF4.Dataset(f"{folder}/{n:03}.nc", "w") as data:
                note(n)
                if n == 0: wait_for("go")
                data.title = "done"
            if n == 2: open("go-now", "w").close()
        futures = client.map(task, ["out"] * 3, range(3))
    """
    (pool.folder / "out").mkdir()
    pool.coordinator("--resume")
    pool.section("one", 3)
    pool.client(3).close()
    assert finish(pool, sweep(code))[1] == ["0", "1", "2"]
    assert finish(pool, sweep(code))[1] == []
    (pool.folder / "out" / "001.nc").write_text("spoilt")
    assert "1" in finish(pool, sweep(code))[1]


@pytest.mark.parametrize("flag", ["--resume", "--no-resume"])
def test_only_a_pool_that_reuses_results_has_hooks_and_they_change_no_behaviour(pool, flag):
    def task():
        import os
        import pickle
        import shutil

        assert pickle.loads(pickle.dumps(os.stat)) is os.stat
        assert {os.stat, os.access} <= os.supports_dir_fd and shutil.rmtree.avoids_symlink_attacks
        assert os.stat(path=".").st_ino == os.stat(os.open(".", os.O_RDONLY)).st_ino
        with pytest.raises(ValueError, match="null"):
            open("a\0b")  # noqa: SIM115
        with pytest.raises(TypeError):
            os.fspath(3)
        return type(os.stat).__name__

    pool.coordinator(flag)
    pool.section("one", 1)
    kind = pool.client(1).submit(task).result(60)
    assert (kind == "builtin_function_or_method") == (flag == "--no-resume")


@pytest.mark.parametrize("removed", ["nothing", "first.txt"])
def test_a_checkpoint_outlasts_later_outputs_but_not_the_loss_of_earlier_ones(pool, sweep, removed):
    code = """
        def task():
            import elastic_mpi
            if not elastic_mpi.restore():
                note("from-the-start")
                with open("first.txt", "w") as file: file.write("before")
                elastic_mpi.checkpoint("half way")
            for name in ("first.txt", "last.txt"):
                with open(name, "w") as file: file.write("after")
            note("waiting")
            wait_for("go")
        futures = [client.submit(task)]
    """
    pool.coordinator("--resume")
    section = pool.section("one", 1)
    script = sweep(code)
    wait_until(lambda: "waiting" in (pool.folder / "starts").read_text(), "the checkpoint")
    script.kill_all()
    section.kill_all()
    (pool.folder / removed).unlink(missing_ok=True)
    (pool.folder / "go-now").touch()
    pool.section("two", 1)
    assert ("from-the-start" in finish(pool, sweep(code))[1]) == (removed != "nothing")


def test_a_package_that_is_upgraded_during_a_task_on_a_disk_whose_clock_is_behind(pool, sweep):
    code = """
        def task():
            import library
            note("imported")
            wait_for("go")
            return library.VERSION
        futures = [client.submit(task)]
    """

    def install(version):
        """As conda does, which links its files, so that only their old dates count."""
        (cached := pool.folder / f"cached{version}").write_text(f"VERSION = {version}")
        os.utime(cached, (1.7e9, 1.7e9))
        (module := site / "library.py").unlink(missing_ok=True)
        module.hardlink_to(cached)

    (site := pool.folder / "site-packages").mkdir()
    env = {"PYTHONPATH": str(site), "PYTHONDONTWRITEBYTECODE": "1"}
    install(1)
    pool.coordinator("--resume")
    section = pool.section("one", 1, env=env)
    script = sweep(code)
    wait_until(lambda: (pool.folder / "starts").read_text(), "the import")
    install(2)
    (pool.folder / "go-now").touch()
    assert finish(pool, script)[0] == [1]
    section.kill_all()
    pool.section("two", 1, env=env)
    assert finish(pool, sweep(code))[0] == [2]


def test_a_restart_in_a_campaign_repeats_only_tasks_whose_files_have_changed(pool):
    code = """
        from distributed import Variable
        Variable("shared").set(1)
        futures = [client.submit(lambda: note("doubtful") + Variable("shared").get())]
        futures.append(client.submit(lambda: note("writer") + open("out.txt", "w").write("x")))
    """
    (pool.folder / "sweep.py").write_text(PRELUDE + textwrap.dedent(code) + EPILOGUE)

    def run(campaign):
        (pool.folder / "starts").write_text("")
        (pool.folder / "out.txt").unlink(missing_ok=True)
        argv = [sys.executable, "sweep.py"]
        return finish(pool, pool.processes.start("sweep", argv, {"ELASTIC_MPI_CAMPAIGN": campaign}))

    pool.coordinator("--resume")
    pool.section("one", 1)
    both = ["doubtful", "writer"]
    assert [run(campaign)[1] for campaign in "aab"] == [both, ["writer"], both]

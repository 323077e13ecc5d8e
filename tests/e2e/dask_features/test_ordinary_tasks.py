"""A task cannot tell that its worker is supervised."""

import atexit
import ctypes
import functools
import gzip
import importlib
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
import types
from pathlib import Path

import cloudpickle
import pytest
from distributed import KilledWorker, WorkerPlugin
from harness.pool import ELASTIC_MPI, mpirun
from harness.waiting import wait_until

cloudpickle.register_pickle_by_value(sys.modules[__name__])


def start(pool, *flags, env=None, ranks=1):
    pool.coordinator(env={"DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES": "0"})
    return pool.section("one", ranks, *flags, env=env), pool.client(ranks)


def leave_output_in_buffers():
    libc = ctypes.CDLL(None)
    libc.fopen.restype = ctypes.c_void_p
    libc.fputs(b"written", ctypes.c_void_p(libc.fopen(b"c.out", b"w")))
    libc.puts(b"printed by C")
    print("printed by Python")
    module = sys.modules["with_open_files"] = types.ModuleType("with_open_files")
    module.files = open("python.out", "w"), gzip.open("zipped.out", "wt")  # noqa: SIM115
    for file in module.files:
        file.write("written")
    slow_copy = "read -r line; sleep 0.1; printf $line > piped.out"
    module.child = subprocess.Popen(["sh", "-c", slow_copy], stdin=subprocess.PIPE)
    module.child.stdin.write(b"written")
    atexit.register(Path("atexit.out").write_text, "written")


class Teardown(WorkerPlugin):
    def __init__(self, seconds):
        self.seconds = seconds

    def teardown(self, worker):
        time.sleep(self.seconds)
        Path("plugin.out").write_text("written")


@pytest.mark.parametrize(
    "ending",
    [
        pytest.param("shutdown", marks=pytest.mark.core),
        "a drain with a task running",
        pytest.param("restart", marks=pytest.mark.slow),
        pytest.param("a slow teardown", marks=pytest.mark.slow),
    ],
)
def test_a_worker_ends_as_python_does(pool, gate, ending):
    section, client = start(pool, "--grace", "0.5s")
    client.register_plugin(Teardown({"a slow teardown": 8, "shutdown": 0}.get(ending, 1.5)))
    client.submit(leave_output_in_buffers).result(60)
    if ending == "restart":
        client.restart()
    elif "drain" in ending:
        running = client.submit(gate.hold, 0)
        gate.wait_for_starts(1)
        assert pool.cli("drain", "one").code == 0
        assert (section.wait(), running.status) == (0, "pending")
    else:
        client.shutdown()
        assert section.wait() == 0
    for name in ("python", "c", "atexit", "plugin"):
        assert (pool.folder / f"{name}.out").read_text() == "written"
    if "drain" not in ending:  # A drain abandons the task, and all its processes with it.
        assert (pool.folder / "piped.out").read_text() == "written"
    assert gzip.decompress((pool.folder / "zipped.out").read_bytes()) == b"written"
    section.wait_for_output("printed by C")
    section.wait_for_output("printed by Python")
    assert "cut off" not in section.output


@pytest.mark.parametrize("stuck", ["atexit handlers", "plugins"])
def test_what_the_job_has_no_time_for_is_named_and_files_are_flushed_all_the_same(pool, stuck):
    def never_returns():
        threading.Event().wait()

    section, client = start(pool, "--grace", "4s")
    client.submit(leave_output_in_buffers).result(60)
    if stuck == "plugins":
        client.register_plugin(Teardown(150))
    else:
        client.submit(lambda: atexit.register(never_returns) and None).result(60)
    os.kill(client.submit(os.getppid).result(60), signal.SIGUSR1)
    assert section.wait() == 0
    report = section.output.partition("was cut off")[2]
    assert (
        stuck in report and ("in teardown" if stuck == "plugins" else "in never_returns") in report
    )
    assert (pool.folder / "python.out").read_text() == "written"


def use_processes(how):
    if how == "joblib":
        import joblib

        return joblib.Parallel(2)(joblib.delayed(abs)(n) for n in (-1, -2)), [-signal.SIGTERM]
    context, codes = multiprocessing.get_context(how), set()
    for _ in range(20 if how == "fork" else 1):
        child = context.Process(target=time.sleep, args=(150,))
        child.start()
        child.terminate()
        child.join()
        codes.add(child.exitcode)
    with context.Pool(2) as children:
        return children.map(abs, (-1, -2)), list(codes)


def signal_a_fork_of_compiled_code():
    libc = ctypes.PyDLL(None)
    if not (child := libc.fork()):  # None of Python's fork hooks runs.
        libc.kill(libc.getpid(), signal.SIGTERM)
        libc._exit(0)
    os.waitpid(child, 0)


def test_a_tasks_processes_and_their_signals_are_its_own(pool):
    from elastic_mpi.section.watch.worker_watch import LONE_SIGTERM_TIMEOUT

    section, client = start(pool)
    worker = client.submit(os.getpid, pure=False).result(60)
    client.submit(signal_a_fork_of_compiled_code).result(60)
    assert client.submit(use_processes, "fork").result(60) == ([1, 2], [-signal.SIGTERM])
    mistaken_by = time.monotonic() + LONE_SIGTERM_TIMEOUT + 0.5
    for how in ("spawn", "forkserver", "joblib"):
        assert client.submit(use_processes, how).result(60) == ([1, 2], [-signal.SIGTERM])
    wait_until(lambda: time.monotonic() > mistaken_by, "the time that a rank gives a SIGTERM")
    assert client.submit(os.getpid, pure=False).result(60) == worker
    client.shutdown()
    assert section.wait() == 0
    assert "died" not in section.output and "cut off" not in section.output


def fork_with_a_table(children_write):
    table, children = bytearray(b"x") * 200_000_000, []
    for _ in range(4):
        if not (child := os.fork()):
            if children_write:
                table[::4096] = bytes(len(table[::4096]))
            time.sleep(150 if children_write else 1)
            os._exit(0)
        children.append(child)
    return [os.waitpid(child, 0)[1] for child in children]


def test_pages_that_a_tasks_children_share_count_once_and_their_own_count_too(pool):
    _, client = start(pool, "--memory-limit", "600MB")
    assert client.submit(fork_with_a_table, False).result(60) == [0] * 4
    error = client.submit(fork_with_a_table, True).exception(60)
    assert isinstance(error, KilledWorker) and "memory limit" in error.__notes__[0]


class OneWay:
    """A value that unpickles to something that cannot be pickled."""

    def __reduce__(self):
        return (lambda: (number for number in ())), ()


def test_a_task_that_the_coordinator_cannot_pickle_again_fails_and_others_go_on(pool):
    _, client = start(pool)
    error = client.submit(repr, OneWay(), pure=False).exception(60)
    assert isinstance(error, TypeError) and "cannot pickle 'generator'" in str(error)
    assert "The coordinator cannot pickle" in error.__notes__[0]
    assert client.submit(abs, -1).result(60) == 1


def test_a_rank_outlives_its_temporary_folder(pool, gate):
    (temporary := pool.folder / "tmp").mkdir()
    pool.coordinator()
    rank = ["env", f"TMPDIR={temporary}", ELASTIC_MPI, *pool.flags, "--no-scheduler"]
    pool.processes.start("section", [*mpirun(1), *rank, "--nthreads", "1"])
    client = pool.client(1)
    shutil.rmtree(temporary)
    error = client.submit(gate.crash, 0, "segfault").exception(60)
    assert isinstance(error, KilledWorker) and "in crash" in error.__notes__[0]
    assert client.submit(abs, -1).result(60) == 1


SURROUNDINGS = """
import errno, os, shutil, time
if os.environ["TROUBLE"] == "slow clean-up":
    shutil.rmtree = lambda *_, **__: time.sleep(150)
else:
    def makedirs(path, *args, real=os.makedirs, **kwargs):
        if os.path.exists("full") and "dask-scratch-space" in str(path):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), path)
        return real(path, *args, **kwargs)
    os.makedirs = makedirs
"""


def in_trouble(pool, trouble):
    (folder := pool.folder / "trouble").mkdir()
    (folder / "sitecustomize.py").write_text(SURROUNDINGS)
    return {"TROUBLE": trouble, "PYTHONPATH": f"{folder}{os.pathsep}{os.environ['PYTHONPATH']}"}


def test_a_crash_is_reported_before_the_clean_up(pool, gate):
    _, client = start(pool, env=in_trouble(pool, "slow clean-up"))
    error = client.submit(gate.crash, 0, "exit").exception(60)
    assert isinstance(error, KilledWorker) and "exit code 7" in error.__notes__[0]


@pytest.mark.slow
def test_a_rank_waits_for_room_on_a_full_disk(pool, gate):
    section, client = start(pool, env=in_trouble(pool, "full disk"))
    (full := pool.folder / "full").touch()
    assert isinstance(client.submit(gate.crash, 0, "exit").exception(60), KilledWorker)
    section.wait_for_output("waits for room on the disk")
    wait_until(lambda: section.output.count("Traceback") > 3, "more tries than a bad set-up gets")
    full.unlink()
    assert client.submit(abs, -1).result(60) == 1


def test_a_log_that_is_not_read_neither_stops_the_rank_nor_loses_a_line(pool, gate):
    def chatter():
        gate.note("chatter")
        for _ in range(5000):
            print("step " * 200, file=sys.stderr)

    pool.coordinator("--lost-after", "2s")
    os.mkfifo(log := pool.folder / "log")
    with open(os.open(log, os.O_RDWR), "rb", buffering=0) as reader:
        rank = [ELASTIC_MPI, *pool.flags, "--no-scheduler", "--nthreads", "1", "--name", "one"]
        pool.processes.start("section", [*mpirun(1), "sh", "-c", 'exec "$@" 2>log', "sh", *rank])
        future = pool.client(1).submit(chatter)
        gate.wait_for_starts(1)
        lost_by = time.monotonic() + 4
        wait_until(lambda: time.monotonic() > lost_by, "twice --lost-after")
        assert (future.status, pool.history().sections["one"].state) == ("pending", "active")
        os.set_blocking(reader.fileno(), False)
        read = bytearray()

        def has_all():
            while data := reader.read(2**20):
                read.extend(data)
            return read.count(b"step ") == 5000 * 200

        wait_until(has_all, "every line")
    assert (future.result(60), len(gate.starts())) == (None, 1)


def test_modules_come_from_the_start_folder_and_a_missing_one_is_named(pool, monkeypatch):
    for place, name in (("", "everywhere"), ("", "not_in_two"), ("script", "only_in_the_script")):
        (pool.folder / place).mkdir(exist_ok=True)
        (pool.folder / place / f"{name}.py").write_text("def value(): return 1")
        monkeypatch.syspath_prepend(pool.folder / place)
    (elsewhere := pool.folder / "elsewhere").mkdir()
    (elsewhere / "everywhere.py").write_text("def value(): return 2")
    coordinator = pool.coordinator()
    pool.section("one", 1)
    rank = [ELASTIC_MPI, *pool.flags, "--no-scheduler", "--name", "two"]
    pool.processes.start("two", [*mpirun(1), *rank], cwd=elsewhere)
    client = pool.client(2)

    def call(module, worker):
        future = client.submit(__import__(module).value, workers=worker, pure=False)
        del sys.modules[module]
        return future

    error = call("not_in_two", "two-0").exception(60)
    assert isinstance(error, ModuleNotFoundError)
    assert all(word in str(error) for word in ("worker", "import not_in_two", "PYTHONPATH"))
    error = call("only_in_the_script", "one-0").exception(60)
    assert all(word in str(error) for word in ("coordinator on", "import only_in_the_script"))

    assert [call("everywhere", worker).result(60) for worker in ("one-0", "two-0")] == [1, 1]
    assert "different versions" not in coordinator.output

    (pool.folder / "unknown_to_the_script.py").write_text("VALUE = 1")
    (elsewhere / "unknown_to_the_script.py").write_text("VALUE = 2")
    with pytest.warns(UserWarning, match="different versions of the module unknown") as warned:
        for worker in ("one-0", "two-0", "two-0"):
            load = functools.partial(importlib.import_module, "unknown_to_the_script")
            client.submit(lambda load: load().VALUE, load, workers=worker, pure=False).result(60)
        wait_until(lambda: warned.list, "the warning")
    assert coordinator.output.count("different versions") == 1

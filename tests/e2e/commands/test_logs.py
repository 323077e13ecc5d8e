"""Tests that `elastic-mpi logs` traces output to its task, and that the job's log still gets it."""

import ctypes
import logging
import multiprocessing
import os
import subprocess
import sys
import tempfile
import threading
import time

import pytest
from distributed import wait
from harness.waiting import wait_until

WAYS = ("print", "stderr", "log", "child", "child's stderr", "unfinished line")
BUFFERED = {"PYTHONUNBUFFERED": ""}
UNTRACED_WAYS = ("system", "printf", "thread", "fork", "bytes")


def say(gate, name):
    gate.hold(name)
    print(name, "print")
    print(name, "stderr", file=sys.stderr)
    logging.getLogger("distributed.mine").warning("%s log", name)
    subprocess.run(["sh", "-c", f'echo {name} child; echo {name} "child\'s stderr" >&2'])
    print(name, "unfinished line", end="")


def say_in_other_ways(name):
    print(name, "first")
    os.system(f"echo {name} system")
    ctypes.CDLL(None).printf(f"{name} printf\n".encode())
    for kind, way in (
        (threading.Thread, "thread"),
        (multiprocessing.get_context("fork").Process, "fork"),
    ):
        other = kind(target=print, args=(name, way))
        other.start()
        other.join()
    print(name, "last")
    sys.stdout.buffer.write(f"{name} bytes \x1b[2J[red]é".encode() + b"\xff\n")


def capture_own_output():
    print("not mine ", end="", flush=True)
    with tempfile.TemporaryFile() as file:
        saved = os.dup(1)
        os.dup2(file.fileno(), 1)
        print("mine", flush=True)
        subprocess.run(["echo", "too"])
        os.dup2(saved, 1)
        os.close(saved)
        file.seek(0)
        return file.read()


def flood(gate):
    for number in range(200_000):
        print("line", number)
    gate.hold_the_gil("flood")


def print_in_pieces(gate, name):
    gate.hold(f"start-{name}")
    for number in range(200):
        print(name, "line", end=" ")
        time.sleep(0.001)
        print(number)
    print(name, "waits...", end="")
    gate.hold(name)


def crash_after_printing():
    print("last words")
    os._exit(3)


@pytest.mark.core
def test_tasks_that_share_a_worker_each_get_their_own_output(pool, gate):
    pool.coordinator()
    section = pool.section("a", 1, "--nthreads", "3", env={"PYTHONUNBUFFERED": "1"})
    client = pool.client(1)
    names = ("ann", "bob", "cy")
    futures = [client.submit(say, gate, name, key=(name, 1)) for name in names]
    gate.wait_for_starts(3)
    gate.open()
    client.gather(futures)
    for name in names:
        wait_until(lambda n=name: f"{n} unfinished" in pool.cli("logs", "a").output, "its output")
        shown = pool.cli("logs", f"('{name}'").output
        assert all(f"{name} {way}" in shown for way in WAYS), shown
        assert not any(f"{other} " in shown for other in set(names) - {name}), shown
        for way in WAYS[:-1]:
            section.wait_for_output(f"{name} {way}")
    client.close()  # Open MPI's mpirun holds an unfinished line back until its rank ends.
    assert pool.cli("stop").code == section.wait() == 0
    assert all(f"{name} {WAYS[-1]}" in section.output for name in names)


def test_unbuffered_lines_stay_whole_and_an_unfinished_one_still_shows(pool, gate):
    pool.coordinator()
    section = pool.section("a", 1, "--nthreads", "2", env={"PYTHONUNBUFFERED": "1"})
    client = pool.client(1)
    names = ("ann", "bob")
    futures = [client.submit(print_in_pieces, gate, name, key=name) for name in names]
    gate.wait_for_starts(2)
    for name in names:
        gate.open(f"start-{name}")
    for name in names:
        wait_until(lambda n=name: f"{n} waits..." in pool.cli("logs", n).output, "its last words")
        section.wait_for_output(f"{name} line 199\n")
        assert all(f"{name} line {number}\n" in section.output for number in range(200))
    assert not any(future.done() for future in futures)


@pytest.mark.core
def test_what_bypasses_python_is_traced_too_and_outlives_the_pool(pool, gate):
    pool.coordinator(env={"DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES": "0"})
    section = pool.section("a", 1, env=BUFFERED)
    client = pool.client(1)
    client.gather([client.submit(say_in_other_ways, f"n{n}", key=f"t{n}") for n in range(10)])
    assert client.submit(capture_own_output).result() == b"mine\ntoo\n"
    wait([client.submit(crash_after_printing, key="crash")], 60)
    quiet = client.submit(abs, 1, key="quiet")
    quiet.result()
    assert "no output of task quiet" in pool.cli("logs", "quiet").output
    client.close()
    assert pool.cli("stop").code == section.wait() == 0

    order = ["first", *UNTRACED_WAYS[:-1], "last", "bytes [red]é\\xff"]
    for n in (0, 5, 9):
        lines = pool.cli("logs", f"t{n}").output.splitlines()
        assert [line for line in lines if line[:3] != "---"] == [f"n{n} {way}" for way in order]
    assert "".join(f"n7 {way}\n" for way in order[:-1]) in section.output
    assert "last words" in pool.cli("logs", "crash").output
    assert "task t3\nn3 first" in pool.cli("logs", "a").output
    assert "10 tasks match" in pool.cli("logs", "t").output
    assert pool.cli("logs", "nothing").code
    [run] = pool.folder.glob("scheduler.json.state/runs/*")
    assert {path.name for path in run.iterdir()} <= {"journal.jsonl", "output.jsonl", "kept"}


def test_of_a_flood_the_start_and_the_end_are_shown_while_the_task_hangs(pool, gate):
    pool.coordinator()
    section = pool.section("a", 1, env=BUFFERED)
    future = pool.client(1).submit(flood, gate)
    gate.wait_for_starts(1)
    shown = pool.cli("logs", future.key, "--lines", "0").output
    assert "\nline 0\n" in shown and "\nline 199999\n" in shown and "characters left out" in shown
    [output] = pool.folder.glob("scheduler.json.state/runs/*/output.jsonl")
    assert output.stat().st_size < 100_000
    section.wait_for_output("line 199999")
    assert section.output.count("line ") == 200_000

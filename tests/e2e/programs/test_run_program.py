"""`run_program` for narrow tasks: what it has of `subprocess.run`, and what warnings do to it."""

import os
import signal
import subprocess
import sys

import dask
import psutil
import pytest
from harness.processes import send
from harness.waiting import TIMEOUT, wait_until

import elastic_mpi
from elastic_mpi.programs import shielding


def outcomes_of(run, folder):
    """Return each call's result or error, in a form that compares."""
    script = folder / "a=b"
    script.write_text('#!/bin/sh\necho "$0" "$@"\n')
    script.chmod(0o755)
    calls = [
        (["printf", "%s|", "a b", "$HOME", "", "--", b"\xff"], {"capture_output": True}),
        (["cat"], {"input": "é", "stdout": subprocess.PIPE, "encoding": "latin-1"}),
        ("echo $0 $X >&2; exit 3", {"shell": True, "env": {"X": "y"}, "capture_output": True}),
        ("echo $0", {"shell": True, "executable": "/bin/bash", "capture_output": True}),
        (["named", "-c", "echo $0"], {"executable": "sh", "capture_output": True}),
        (["./a=b", 7 * "x"], {"cwd": folder, "capture_output": True}),
        (script, {"stdout": subprocess.PIPE}),
        ("yes | head -1", {"shell": True, "capture_output": True}),
        (["sh", "-c", "kill -SEGV $$"], {"start_new_session": True}),
        (["false"], {"check": True}),
        (["sh", "-c", "echo so far; exec sleep 60"], {"timeout": 1, "capture_output": True}),
        (["no-such-program"], {}),
        ([folder], {}),
        (["true"], {"cwd": folder / "nowhere"}),
        (["true"], {"capture_output": True, "stdout": subprocess.DEVNULL}),
    ]
    found = []
    for args, options in calls:
        try:
            found.append(vars(run(args, **options)))
        except (OSError, ValueError, subprocess.SubprocessError) as error:
            found.append((type(error), getattr(error, "output", None)))
    return found


def without_env():
    shielding._env = lambda: None


def test_it_gives_what_subprocess_run_gives_in_a_pool_and_outside(pool):
    expected = outcomes_of(subprocess.run, pool.folder)
    assert outcomes_of(elastic_mpi.run_program, pool.folder) == expected
    pool.section("one", 2, leads=True)
    client = pool.client(workers=1)
    for prepare in (dict, without_env):
        client.run(prepare)
        future = client.submit(outcomes_of, elastic_mpi.run_program, pool.folder, pure=False)
        assert future.result(TIMEOUT) == expected


@pytest.mark.core
def test_shielded_programs_outlive_a_warning_to_every_process_and_one_may_ask_to_hear_it(
    pool, gate, programs
):
    pool.coordinator()
    section = pool.section("old", 3)
    client = pool.client(workers=3)
    client.run(without_env, workers=list(client.nthreads())[:1])
    futures = [programs.submit(client, name, shield=True) for name in "ab"]
    futures.append(programs.submit(client, "saver", "saves", warning_signal="USR1", shield=True))
    first = programs.wait_for_starts(3)
    ranks = set(client.run(os.getppid).values())
    workers = set(client.run(os.getpid).values())
    for pid in [pid for start in first for pid in start["pids"]] + [*workers, *ranks]:
        os.kill(pid, signal.SIGTERM)

    programs.wait_for_end(programs.starts("saver"))
    assert (gate.folder / "saved-saver-0").exists()
    pool.section("new", 1)
    programs.wait_for_starts(2, "saver")
    gate.open()
    assert client.gather(futures) == [(0, f"{name} on 1") for name in ("a", "b", "saver")]
    assert len(programs.starts()) == 4 and section.wait() == 0
    assert pool.history().totals.attempts == {"cancelled": 1}


def test_a_programs_own_sigterm_works_and_a_released_tasks_program_is_ended(pool, programs):
    pool.section("one", 2, leads=True)
    client = pool.client(workers=1)
    worker = client.run(os.getpid)
    for shell in ("sh", "bash"):
        argv = [shell, "-c", "timeout 0.1 sleep 100; sleep 0; echo went on"]
        done = client.submit(
            elastic_mpi.run_program, argv, capture_output=True, shield=True
        ).result(TIMEOUT)
        assert done.stdout == b"went on\n"
    argv = ["sh", "-c", "sleep 100 & kill $!; wait $!"]
    done = client.submit(elastic_mpi.run_program, argv).result(TIMEOUT)
    assert done.returncode == 128 + signal.SIGTERM

    future = programs.submit(client, "unwanted", "daemon")
    starts = programs.wait_for_starts(1)
    future.cancel()
    programs.wait_for_end(starts)
    assert client.submit(abs, -1).result(TIMEOUT) == 1 and client.run(os.getpid) == worker


def signals_of(run):
    """Return the masks of the blocked and the ignored signals, from SIGHUP to SIGTERM."""
    shown = run(["grep", "^Sig[BI]", "/proc/self/status"], capture_output=True).stdout
    return [int(mask, 16) % 2**signal.SIGTERM for mask in shown.split()[1::2]]


def test_a_program_has_the_signals_that_a_shell_would_give_it(pool):
    pool.section("one", 2, leads=True)
    client = pool.client(workers=1)
    for run in (subprocess.run, elastic_mpi.run_program):
        assert client.submit(signals_of, run).result(TIMEOUT) == [0, 0]


# It takes any warning for an order to stop, and calls that a success.
STOPS_CLEANLY = """
import os, signal, sys, time
for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
    signal.signal(number, lambda *_: (print("early", flush=True), os._exit(0)))
signal.pthread_sigmask(signal.SIG_SETMASK, ())
is_first = not os.path.exists("began")
open("began", "w").close()
time.sleep(100 * is_first)
print("whole")
"""


@pytest.mark.parametrize(
    ("number", "options", "flags"),
    [
        (signal.SIGTERM, {}, []),
        (signal.SIGUSR1, {}, []),
        (signal.SIGUSR2, {}, ["--no-nanny"]),
        (signal.SIGUSR1, {"shield": True}, []),
        (None, {"warning_signal": "USR1"}, []),
    ],
)
def test_a_program_that_a_warning_may_have_cut_short_runs_again(pool, number, options, flags):
    pool.coordinator()
    section, client = pool.section("old", 1, *flags), pool.client(workers=1)
    [worker] = map(psutil.Process, client.run(os.getpid).values())
    argv = [sys.executable, "-c", STOPS_CLEANLY]
    future = client.submit(elastic_mpi.run_program, argv, capture_output=True, **options)
    wait_until((pool.folder / "began").exists, "the program")
    if number:
        rank = worker if flags else worker.parent()
        send([*reversed(rank.children(recursive=True)), rank], number)
    else:
        assert pool.cli("drain", "old").code == 0
    assert section.wait() == 0
    pool.section("new", 1)
    assert future.result(TIMEOUT).stdout == b"whole\n"


@pytest.mark.parametrize("run", [elastic_mpi.run_program, subprocess.run])
def test_a_daemon_ends_with_its_task_and_that_of_a_neighbour_goes_on(pool, gate, programs, run):
    def start_a_daemon(name):
        run(["sh", "-c", '(setsid "$@" &); sleep 100', "sh", *programs.argv(name)])

    pool.section("one", 2, "--nthreads", "2", leads=True)
    client = pool.client(workers=1)
    with dask.annotate(timeout="3s"):
        ended = client.submit(start_a_daemon, "ended")
    programs.wait_for_starts(1)
    assert pool.cli("tasks").code == 0  # This makes the two differ in age.
    _neighbour = client.submit(start_a_daemon, "neighbour")
    programs.wait_for_starts(2)
    assert isinstance(ended.exception(TIMEOUT), TimeoutError)
    programs.wait_for_end(programs.starts("ended"))
    assert programs.living(programs.starts("neighbour"))


def test_a_retry_begins_only_when_the_attempt_that_timed_out_is_dead(pool, gate):
    def task():
        starts = gate.starts(gate.note("task"))
        if len(starts) == 1:
            gate.hold("never")
        return psutil.pid_exists(starts[0].pid)

    pool.section("one", 3, leads=True)
    with dask.annotate(timeout="1s", retries=1):
        assert pool.client(workers=2).submit(task).result(TIMEOUT) is False


def test_a_program_dies_with_its_rank(pool, programs):
    pool.coordinator()
    pool.section("one", 1)
    client = pool.client(workers=1)
    [rank] = client.run(os.getppid).values()
    _future = programs.submit(client, "left")
    starts = programs.wait_for_starts(1)
    os.kill(rank, signal.SIGKILL)
    programs.wait_for_end(starts)

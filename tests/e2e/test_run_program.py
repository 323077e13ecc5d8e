"""`run_program` for narrow tasks: what it has of `subprocess.run`, and what warnings do to it."""

import os
import signal
import subprocess

import pytest
from harness.waiting import PATIENCE

import elastic_mpi
from elastic_mpi.programs import shielding


def outcomes_of(run, folder):
    """Each call's result or error, in a form that compares."""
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
        assert future.result(PATIENCE) == expected


@pytest.mark.core
def test_programs_outlive_a_warning_to_every_process_and_one_may_ask_to_hear_it(
    pool, gate, programs
):
    pool.coordinator()
    section = pool.section("old", 3)
    client = pool.client(workers=3)
    client.run(without_env, workers=list(client.nthreads())[:1])
    futures = [programs.submit(client, name) for name in "ab"]
    futures.append(programs.submit(client, "saver", "saves", warning_signal="USR1"))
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
        done = client.submit(elastic_mpi.run_program, argv, capture_output=True).result(PATIENCE)
        assert done.stdout == b"went on\n"
    argv = ["sh", "-c", "sleep 100 & kill $!; wait $!"]
    done = client.submit(elastic_mpi.run_program, argv, shield=False).result(PATIENCE)
    assert done.returncode == 128 + signal.SIGTERM

    future = programs.submit(client, "unwanted", "daemon")
    starts = programs.wait_for_starts(1)
    future.cancel()
    programs.wait_for_end(starts)
    assert client.submit(abs, -1).result(PATIENCE) == 1 and client.run(os.getpid) == worker


def test_a_program_dies_with_its_rank(pool, programs):
    pool.coordinator()
    pool.section("one", 1)
    client = pool.client(workers=1)
    [rank] = client.run(os.getppid).values()
    _future = programs.submit(client, "left")
    starts = programs.wait_for_starts(1)
    os.kill(rank, signal.SIGKILL)
    programs.wait_for_end(starts)


def notes_after(run):
    from elastic_mpi.engine.worker import subprocesses

    before = subprocesses.tally()
    run(["true"])
    return subprocesses.ended_since(before)


def test_only_a_bare_subprocess_has_its_tasks_outcome_held(pool):
    pool.section("one", 2, leads=True)
    client = pool.client(workers=1)
    assert client.submit(notes_after, elastic_mpi.run_program).result(PATIENCE) is None
    assert client.submit(notes_after, subprocess.run).result(PATIENCE) is False

"""Tests `elastic-mpi map`, on a pool of its own and on one that is live."""

import csv
import json
import os
import signal
import time
from collections import Counter

import pytest
from harness.pool import ELASTIC_MPI
from harness.waiting import wait_until

from elastic_mpi.transport.epochs import Epochs


def start(pool, *arguments, env=None):
    argv = [ELASTIC_MPI, "map", "--no-dashboard", "--dashboard-address", "127.0.0.1:0", *arguments]
    return pool.processes.start("map", argv, env)


def table(pool):
    with open(pool.folder / "results" / "results.csv", newline="") as file:
        return list(csv.DictReader(file))


def write(pool, name, text):
    (pool.folder / name).write_text(text)
    (pool.folder / name).chmod(0o755)


MODEL = """#!/bin/sh
echo "$1" >> ran
printf %s "$2" > "$3/value"; cat "$3/in.cfg"; echo "about $1" >&2
case $1 in
    flaky) test -e tried || { touch tried "$3/half"; exit 1; } ;;
    bad) test -e mended || exit 4 ;;
    crash) test -e mended || kill -SEGV $$ ;;
    slow) test -e mended || sleep 100 ;;
esac
"""


@pytest.mark.core
def test_rows_run_on_a_pool_of_its_own_and_only_the_failed_ones_run_again(pool):
    nasty = "$(touch owned); `x` * {row} 'é"
    names = ["good", "flaky", "bad", "crash", "slow"]
    write(pool, "cases.csv", "name,value\n" + "".join(f"{name},{nasty}\n" for name in names))
    write(pool, "in.cfg", "{ name {name}; }")
    write(pool, "model", MODEL)
    flags = ["cases.csv", "--template", "in.cfg", "--retries", "1", "--task-timeout", "1s"]
    line = [*flags, "--", "./model", "{name}", "{value}", "{dir}"]

    first = start(pool, *line, env={"LC_ALL": "C", "PYTHONUTF8": "0"})
    assert first.wait() == 1
    facts = ("name", "state", "exit_code", "signal", "attempts")
    assert [tuple(row[fact] for fact in facts) for row in table(pool)] == [
        ("good", "succeeded", "0", "", "1"),
        ("flaky", "succeeded", "0", "", "2"),
        ("bad", "failed", "4", "", "2"),
        ("crash", "failed", "", "SIGSEGV", "2"),
        ("slow", "timeout", "", "SIGKILL", "2"),
    ]
    assert "Row 3 failed: exit code 4. See results/3/stderr. It ends: about bad" in first.output
    files = {path.name: path.read_text() for path in (pool.folder / "results" / "2").iterdir()}
    filled = "{ name flaky; }"
    assert files == {"in.cfg": filled, "stdout": filled, "stderr": "about flaky\n", "value": nasty}

    (pool.folder / "mended").touch()
    (pool.folder / "ran").unlink()
    second = start(pool, *line)
    assert second.wait() == 0 and "2 done already, 3 to run (3 failed before)" in second.output
    third = start(pool, *line)
    assert third.wait() == 0 and "The pool" not in third.output
    assert sorted((pool.folder / "ran").read_text().split()) == ["bad", "crash", "slow"]


WATCHED_DISK = """
import errno, json, os

def fsync(descriptor, real=os.fsync):
    path = os.readlink(f"/proc/self/fd/{descriptor}")
    if path.endswith("/unlucky"):
        raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))
    content = sorted(os.listdir(path)) if os.path.isdir(path) else os.fstat(descriptor).st_size
    real(descriptor)
    with open(os.environ["SYNCS"], "a") as log:
        log.write(json.dumps([os.fstat(descriptor).st_ino, content]) + "\\n")

os.fsync = fsync
"""


def test_a_row_succeeds_only_if_all_of_its_files_have_reached_the_disk(pool):
    (pool.folder / "site").mkdir()
    write(pool, "site/sitecustomize.py", WATCHED_DISK)
    env = {"PYTHONPATH": str(pool.folder / "site"), "SYNCS": str(pool.folder / "syncs")}
    script = "mkdir -p a/b; echo {x} | tee a/b/{x} /dev/stderr; mkfifo pipe; ln -s nowhere link"
    line = ["--grid", "x=one,unlucky,three", "--in-row-dir", "--", "sh", "-c", script]
    sweep = start(pool, *line, env=env)
    assert sweep.wait() == 1
    assert [row["state"] for row in table(pool)] == ["succeeded", "failed", "succeeded"]
    results = pool.folder / "results"
    assert "Disk quota exceeded" in (results / "2" / "stderr").read_text()

    synced = dict(map(json.loads, (pool.folder / "syncs").read_text().splitlines()))
    own = [results, results / "results.csv", *results.glob(".elastic-mpi/journal*")]
    for path in (*own, *results.glob("[13]"), *results.glob("[13]/**/*")):
        if path.name not in ("pipe", "link"):
            content = sorted(os.listdir(path)) if path.is_dir() else path.stat().st_size
            assert synced.get(path.stat().st_ino) == content, path


def test_a_long_sweep_has_its_later_rows_in_groups(pool):
    write(pool, "rows.txt", "".join(f"{number}\n" for number in range(1, 4101)))
    line = ["rows.txt", "--", "sh", "-c", 'echo "$1" > "$1/was_in"; echo $0', "{}", "{dir}"]
    plan = start(pool, "--dry-run", *line)
    assert plan.wait() == 0
    results = pool.folder / "results"
    assert f"4100 {results}/rows-4000-4999/4100\n" in plan.output

    sweep = start(pool, *line)
    assert sweep.wait(150) == 0
    assert "Rows from 4,000 on are in groups, such as results/rows-4000-4999/4000" in sweep.output
    rows = table(pool)
    assert [row["dir"] for row in rows[3998:4000]] == ["3999", "rows-4000-4999/4000"]
    assert all((results / row["dir"] / "stdout").read_text() == f"{row['row']}\n" for row in rows)
    were_in = Counter(os.path.dirname(file.read_text()) for file in results.rglob("was_in"))
    assert max(were_in.values()) < 1000 and not list(results.glob(".elastic-mpi/running-*"))
    again = start(pool, *line)
    assert again.wait() == 0 and "4,100 done already" in again.output


@pytest.mark.parametrize("clock_error", [0, -3600])
def test_a_sweep_that_starts_during_a_takeover_leaves_the_pool_to_its_standby(pool, clock_error):
    first, section = pool.coordinator(), pool.standby("a")
    wait_until(
        lambda: Epochs(pool.scheduler_file).lease(1).preferred_standby, "the standby to be known"
    )
    section.signal_all(signal.SIGSTOP)
    first.kill_all()
    for lease in Epochs(pool.scheduler_file).folder.glob("*.lease"):
        os.utime(lease, (time.time() + clock_error,) * 2)
    sweep = start(pool, "--grid", "n=1", "--", "echo", "{n}")
    sweep.wait_for_output("Waiting for a standby")
    section.signal_all(signal.SIGCONT)
    assert sweep.wait() == 0
    assert "Using the pool of" in sweep.output
    assert pool.contact().pid in [process.pid for process in section.family()]


def test_it_outlives_a_section_and_its_own_kill_on_a_live_pool(pool, gate, programs):
    pool.coordinator()
    section = pool.section("a", 2)
    write(pool, "names.txt", "early\nx\ny\n")
    line = ["names.txt", "--", *programs.argv("{}")]
    gate.open("early")
    first = start(pool, *line)
    interrupted = programs.wait_for_starts(3)
    wait_until(lambda: table(pool)[0]["state"] == "succeeded", "the first row")
    assert [row["state"] for row in table(pool)[1:]] == ["pending"] * 2
    section.kill_all()
    pool.section("b", 2)
    programs.wait_for_starts(len(interrupted) + 2)
    gate.open("x")
    wait_until(lambda: table(pool)[1]["state"] == "succeeded", "the second row")
    first.signal(signal.SIGKILL)
    programs.wait_for_end(programs.starts("y"))

    second = start(pool, *line)
    programs.wait_for_starts(3, "y")
    second.signal(signal.SIGINT)
    assert second.wait() == 130 and "2 of 3 rows succeeded, 1 did not finish" in second.output
    gate.open()
    assert start(pool, *line).wait() == 0
    assert [row["attempts"] for row in table(pool)] == ["1", "2", "1"]
    assert (pool.folder / "results" / "3" / "stdout").read_text() == "y on 1\n"
    assert len(programs.starts("early")) == 1 and pool.history().pool.ended_at is None


SAVER = """#!/bin/sh
test -e "$1/saved" && exec echo went on
trap 'touch "$1/saved"; exit 75' USR1
touch ../../../../began
while :; do sleep 0.1; done
"""


def test_a_warned_program_goes_on_from_its_checkpoint_and_a_stopped_pool_is_an_error(pool):
    pool.coordinator()
    section = pool.section("a", 1)
    write(pool, "saver", SAVER)
    line = ["--warning-signal", "USR1", "--in-row-dir", "--", "./saver", "{checkpoints}", "{n}"]
    sweep = start(pool, "--grid", "n=1", *line)
    wait_until((pool.folder / "began").exists, "the program")
    section.signal(signal.SIGUSR1)
    pool.section("b", 1)
    assert sweep.wait() == 0
    assert (pool.folder / "results" / "1" / "stdout").read_text() == "went on\n"
    assert not list(pool.folder.glob("results/**/saved"))

    (pool.folder / "began").unlink()
    sweep = start(pool, "--grid", "n=1,2", *line)
    wait_until((pool.folder / "began").exists, "the program")
    assert pool.cli("stop").code == 0
    assert sweep.wait() == 2 and "The pool has ended" in sweep.output
    assert [row["state"] for row in table(pool)] == ["succeeded", "pending"]


def test_quick_rows_share_tasks_and_each_keeps_its_own_outcome_and_retries(pool):
    write(pool, "rows.txt", "".join(f"{number}\n" for number in range(1, 401)))
    script = "echo $0; test $0 != 200 || sleep 0.5; test $(($0 % 100)) != 50"
    assert start(pool, "rows.txt", "--retries", "2", "--", "sh", "-c", script, "{}").wait() == 1
    for number, row in enumerate(table(pool), 1):
        expected = ("failed", "3") if number % 100 == 50 else ("succeeded", "1")
        assert (row["state"], row["attempts"]) == expected
        assert (pool.folder / "results" / str(number) / "stdout").read_text() == f"{number}\n"
    assert number == 400


@pytest.mark.core
def test_rows_can_be_mpi_jobs_with_gpus(pool, gate, programs):
    gate.open()
    line = ["--grid", "n=a,b", "--gpus-per-worker", "1", "--", *programs.argv("{n}", "mpi")]
    shape = ["--sections", "2", "--ranks", "2", "--task-ranks"]
    gpus = {"CUDA_VISIBLE_DEVICES": "0,1,2,3"}
    assert start(pool, *shape, "2", *line, env=gpus).wait() == 0
    for name in "ab":
        devices = sorted(each["CUDA_VISIBLE_DEVICES"] for each in programs.starts(name))
        assert devices in (["0", "1"], ["2", "3"])
    too_wide = start(pool, *shape, "3", *line, env=gpus)
    assert too_wide.wait() == 2 and "wider than a section" in too_wide.output

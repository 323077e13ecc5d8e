"""Tests that a real pool explains its deaths: in the error, the views, Python and the metrics."""

import ctypes
import json
import os
import pickle
import re
import signal
import subprocess
import sys
import time
import traceback
import urllib.request
from pathlib import Path

import pytest
from distributed import KilledWorker
from harness.pool import ELASTIC_MPI
from harness.waiting import TIMEOUT, wait_until

import elastic_mpi
from elastic_mpi.engine.scheduler.commands import metrics as metrics_module

ONE_STRIKE = {"DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES": "0"}
NASTY = "<b>[red]x[/red]</b>"


def simulate(mesh, *, label, cured):
    if mesh == 3 and not cured.exists():
        print("the mesh is \x1b[31mdegenerate", file=sys.stderr)
        subprocess.run(["sh", "-c", "echo the solver gave up >&2"])
        solve_in_c()
    return mesh


def solve_in_c():
    ctypes.string_at(0)


def die(how):
    if how == "exit":
        os._exit(7)
    if how == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    hoard = b"x" * 500 * 10**6
    time.sleep(TIMEOUT)
    return len(hoard)


def run_until(cue, started):
    started.touch()
    wait_until(cue.exists, "the cue")


def printed(future):
    """Return the error as an uncaught `future.result()` prints it."""
    with pytest.raises(KilledWorker) as caught:
        future.result(timeout=TIMEOUT)
    return "".join(traceback.format_exception(caught.value))


def status(pool):
    return json.loads(pool.cli("status", "--json").output)


def history_once(pool, condition, what):
    def reached():
        history = elastic_mpi.read_history(pool.scheduler_file)
        return history if condition(history) else None

    return wait_until(reached, what)


def fetch(url):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(url, timeout=TIMEOUT) as response:
        return response.read().decode()


def test_the_error_is_the_diagnosis_and_a_retry_starts_afresh(pool, tmp_path):
    section = pool.section("physics", 2, env={"PBS_JOBID": "4711.pbs"})
    pool.coordinator()
    client = pool.client(workers=2)
    cured = tmp_path / "cured"
    futures = client.map(simulate, range(6), label=NASTY, cured=cured)
    guilty = futures.pop(3)

    text = printed(guilty)

    assert f"simulate(3, label='{NASTY}', cured=Path(" in text
    attempt = (
        r"\d\. section physics, rank [01], host \S+, job 4711.pbs: crashed after [\d.]+ s: SIGSEGV"
    )
    assert len(re.findall(attempt, text)) == 4
    frames = r"\s+File .* in string_at\s+File .* in solve_in_c\s+File .* in simulate\s+\(most"
    assert re.search(f"Python stack at the crash:{frames}", text)
    assert re.search(r"of stderr:.*the mesh is degenerate\s+the solver gave up", text, re.S)
    assert f"Log: {section.log}" in text
    assert "future.retry()" in text
    assert b"elastic_mpi." not in pickle.dumps(guilty.exception())  # Any client can load it.
    assert client.gather(futures) == [0, 1, 2, 4, 5]

    assert re.search(rf"{guilty.key} +simulate\(3.*SIGSEGV", pool.cli("explain").output)
    story = pool.cli("explain", guilty.key[:14]).output
    assert story.count("verdict: crashed") == 4
    for evidence in (NASTY, "solve_in_c", "the solver gave up", "job 4711.pbs", "What to try"):
        assert evidence in story
    assert "\x1b" not in text + story

    guilty.retry()
    assert len(re.findall(attempt, printed(guilty))) == 4
    cured.touch()
    guilty.retry()
    assert guilty.result(timeout=TIMEOUT) == 3
    wait_until(lambda: "No task or section has failed" in pool.cli("explain").output, "no failure")


def test_each_kind_of_death_is_put_in_words(pool):
    pool.section("physics", 1, "--memory-limit", "400MB")
    pool.coordinator(env=ONE_STRIKE)
    client = pool.client(workers=1)

    assert re.search(r"exit code 7.*os\._exit", printed(client.submit(die, "exit")), re.S)
    assert re.search(r"SIGKILL.*kernel.*dmesg", printed(client.submit(die, "kill")), re.S)
    hoarder = printed(client.submit(die, "hoard"))
    assert re.search(r"memory limit: a peak of \d+ MB, where --memory-limit is 400 MB", hoarder)
    assert re.search(r"Python stack at the crash:\s+File .* in die\n", hoarder)
    assert "Give each worker more memory" in hoarder


@pytest.mark.parametrize("ending", ["ended", "crashed"])
def test_the_views_show_the_cost_of_churn_live_and_afterwards(pool, tmp_path, ending):
    doomed = pool.section("doomed", 1, "--walltime", "2h")
    coordinator = pool.coordinator()
    client = pool.client(workers=1)
    watch = [ELASTIC_MPI, "status", "--scheduler-file", pool.scheduler_file, "--watch", "--json"]
    watcher = pool.processes.start("watcher", watch)
    quick = client.map(time.sleep, [0.1, 0.2, 0.3])
    client.gather(quick)
    cue, started = tmp_path / "cue", tmp_path / "started"
    long = client.submit(run_until, cue, started, key="long-task")
    wait_until(started.exists, "the long task")
    history_once(pool, lambda h: h["tasks"]["running"] == 1, "the task to count as running")
    watcher.wait_for_output('"state": "active"')
    (entry,) = status(pool)["sections"]
    assert (entry["name"], entry["state"], entry["workers"]) == ("doomed", "active", 1)
    assert 7000 < entry["time_left"] < 7200

    doomed.kill_all()
    cue.touch()
    pool.section("relief", 1)
    long.result(timeout=TIMEOUT)
    live = history_once(
        pool, lambda h: h["tasks"]["finished"] == h["kept"]["results"] == 4, "the totals"
    )
    assert live["pool"]["state"] == "running"
    if ending == "ended":
        assert pool.cli("stop").code == 0
    else:
        (journal,) = tmp_path.glob("*.state/runs/*/journal.jsonl")
        wait_until(lambda: '"finished":4' in journal.read_text(), "the journal")
        coordinator.kill_all()
    assert watcher.wait() == 0
    assert json.loads(watcher.output.splitlines()[-1])["pool"]["state"] == ending

    for seen in (live, status(pool)):
        first, second = seen["sections"]
        assert (first["state"], first["tasks_done"], first["tasks_interrupted"]) == ("lost", 3, 1)
        assert (second["name"], second["tasks_done"]) == ("relief", 1)
        assert seen["compute"]["lost"] == first["compute"]["lost"] > 0
        assert seen["compute"]["useful"] >= 0.6
    screen = pool.cli("status").output
    assert screen.startswith(f"Pool {ending}")
    assert "of compute lost in 1 interrupted attempt" in screen
    story = pool.cli("explain", "long").output
    assert re.search("lost with its section.*doomed.*finished.*relief", story, re.S)
    assert "task long-task was lost" in pool.cli("explain", "doomed").output
    assert pool.cli("report").code == 0
    page = (tmp_path / "elastic-mpi-report.html").read_text()
    assert page.count('class="lane"') == 2
    assert '<path class="lost"' in page


def test_a_suspended_coordinator_does_not_hang_status(pool):
    coordinator = pool.coordinator()
    wait_until(lambda: list(pool.folder.glob("*.state/runs/*/journal.jsonl")), "the journal")
    coordinator.signal(signal.SIGSTOP)
    assert status(pool)["pool"]["state"] == "unreachable"


def test_a_section_whose_workers_cannot_start_shows_as_failed_with_the_reason(pool):
    Path(pool.folder / "setup.py").write_text("raise OSError('no licence for the solver')\n")
    section = pool.section("broken", 2, "--preload", "setup.py")
    pool.coordinator()

    assert section.wait() != 0

    history_once(pool, lambda h: h["section_counts"]["failed"] == 1, "the section to fail")
    assert re.search("broken +failed .*no licence for the solver", pool.cli("status").output)
    assert "no licence for the solver" in pool.cli("explain").output


def test_the_dashboard_works_and_its_metrics_gain_the_pool(pool):
    section = pool.section("physics", 1)
    pool.coordinator("--dashboard", env=ONE_STRIKE)
    client = pool.client(workers=1)
    printed(client.submit(die, "exit"))
    finished = client.submit(abs, -1)
    assert finished.result() == 1
    link = status(pool)["pool"]["dashboard"]
    assert link.startswith("http://127.0.0.1:")
    root = link.removesuffix("/status")

    for page in ("status", "workers"):
        assert "Bokeh" in fetch(f"{root}/{page}")
    assert "physics-0" in fetch(f"{root}/info/main/workers.html")
    done = 'elastic_mpi_tasks_total{outcome="finished"} 1.0'
    wait_until(lambda: done in fetch(f"{root}/metrics"), "the totals")
    metrics = fetch(f"{root}/metrics")
    assert "dask_scheduler_workers" in metrics
    assert 'elastic_mpi_sections{state="active"} 1.0' in metrics
    assert 'elastic_mpi_attempts_total{verdict="crashed"} 1.0' in metrics
    served = set(re.findall(r"^elastic_mpi_\w+", metrics, re.M))
    assert served == set(re.findall(r"elastic_mpi_\w+", metrics_module.__doc__))

    section.kill_all()
    pool.wait_for_state("physics", "lost")
    assert "keeper" in fetch(f"{root}/info/task/{finished.key}.html")

"""With --resume, a script that fails leaves its results and one that succeeds does not."""

import signal
import sys

import pytest
from harness.pool import ELASTIC_MPI, mpirun
from harness.waiting import wait_until

SWEEP = """
import os, sys, time
from distributed import Client
from harness.tasks import Gate

def sweep(client):
    gate = Gate("gate")
    client.gather(client.map(gate.note, range(3), client.map(gate.note, range(3, 6))))
    client.gather(client.submit(gate.big, 6, 10**6))  # and all are dropped

def end():
    if sys.argv[1] == "wait":
        print("waiting", flush=True)
        time.sleep(150)
    exec(sys.argv[1], globals())
"""
TASKS = 7
BODIES = {
    "closed": "with Client(scheduler_file='scheduler.json') as client:\n    sweep(client)\nend()",
    "open": "sweep(client := Client(scheduler_file='scheduler.json'))\nend()",
    "shut down": "sweep(c := Client(scheduler_file='scheduler.json'))\nc.shutdown()\nend()",
    "bare": "sweep(client := Client())\nend()",
    "initialize": "import elastic_mpi\nelastic_mpi.initialize(**POOL)\nsweep(Client())\nend()",
    "execute": "import elastic_mpi\nelastic_mpi.execute(lambda: (sweep(Client()), end()), **POOL)",
    "cluster": (
        "from elastic_mpi import ElasticCluster\n"
        "with ElasticCluster(sections=1, ranks=1, **POOL) as cluster, Client(cluster) as client:\n"
        "    sweep(client)\nend()"
    ),
}
POOL = """
POOL = dict(scheduler_file="scheduler.json", resume=True, interface="lo", dashboard=False,
            dashboard_address="127.0.0.1:0")
"""
LEFT = f"Left {TASKS} results (1 MB) for the next run with --resume"
slow = pytest.mark.slow


@pytest.fixture
def sweep(pool, gate):
    def run(body, ending, *launcher, number=None):
        """Returns the script, with the number of tasks that it had `computed`."""
        (pool.folder / "sweep.py").write_text(SWEEP + POOL + BODIES[body])
        before = len(gate.starts())
        script = pool.processes.start(
            "sweep", [*(launcher or [sys.executable]), "sweep.py", ending]
        )
        if number:
            script.wait_for_output("waiting")
            script.signal(number)
        script.code, script.computed = script.wait(), len(gate.starts()) - before
        return script

    return run


def on_disk(pool):
    return list(pool.folder.glob("scheduler.json.state/runs/*/kept/*"))


def start(pool, *flags):
    coordinator = pool.coordinator("--resume", *flags)
    pool.section(f"section{len(pool.processes.started)}", 1)
    return coordinator


@pytest.mark.parametrize(
    ("body", "ending", "number"),
    [
        pytest.param("closed", "typo", None, marks=pytest.mark.core),
        pytest.param("open", "typo", None, marks=slow),
        ("open", "wait", signal.SIGINT),
        pytest.param("open", "wait", signal.SIGKILL, marks=slow),
        ("closed", "wait", signal.SIGKILL),
    ],
)
def test_a_failure_leaves_even_what_was_dropped_and_a_success_nothing(
    pool, sweep, body, ending, number
):
    start(pool)
    failed = sweep(body, ending, number=number)
    assert (failed.computed, LEFT in failed.output) == (TASKS, number != signal.SIGKILL)
    mended = sweep(body, "(f := client.submit(abs, 1)).result()" if body == "open" else "pass")
    assert (mended.code, mended.computed, mended.output) == (0, 0, "")
    wait_until(lambda: not on_disk(pool), "its results to go")
    assert sweep(body, "pass").computed == TASKS


def test_a_script_that_shuts_its_pool_down_and_fails_afterwards(pool, sweep):
    for ending, computed in (("typo", TASKS), ("pass", 0)):
        coordinator = start(pool)
        script = sweep("shut down", ending)
        assert (coordinator.wait(), script.computed) == (0, computed)
        assert (LEFT in script.output, bool(on_disk(pool))) == (ending == "typo",) * 2
    assert "ended" in pool.cli("status").output


@pytest.mark.parametrize(
    ("body", "failure"),
    [
        ("bare", "sys.exit(3)"),
        ("initialize", "typo"),
        pytest.param("execute", "typo", marks=slow),
        pytest.param("cluster", "typo", marks=slow),
    ],
)
def test_a_script_that_brings_its_own_pool(pool, sweep, body, failure):
    run = [ELASTIC_MPI, "run", *pool.flags, "--resume", "--sections", "1", "--ranks", "1"]
    launcher = {
        "bare": [*run, "--no-dashboard", "--dashboard-address", "127.0.0.1:0"],
        "cluster": [sys.executable],
    }.get(body, [*mpirun(3), sys.executable])
    failed = sweep(body, failure, *launcher)
    assert (failed.code != 0, failed.computed, LEFT in failed.output) == (True, TASKS, True)
    mended = sweep(body, "pass", *launcher)
    assert (mended.code, mended.computed, on_disk(pool)) == (0, 0, [])


def test_the_log_counts_what_a_killed_script_found_and_not_what_it_left(pool, sweep):
    coordinator = start(pool)
    holding = "f = client.submit(abs, -{}); f.result(); os._exit(1)"
    sweep("open", holding.format(1))
    sweep("open", holding.format(2))
    coordinator.wait_for_output(
        f"Reused {TASKS} kept results. Not reused: "
        "'abs' has not been submitted with the same arguments yet (1).\n"
    )


def test_a_running_script_computes_again_what_it_has_dropped(pool, gate):
    start(pool)
    for runs in (1, 2):
        with pool.client(1) as client:
            assert client.submit(gate.note, 1).result(60) == 1
        assert len(gate.starts()) == runs


@pytest.mark.parametrize("running", [True, False], ids=["running", "stopped"])
def test_discard_deletes_what_was_left_and_says_how_much(pool, sweep, running):
    start(pool)
    sweep("closed", "typo")
    if not running:
        assert pool.cli("stop").code == 0
    discard = pool.cli("discard")
    assert (discard.code, discard.output) == (0, f"Discarded {TASKS} results (1 MB).\n")
    wait_until(lambda: not on_disk(pool), "the files to go")
    assert pool.cli("discard").output == "Discarded 0 results (0 B).\n"
    assert pool.cli("status").code == 0
    if not running:
        start(pool)
    assert sweep("closed", "pass").computed == TASKS


@pytest.mark.filterwarnings("ignore:elastic-mpi")
def test_what_is_in_use_outlasts_discard_but_no_later_run_gets_it(pool, gate):
    coordinator = pool.coordinator("--resume")
    section, client = pool.section("one", 1), pool.client(1)
    first = client.submit(gate.note, 1, key="first")
    assert first.result(60) == 1
    assert "A script is using 1 other" in pool.cli("discard").output
    section.kill_all()
    pool.section("two", 1)
    second = client.submit(gate.note, 2, first, key="second")
    assert (second.result(60), len(gate.starts())) == (2, 2)
    coordinator.signal(signal.SIGTERM)
    assert coordinator.wait() == 0
    client.close()
    pool.coordinator("--resume")
    client = pool.client(1)
    second = client.submit(gate.note, 2, client.submit(gate.note, 1, key="first"), key="second")
    assert (second.result(60), len(gate.starts())) == (2, 4)


def test_discard_says_when_it_has_found_no_pool(pool):
    discard = pool.cli("discard")
    assert discard.code == 2 and "Check --scheduler-file" in discard.output
    assert not list(pool.folder.glob("scheduler.json*"))

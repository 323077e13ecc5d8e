"""A script leaves its results however it ends, and --resume reuses them unless it has succeeded."""

import signal
import sys

import pytest
from harness.kept import kept_results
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
        ("closed", "sys.exit(1)", None),
        pytest.param("open", "sys.exit('the plot has failed')", None, marks=slow),
        pytest.param("closed", "os._exit(0)", None, marks=slow),
        ("open", "wait", signal.SIGINT),
        pytest.param("open", "wait", signal.SIGTERM, marks=slow),
        pytest.param("open", "wait", signal.SIGKILL, marks=slow),
        ("closed", "wait", signal.SIGKILL),
    ],
)
def test_a_failure_is_resumed_with_what_it_had_dropped_and_a_success_is_not(
    pool, sweep, body, ending, number
):
    start(pool)
    failed = sweep(body, ending, number=number)
    has_raised = ending == "typo" or number == signal.SIGINT
    assert (failed.computed, LEFT in failed.output) == (TASKS, has_raised)
    mended = sweep(body, "pass")
    assert (mended.code, mended.computed, mended.output) == (0, 0, "")
    assert sweep(body, "pass").computed == TASKS
    assert pool.cli("stop").code == 0
    assert len(kept_results(pool)) == 2 * TASKS


STAGES = """
import sys, dask
from distributed import Client
from harness.tasks import Gate

def draw(gate):
    return gate.note("draw") and __import__("secrets").token_hex()

first = dask.delayed(draw)(Gate("gate"), dask_key_name="draw")
with Client(scheduler_file="scheduler.json") as client:
    second = client.compute(dask.delayed(str.upper)(first, dask_key_name="upper"))
    if "both" in sys.argv:
        client.compute(first).result()
    print(second.result())
sys.exit(int(sys.argv[1]))
"""


def test_only_the_runs_since_the_last_success_are_resumed_also_by_a_later_coordinator(pool):
    def run(*arguments):
        done = pool.processes.run("stages", [sys.executable, "-c", STAGES, *arguments])
        assert done.code == int(arguments[0]), done.output
        return done.output

    coordinator = start(pool)
    first = run("0", "both")
    second = run("1", "both")
    assert second != first
    assert run("0") == second  # This one has no need of the first stage, and finishes that too.
    coordinator.signal(signal.SIGTERM)
    assert coordinator.wait() == 0
    assert "Offering" not in pool.coordinator("--resume").output
    assert run("0") not in (first, second)


def test_a_success_whose_note_is_lost_counts_as_unfinished(pool, sweep):
    start(pool)
    assert sweep("closed", "pass").computed == TASKS
    [note] = pool.folder.glob("*.state/runs/exit-codes/*")
    note.unlink()
    assert sweep("closed", "pass").computed == 0


def test_leaving_an_interactive_interpreter_is_no_success(pool, sweep):
    start(pool)
    left = sweep("closed", "pass", sys.executable, "-i")
    assert (left.code, left.computed, sweep("closed", "pass").computed) == (0, TASKS, 0)


@slow
def test_over_tcp_a_client_that_closes_is_not_known_to_have_succeeded(pool, sweep):
    coordinator = pool.coordinator("--resume", "--protocol", "tcp")
    pool.section("one", 1, "--protocol", "tcp")
    assert [sweep("closed", ending).computed for ending in ("typo", "pass", "pass")] == [
        TASKS,
        0,
        0,
    ]
    assert "reuses results after a success too" in coordinator.output


def test_a_script_that_shuts_its_pool_down_and_ends_afterwards(pool, sweep):
    for ending, computed in (("typo", TASKS), ("pass", 0)):
        coordinator = start(pool)
        script = sweep("shut down", ending)
        assert (coordinator.wait(), script.computed) == (0, computed)
        assert (LEFT in script.output, len(kept_results(pool))) == (ending == "typo", TASKS)
    assert "ended" in pool.cli("status").output
    start(pool)
    assert sweep("closed", "pass").computed == TASKS


RUN = [ELASTIC_MPI, "run", "--sections", "1", "--ranks", "1", "--no-dashboard"]
RUN += ["--dashboard-address", "127.0.0.1:0"]


@pytest.mark.parametrize(
    ("body", "failure"),
    [
        ("bare", "sys.exit(3)"),
        ("initialize", "typo"),
        pytest.param("initialize", "sys.exit(3)", marks=slow),
        pytest.param("execute", "typo", marks=slow),
        pytest.param("execute", "sys.exit(3)", marks=slow),
        pytest.param("cluster", "typo", marks=slow),
        pytest.param("cluster", "sys.exit(3)", marks=slow),
    ],
)
def test_a_script_that_brings_its_own_pool(pool, sweep, body, failure):
    launcher = {
        "bare": [*RUN, *pool.flags, "--resume"],
        "cluster": [sys.executable],
    }.get(body, [*mpirun(3), sys.executable])
    failed = sweep(body, failure, *launcher)
    assert (failed.code != 0, failed.computed) == (True, TASKS)
    # A cluster shows no log, and nothing that can print sees the argument of `sys.exit`.
    assert (LEFT in failed.output) == ((body, failure) != ("cluster", "sys.exit(3)"))
    mended = sweep(body, "pass", *launcher)
    assert (mended.code, mended.computed, len(kept_results(pool))) == (0, 0, TASKS)
    assert sweep(body, "pass", *launcher).computed == TASKS


HOLDING = """
import dask
from distributed import Client, wait

client = Client()
client.gather(client.map(abs, range(3), pure=False))
client.gather(client.submit(bytes, 10**6, key="dropped"))
total = client.compute(dask.delayed(sum)([dask.delayed(abs)(-1)], dask_key_name="total"))
quick = client.map(bytes, [4 * 10**7, 4 * 10**7 + 1], key="quick")
wait([total, client.scatter(b"data"), *quick])
"""


def test_a_default_pool_leaves_what_its_script_has_asked_for_but_no_large_dropped_result(pool):
    (pool.folder / "holding.py").write_text(HOLDING)
    done = pool.processes.run("run", [*RUN, *pool.flags, "holding.py"])
    assert (done.code, "The state folder has 6 results" in done.output) == (0, True), done.output
    assert kept_results(pool) == ["abs"] * 3 + ["quick"] * 2 + ["total"]


def test_map_leaves_no_copy_of_its_batches(pool):
    start(pool)
    (pool.folder / "rows.csv").write_text("n\n1\n2\n")
    done = pool.cli("map", "rows.csv", "--", "echo", "{n}")
    assert done.code == 0, done.output
    wait_until(lambda: not kept_results(pool), "the copies to go")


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


def test_a_rerun_does_not_wait_for_the_pool_to_notice_that_its_script_was_killed(pool, sweep):
    def be_slow_to_notice(dask_scheduler):
        """A killed process can seem alive as its connection closes, until the next look."""
        links = dask_scheduler.parts.clients.links
        dask_scheduler.parts.state.slow_jobs._jobs.remove(links.give_up_the_dead)
        links._on_cut = lambda session, hung_up: setattr(session, "give_up_at", float("inf"))

    start(pool)
    with pool.client(1) as client:
        client.run_on_scheduler(be_slow_to_notice)
    assert sweep("open", "wait", number=signal.SIGKILL).computed == TASKS
    assert sweep("open", "pass").computed == 0

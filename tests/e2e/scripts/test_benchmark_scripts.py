"""The benchmarks still run, at a size that says nothing about speed."""

import contextlib
import os
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from distributed import Client

pytestmark = pytest.mark.slow

SCRIPTS = Path(__file__).parents[3] / "scripts"


def run(processes, *arguments):
    env = {"PYTHONPATH": f"{SCRIPTS}{os.pathsep}{os.environ['PYTHONPATH']}"}
    script = processes.run("script", [sys.executable, *arguments], env, timeout=170)
    assert script.code == 0
    return script.output


def benchmark(processes, *arguments):
    return run(processes, "-m", "benchmarks", *arguments)


def test_the_benchmark_measures_a_pool(processes):
    """With no peer, whose own faults must not fail this project's tests."""
    small = ["--rounds", "1", "--size", "0.1", "--peers", "none"]
    output = benchmark(processes, "compare", "crash", *small, "--against", "HEAD")
    [row] = [line for line in output.splitlines() if line.startswith("| Crashed worker")]
    [against] = [line for line in output.splitlines() if "against commit HEAD" in line]
    assert float(row.split("|")[2]) > 0 and float(against.split("|")[3]) > 0


def test_the_table_gives_both_systems_and_their_ratio(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    from benchmarks import compare

    def experiment(system, size):
        return {"crash": 0.1 if system is compare.OURS else 0.4}

    monkeypatch.setitem(compare.EXPERIMENTS, "crash", (experiment, [compare.DASK_MPI]))
    output = CliRunner().invoke(compare.main, ["crash"]).output
    assert "| Crashed worker back at work (s) | 0.100 | 0.400 | 0.25 x |" in output


def test_a_patch_can_be_measured_against_its_absence(processes):
    output = benchmark(processes, "patches", "launch", "--rounds", "1", "--size", "0.1")
    [row] = [line for line in output.splitlines() if "`late-numpy` | Memory of an idle" in line]
    with_it, without_it = map(float, row.split("|")[3:5])
    assert with_it < without_it


def test_the_headline_kills_the_coordinator_under_a_command_sweep(processes):
    small = ["--size", "0.15", "--kill", "all", "--system", "elastic-mpi", "--limit", "120"]
    output = benchmark(processes, "headline", "commands", *small, "--gap", "4")
    [row] = [line for line in output.splitlines() if line.startswith("| Command sweep | all, ")]
    seconds, runs, goodput = map(float, row.replace("%", "").split("|")[3:6])
    assert seconds >= 2 and runs >= 1 and 0 < goodput <= 100


def test_notes_give_the_completed_runs_and_the_goodput(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    from benchmarks import notes

    repeated = "1 dead 0\n1 dead 0 3\n1 live 10\n1 live 10 13\n"
    interrupted = "2 dead 3\n2 live 5\n2 live 5 8\n"
    running = "3 live 13\n"
    figures = notes.tally(repeated + interrupted + running, {"dead": 4})
    assert figures == {"completed": 2, "runs": 1.5, "goodput": 60}


def test_the_headline_says_how_a_run_failed(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    from benchmarks import headline

    def trial(system, condition, *_):
        figures = {"kills": 0, "completed": 80, "runs": 1.0, "goodput": 100.0}
        if condition == "none":
            return figures | {"seconds": 9 if system is headline.OURS else 10, "alive": 36}
        figures["kills"] = 3
        if system is headline.OURS:
            return figures | {"seconds": 12, "alive": 40}
        error = {"error": KeyError(), "failed after": 4} if condition == "all" else {}
        return figures | {"completed": 7} | error

    monkeypatch.setattr(headline.trials, "run", trial)
    monkeypatch.setattr(headline.logging, "disable", abs)
    output = CliRunner().invoke(headline.main, ["fan"]).output
    assert "| 10.0 | 1.00 | 100.0% | 100% | 0.90 x |" in output
    assert "| sections, 3 x | 12.0 | 1.00 | 100.0% | 90% | unfinished at 35; 7 of 80 had" in output
    assert "| `KeyError` at 4; 7 of 80 had run |" in output


@pytest.mark.parametrize("name", ["sweep", "fan", "chain", "bag", "shuffle", "join", "long"])
def test_a_workloads_check_tells_a_right_answer_from_a_wrong_one(monkeypatch, tmp_path, name):
    monkeypatch.syspath_prepend(SCRIPTS)
    from benchmarks import headline

    with Client(processes=False, protocol="tcp", host="127.0.0.1", dashboard_address=None):
        compute, check = headline.WORKLOADS[name].make(5, contextlib.nullcontext, tmp_path)
        result = compute()
    check(result)
    with pytest.raises(AssertionError):
        check(result + 1)


def test_dask_does_not_join_the_inputs_of_the_rechunk(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    from benchmarks import shuffle_workloads

    collection, _ = shuffle_workloads.array(8, 100_000)
    assert sum("rechunk-transfer" in key[0] for key in dict(collection.dask)) == 8


def test_shuffles_are_timed_against_dasks_own_on_both_disks(processes):
    small = ["--size", "0.001", "--pieces", "4"]
    output = benchmark(processes, "shuffles", "array", *small)
    [row] = [line for line in output.splitlines() if line.startswith("| array | 4 x 4 |")]
    p2p, local, local_ratio, slow, slow_ratio = map(float, row.replace(" x", "").split("|")[3:8])
    assert [local_ratio, slow_ratio] == pytest.approx([local / p2p, slow / p2p], rel=0.05)


def test_simulated_sections_still_speak_the_pools_protocols(processes):
    output = benchmark(processes, "scale", "turnover", "--size", "0.01")
    assert "after each quarter of 100 simulated losses" in output


def test_a_simulated_pool_goes_through_a_takeover_and_a_loss(processes):
    script = (
        "from benchmarks import full_pool, scale\n"
        "full_pool.WORKS_FOR = full_pool.RESTS_FOR = 0.1\n"
        "scale.main(['crowd', '--size', '0.02'])"
    )
    output = run(processes, "-c", script)
    assert "| Tasks that this has made start twice | 0 |" in output
    assert "| Ranks given up falsely | 0 |" in output


def test_a_command_sweep_is_timed(processes):
    output = benchmark(processes, "sweeps", "--rows", "20", "--rounds", "1", "--alone")
    [row] = [line for line in output.splitlines() if line.startswith("| elastic-mpi map")]
    assert float(row.split("|")[2]) > 0


def test_the_cost_of_observing_can_be_measured(processes):
    output = benchmark(processes, "observing", "no-ops", "--rounds", "1", "--size", "0.05")
    [row] = [line for line in output.splitlines() if line.startswith("| 1,000 no-ops")]
    assert row.count(" x") == 2

"""The benchmarks still run, at a size that says nothing about speed."""

import os
import sys
from pathlib import Path

import dask
import pytest
from click.testing import CliRunner

pytestmark = pytest.mark.slow

SCRIPTS = Path(__file__).parents[2] / "scripts"


def run(processes, *arguments):
    env = {"PYTHONPATH": f"{SCRIPTS}{os.pathsep}{os.environ['PYTHONPATH']}"}
    script = processes.run("script", [sys.executable, *arguments], env, timeout=170)
    assert script.code == 0
    return script.output


def test_the_benchmark_measures_a_pool(processes):
    """With no peer, whose own faults must not fail this project's tests."""
    small = ["--rounds", "1", "--size", "0.1", "--peers", "none"]
    output = run(processes, "-m", "benchmarks.compare", "crash", *small)
    [row] = [line for line in output.splitlines() if line.startswith("| Crashed worker")]
    assert float(row.split("|")[2]) > 0


def test_the_table_gives_both_systems_and_their_ratio(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    from benchmarks import compare

    def experiment(system, size):
        return {"crash": 0.1 if system is compare.OURS else 0.4}

    monkeypatch.setitem(compare.EXPERIMENTS, "crash", (experiment, [compare.DASK_MPI]))
    output = CliRunner().invoke(compare.main, ["crash"]).output
    assert "| Crashed worker back at work (s) | 0.100 | 0.400 | 0.25 x |" in output


def test_a_patch_can_be_measured_against_its_absence(processes):
    output = run(processes, "-m", "benchmarks.patches", "launch", "--rounds", "1", "--size", "0.1")
    [row] = [line for line in output.splitlines() if "Memory of an idle rank" in line]
    with_it, without_it = map(float, row.split("|")[3:5])
    assert with_it < without_it


def test_a_graph_is_timed_and_the_runs_of_its_slow_tasks_are_counted(processes):
    small = ["--size", "0.05", "--only", "undisturbed"]
    output = run(processes, "-m", "benchmarks.graphs", "fan", *small)
    [row] = [line for line in output.splitlines() if "| undisturbed |" in line]
    seconds, runs = map(float, row.split("|")[5:7])
    assert seconds >= 1 and runs == 1


@pytest.mark.parametrize("name", ["fan", "chain", "bag", "shuffle", "join"])
def test_a_graphs_check_tells_a_right_answer_from_a_wrong_one(monkeypatch, tmp_path, name):
    monkeypatch.syspath_prepend(SCRIPTS)
    from benchmarks import graphs

    compute, check = graphs.WORKLOADS[name].build(5, abs, tmp_path)
    with dask.config.set(scheduler="sync"):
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
    output = run(processes, "-m", "benchmarks.shuffles", "array", *small)
    [row] = [line for line in output.splitlines() if line.startswith("| array | 4 x 4 |")]
    p2p, local, local_ratio, slow, slow_ratio = map(float, row.replace(" x", "").split("|")[3:8])
    assert [local_ratio, slow_ratio] == pytest.approx([local / p2p, slow / p2p], rel=0.05)


def test_simulated_sections_still_speak_the_pools_protocols(processes):
    output = run(processes, "-m", "benchmarks.scale", "turnover", "--size", "0.05")
    assert "before and after 10 simulated losses" in output


def test_a_command_sweep_is_timed(processes):
    output = run(processes, "-m", "benchmarks.sweeps", "--rows", "20", "--rounds", "1", "--alone")
    [row] = [line for line in output.splitlines() if line.startswith("| elastic-mpi map")]
    assert float(row.split("|")[2]) > 0

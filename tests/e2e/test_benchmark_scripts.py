"""The benchmarks still run, at a size that says nothing about speed."""

import os
import sys
from pathlib import Path

SCRIPTS = Path(__file__).parents[2] / "scripts"


def run(processes, *arguments):
    env = {"PYTHONPATH": f"{SCRIPTS}{os.pathsep}{os.environ['PYTHONPATH']}"}
    script = processes.run("script", [sys.executable, *arguments], env, timeout=170)
    assert script.code == 0
    return script.output


def test_the_benchmark_compares_both_systems(processes):
    output = run(processes, "-m", "benchmarks.compare", "crash", "--rounds", "1", "--size", "0.1")
    [row] = [line for line in output.splitlines() if line.startswith("| Crashed worker")]
    ours, theirs = row.split("|")[2:4]
    assert float(ours) > 0
    assert float(theirs) > 0


def test_simulated_sections_still_speak_the_pools_protocols(processes):
    output = run(processes, "-m", "benchmarks.scale", "turnover", "--size", "0.05")
    assert "before and after 10 simulated losses" in output

"""Times `elastic-mpi map` beside GNU parallel, and measures its memory over many rows."""

import contextlib
import os
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

import click
import psutil
from harness.processes import Processes

from benchmarks import report

QUIET = ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
COMMANDS = {
    "elastic-mpi map": ["elastic-mpi", "map", "rows.txt", *QUIET, "--", "true", "{}"],
    "GNU parallel": ["parallel", f"-j{len(os.sched_getaffinity(0))}", "true", "::::", "rows.txt"],
}


def sweep(name, rows):
    """From the command's start to its exit, which for `map` includes its pool's."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "rows.txt").write_text("".join(f"{row}\n" for row in range(rows)))
        own = {"ELASTIC_MPI_KEY_FILE": f"{folder}/key", "PARALLEL_HOME": folder}
        processes, peak, began = Processes(Path(folder)), 0, time.monotonic()
        try:
            command = processes.start("sweep", COMMANDS[name], own)
            while command.running:
                with contextlib.suppress(psutil.Error):
                    peak = max(peak, psutil.Process(command.pid).memory_info().rss)
                time.sleep(0.05)
            seconds = time.monotonic() - began
            if command.wait():
                raise RuntimeError(command.output)
        finally:
            with contextlib.redirect_stdout(sys.stderr):
                processes.close()
    return {"seconds": seconds, "MB": peak / 1e6}


@click.command()
@click.option("--rows", default=2000, type=click.IntRange(1), show_default=True)
@click.option("--rounds", default=5, type=click.IntRange(1), show_default=True)
@click.option("--alone", is_flag=True, help="Leave out GNU parallel.")
def main(rows, rounds, alone):
    """Time `elastic-mpi map` of `true`, beside GNU parallel."""
    if not (alone or shutil.which("parallel")):
        raise click.ClickException("GNU parallel is missing. Install it, or add --alone.")
    samples = {name: [] for name in list(COMMANDS)[: 1 if alone else None]}
    for number in range(rounds):
        for name in reversed(samples) if number % 2 else samples:
            samples[name].append(report.measure(name, sweep, name, rows) or sys.exit(1))
    seconds = {name: [run["seconds"] for run in runs] for name, runs in samples.items()}
    table = [
        [name, report.with_spread(seconds[name]), report.with_spread([r["MB"] for r in runs])]
        for name, runs in samples.items()
    ]
    print(report.table([f"{rows:,} x `true`", "Seconds", "Peak of its own process (MB)"], table))
    if not alone:
        ours, theirs = map(statistics.median, seconds.values())
        print(f"\n`map` takes {ours / theirs:.2f} x the time.")
    print(f"\nMedian (lowest to highest) of {rounds} rounds. {report.machine()}.")

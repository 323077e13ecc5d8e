"""Measures what a pool pays for being able to reuse its results, on the first run."""

import logging
import os
import statistics
import sys
from collections import defaultdict
from unittest import mock

import click

from benchmarks import overheads, report, trials
from benchmarks.headline import HEADLINE
from benchmarks.testbed import OURS

NO_OPS = "no-ops"
NAMES = [*(name for name in HEADLINE if name != "commands"), NO_OPS]  # `map` has no such flag
MODES = "", "resume", "cache"
LIMIT = 120.0


def _seconds(name, size):
    if name == NO_OPS:
        return {"seconds": 1000 / overheads.throughput(OURS, size)["map"]}
    workload = HEADLINE[name]
    count = max(2, round(workload.count * size))
    return trials.run(OURS, trials.Condition.UNDISTURBED, workload, count, LIMIT, LIMIT)


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(NAMES))
@click.option("--rounds", default=3, type=click.IntRange(1), show_default=True)
@click.option("--size", default=1.0, type=click.FloatRange(0.01), help="Scale the number of tasks.")
def main(names, rounds, size):
    """Time the headline workloads with --resume, with --cache, and with neither."""
    logging.disable(logging.ERROR)
    table = []
    failed = False
    for name in names or NAMES:
        samples = defaultdict(list)
        for number in range(rounds):
            for mode in reversed(MODES) if number % 2 else MODES:
                setting = {f"DASK_ELASTIC_MPI__{mode.upper()}": "true"} if mode else {}
                with mock.patch.dict(os.environ, setting):
                    figures = report.measure(f"{name}, {mode or 'neither'}", _seconds, name, size)
                if figures and "seconds" in figures:
                    samples[mode].append(figures["seconds"])
                else:
                    failed = True
        if len(samples) == len(MODES):
            plain, *others = (statistics.median(samples[mode]) for mode in MODES)
            title = "1,000 no-ops" if name == NO_OPS else HEADLINE[name].title
            ratios = (f"{seconds / plain:.2f} x" for seconds in others)
            table.append([title, report.with_spread(samples[""]), *ratios])
    print(report.table(["Workload", "Neither (s)", "--resume", "--cache"], table))
    print(f"\nMedians of {rounds} rounds, at size {size:g}. {report.machine()}.")
    sys.exit(failed)

"""Runs whole workloads on both systems, undisturbed and while jobs are killed.

"Completed runs" is how often a slow task ran to its end, on average, so 1.00 means that no finished
work was done again. "Work per worker-second" compares the time for which workers were alive with
that of the same system's undisturbed run, so all that a kill wastes lowers it.

For a run that did not finish, completed runs and goodput cover the time until it stopped. Its first
results count as useful even if they were lost afterwards, so both flatter it.
"""

import itertools
import logging
import sys
from collections.abc import Callable
from dataclasses import dataclass

import click

from benchmarks import command_workloads, report, trials
from benchmarks import frame_workloads as frames
from benchmarks import graph_workloads as graphs
from benchmarks import xarray_workloads as xarrays
from benchmarks.testbed import DASK_MPI, OURS
from benchmarks.trials import Condition

SYSTEMS = {system.name: system for system in (OURS, DASK_MPI)}


@dataclass(frozen=True)
class Workload:
    title: str
    make: Callable
    count: int  # of slow tasks
    seconds: float  # that each waits, on top of its computation

    def build(self, count, slow, pool):
        if self.make is command_workloads.commands:
            return self.make(count, slow, pool)
        return self.make(count, slow, pool.folder)


HEADLINE = {
    "sweep": Workload("Sweep", graphs.sweep, 120, 0.5),
    "fan": Workload("Fans and a reduction", graphs.fan, 80, 0.75),
    "climatology": Workload("xarray climatology", xarrays.climatology, 72, 0.75),
    "join": Workload("Dataframe join", frames.join, 72, 0.75),
    "commands": Workload("Command sweep", command_workloads.commands, 108, 0.5),
    "long": Workload("Long tasks", graphs.long, 8 * graphs.STEPS, 0.5),
}
WORKLOADS = HEADLINE | {
    "chain": Workload("Chains of 8 MB results, then a tree", graphs.chain, 80, 0.75),
    "bag": Workload("Bag fold", graphs.bag, 84, 0.75),
    "shuffle": Workload("Dataframe shuffle", frames.shuffle, 120, 0.5),
    "netcdf": Workload("xarray `to_netcdf`", xarrays.netcdf, 72, 0.75),
    "zarr": Workload("A rechunk, then xarray `to_zarr`", xarrays.zarr, 72, 0.75),
}
COLUMNS = "time (s)", "completed runs", "goodput", "work per worker-second"


def _cells(figures, undisturbed, count, limit):
    """One for each of `COLUMNS`."""
    if figures is None:
        return ["BROKEN", "", "", ""]
    shares = ["", ""]
    if figures["completed"]:
        shares = [f"{figures['runs']:.2f}", f"{figures['goodput']:.1f}%"]
    if "seconds" not in figures:
        ending = f"unfinished at {limit:g}"
        if "error" in figures:
            ending = f"`{_name_of(figures['error'])}` at {figures['failed after']:.0f}"
        return [f"{ending}; {figures['completed']} of {count} had run", *shares, ""]
    # Both runs have done the same work, so only the time that their workers were alive differs.
    baseline = (undisturbed or {}).get("alive")
    work = f"{baseline / figures['alive']:.0%}" if baseline else ""
    return [f"{figures['seconds']:.1f}", *shares, work]


def _name_of(error):
    return str(error) if isinstance(error, command_workloads.CommandError) else type(error).__name__


def _row(title, condition, runs, count, limit):
    """`runs` has the workload's figures so far, by condition and system."""
    own = [runs.get((condition, system), {}) or {} for system in SYSTEMS.values()]
    row = [title, str(condition)]
    if kills := next((figures["kills"] for figures in own if figures), 0):
        row[1] += f", {kills} x"
    for system in SYSTEMS.values():
        if (condition, system) in runs:
            undisturbed = runs.get((Condition.UNDISTURBED, system))
            row += _cells(runs[condition, system], undisturbed, count, limit)
        else:
            row += [""] * len(COLUMNS)
    ours, theirs = (figures.get("seconds") for figures in own)
    return [*row, f"{ours / theirs:.2f} x" if ours and theirs else ""]


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(WORKLOADS)))
@click.option(
    "--kill",
    "conditions",
    multiple=True,
    type=click.Choice([condition.value for condition in Condition]),
    help="Which jobs to kill. May be repeated.  [default: each in turn]",
)
@click.option("--system", "only", type=click.Choice(list(SYSTEMS)), help="Leave out the other.")
@click.option("--size", default=1.0, type=click.FloatRange(0.01), help="Scale the number of tasks.")
@click.option(
    "--gap",
    default=7.0,
    type=click.FloatRange(0.1),
    show_default=True,
    help="Seconds between kills. The first comes after half of that.",
)
@click.option(
    "--limit",
    default=35.0,
    type=click.FloatRange(0.1),
    show_default=True,
    help="Seconds after which a run is given up.",
)
def main(names, conditions, only, size, gap, limit):
    """Time whole workloads while jobs are killed, beside dask-mpi.

    Runs the named workloads, or the first six. Exits with 1 if an answer was wrong, or if
    elastic-mpi did not finish a run.
    """
    logging.disable(logging.ERROR)  # the clients' complaints of each kill would bury the figures
    systems = [SYSTEMS[only]] if only else list(SYSTEMS.values())
    rows, differences, failed = [], [], False
    for number, name in enumerate(names or HEADLINE):
        workload, runs = WORKLOADS[name], {}
        count = max(2, round(workload.count * size))
        for condition in [each for each in Condition if each in (conditions or [each])]:
            for system in reversed(systems) if number % 2 else systems:
                title = f"{name}, kill {condition}, {system.name}"
                arguments = system, condition, workload, count, gap, limit
                figures = runs[condition, system] = report.measure(title, trials.run, *arguments)
                failed |= figures is None or (system is OURS and "seconds" not in figures)
                if figures and "status" in figures:
                    differences.append(abs(figures["status"] - figures["goodput"]))
            rows.append(_row(workload.title, condition, runs, count, limit))
    header = [f"{system}: {column}" for system, column in itertools.product(SYSTEMS, COLUMNS)]
    print(report.table(["Workload", "Killed", *header, "Ratio of times"], rows))
    print(f"\nOne run of each, with a kill every {gap:g} s. {report.machine()}.")
    if differences:
        print(f"The goodput that `status` gave was within {max(differences):.1f} points of this.")
    sys.exit(failed)

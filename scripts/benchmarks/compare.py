"""Runs each small experiment on each system in turn, for several rounds."""

import contextlib
import statistics
import sys
from collections import defaultdict
from dataclasses import dataclass

import click

from benchmarks import bulk, churn, commits, keeping, overheads, reactions, report
from benchmarks.overheads import FUTURES
from benchmarks.testbed import BARE_DASK_MPI, DASK_MPI, OURS, System

# Each experiment, and the peers that it runs on.
EXPERIMENTS = {
    "warning": (churn.warning, [DASK_MPI]),
    "reactions": (reactions.reactions, [DASK_MPI]),
    "throughput": (overheads.throughput, [DASK_MPI, FUTURES]),
    "launch": (overheads.launch, [DASK_MPI, BARE_DASK_MPI]),
    "crash": (overheads.crash, [DASK_MPI]),
    "bulk": (bulk.bulk, [DASK_MPI]),
    "keeping": (keeping.keeping, [DASK_MPI]),
    "slow-disk": (keeping.slow_disk, [DASK_MPI]),
}


@dataclass(frozen=True)
class Row:
    figure: str
    title: str
    peer: System = DASK_MPI


ROWS = [
    Row("started twice", "Tasks started twice, with a 1.5 s warning"),
    Row("admission", "A late worker joins, until it runs a waiting task (s)"),
    Row("requeue", "A section is killed, until its task runs elsewhere (s)"),
    Row("exception", "A task raises, until the client has the error (s)"),
    Row("map", "No-op tasks a second, `map`"),
    Row("map", "The same, against mpi4py.futures", peer=FUTURES),
    Row("submit", "No-op tasks a second, `submit` loop"),
    Row("launch", "Launch of an 8-rank section (s)"),
    Row("launch", "The same, against dask-mpi without its Nanny", peer=BARE_DASK_MPI),
    Row("idle memory", "Memory of an idle rank with its worker (MB)"),
    Row("idle memory", "The same, against dask-mpi without its Nanny", peer=BARE_DASK_MPI),
    Row("crash", "Crashed worker back at work (s)"),
    Row("array time", "1 GB array reduction (s)"),
    Row("array memory", "Its peak memory (MB)"),
    Row("shuffle time", "1 GB dataframe shuffle (s)"),
    Row("shuffle memory", "Its peak memory (MB)"),
    Row("persist", "Persisting 1 GB (s)"),
    Row("persist and sum", "The same, and fetching its mean (s)"),
    Row("rounds", "The same, and eight rounds of `x = (x * 1.01 + 1).persist()` (s)"),
    Row("small results", "1,500 results of 100 kB (s)"),
    Row("records", "100 lists of 20,000 dicts (s)"),
    Row("scatter", "Scattering 0.5 GB (s)"),
    Row("slow disk", "60 tasks of 0.2 s that return 20 MB, on a disk of 100 MB/s (s)"),
]


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(EXPERIMENTS)))
@click.option("--rounds", default=3, type=click.IntRange(1), show_default=True)
@click.option(
    "--size",
    default=1.0,
    type=click.FloatRange(0.01),
    help="Scale every experiment, such as 0.1 for a quick try.",
)
@click.option(
    "--peers",
    default="all",
    type=click.Choice(["all", "dask-mpi", "none"]),
    show_default=True,
    help="Whom to compare with.",
)
@click.option("--against", metavar="COMMIT", help="Also compare with elastic-mpi at this commit.")
def main(names, rounds, size, peers, against):
    """Measure overheads and reaction times, beside the peers.

    Runs the named experiments, or all.
    """
    commits.compile_package(commits.ROOT)
    samples, failed = defaultdict(list), False
    earlier = [System(f"commit {against}")] if against else []
    with commits.exported(against) if against else contextlib.nullcontext() as folder:
        for number in range(rounds):
            for name in names or EXPERIMENTS:
                experiment, others = EXPERIMENTS[name]
                systems = [OURS, *earlier, *(o for o in others if peers in ("all", o.name))]
                for system in reversed(systems) if number % 2 else systems:
                    title = f"round {number + 1}, {name}, {system.name}"
                    if system in earlier:
                        figures = report.measure(title, commits.run_on, folder, experiment, size)
                    else:
                        figures = report.measure(title, experiment, system, size)
                    failed |= figures is None
                    for figure, value in (figures or {}).items():
                        samples[figure, system].append(value)

    rows = [cells for row in _rows(earlier) if (cells := _cells(row, samples))]
    print(report.table(["Measure", OURS.name, "dask-mpi, or as named", "Ratio"], rows))
    scaled = "" if size == 1 else f" at {size:g} of the stated sizes"
    print(f"\nMedian (lowest to highest) of {rounds} rounds{scaled}. {report.machine()}.")
    sys.exit(failed)


def _rows(earlier):
    for row in ROWS:
        yield row
        for system in earlier if row.peer is DASK_MPI else ():
            yield Row(row.figure, f"The same, against {system.name}", system)


def _cells(row, samples):
    ours, theirs = samples[row.figure, OURS], samples[row.figure, row.peer]
    if not ours or (not theirs and row.peer is not DASK_MPI):
        return None
    peer = report.with_spread(theirs) if theirs else ""
    baseline = statistics.median(theirs or [0])
    ratio = f"{statistics.median(ours) / baseline:.2f} x" if baseline else ""
    return [row.title, report.with_spread(ours), peer, ratio]

"""scripts/benchmark: each experiment on each system in turn, for several rounds."""

import statistics
import sys
from collections import defaultdict
from dataclasses import dataclass

import click

from benchmarks import bulk, churn, overheads, reactions, report
from benchmarks.overheads import FUTURES
from benchmarks.testbed import BARE_DASK_MPI, DASK_MPI, OURS, System

# Each experiment, and the peers that it runs on.
EXPERIMENTS = {
    "goodput": (churn.goodput, [DASK_MPI]),
    "warning": (churn.warning, [DASK_MPI]),
    "reactions": (reactions.reactions, [DASK_MPI]),
    "throughput": (overheads.throughput, [DASK_MPI, FUTURES]),
    "launch": (overheads.launch, [DASK_MPI, BARE_DASK_MPI]),
    "crash": (overheads.crash, [DASK_MPI]),
    "bulk": (bulk.bulk, [DASK_MPI]),
}


@dataclass(frozen=True)
class Row:
    figure: str
    title: str
    target: str = ""
    peer: System = DASK_MPI


ROWS = [
    Row("goodput", "Goodput, a section killed unwarned every 4 to 7 s (%)", "95 or more"),
    Row("started twice", "Tasks started twice, with a 1.5 s warning", "0"),
    Row("admission", "A late worker joins, until it runs a waiting task (s)", "0.5 s or less"),
    Row("requeue", "A section is killed, until its task runs elsewhere (s)", "1 s or less"),
    Row("exception", "A task raises, until the client has the error (s)", "1 s or less"),
    Row("map", "No-op tasks a second, `map`", "2.5 x or more"),
    Row("map", "The same, against mpi4py.futures", peer=FUTURES),
    Row("submit", "No-op tasks a second, `submit` loop"),
    Row("launch", "Launch of an 8-rank section (s)", "0.6 x or less"),
    Row("launch", "The same, against dask-mpi without its Nanny", peer=BARE_DASK_MPI),
    Row("idle memory", "Memory of an idle rank with its worker (MB)", "0.8 x or less"),
    Row("idle memory", "The same, against dask-mpi without its Nanny", peer=BARE_DASK_MPI),
    Row("crash", "Crashed worker back at work (s)", "0.5 x or less"),
    Row("array time", "1 GB array reduction (s)", "1.1 x or less"),
    Row("array memory", "Its peak memory (MB)", "1.1 x or less"),
    Row("shuffle time", "1 GB dataframe shuffle (s)", "1.1 x or less"),
    Row("shuffle memory", "Its peak memory (MB)", "1.1 x or less"),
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
def main(names, rounds, size, peers):
    """Run the named experiments, or all, and print a Markdown table. Use an idle machine."""
    samples, failed = defaultdict(list), False
    for number in range(rounds):
        for name in names or EXPERIMENTS:
            experiment, others = EXPERIMENTS[name]
            systems = [OURS, *(other for other in others if peers in ("all", other.name))]
            for system in reversed(systems) if number % 2 else systems:
                title = f"round {number + 1}, {name}, {system.name}"
                figures = report.measure(title, experiment, system, size)
                failed |= figures is None
                for figure, value in (figures or {}).items():
                    samples[figure, system].append(value)

    rows = [cells for row in ROWS if (cells := _cells(row, samples))]
    print(report.table(["Measure", OURS.name, "dask-mpi, or as named", "Ratio", "Target"], rows))
    scaled = "" if size == 1 else f" at {size:g} of the stated sizes"
    print(f"\nMedian (lowest to highest) of {rounds} rounds{scaled}. {report.machine()}.")
    sys.exit(failed)


def _cells(row, samples):
    ours, theirs = samples[row.figure, OURS], samples[row.figure, row.peer]
    if not ours or (not theirs and row.peer is not DASK_MPI):
        return None
    peer = report.with_spread(theirs) if theirs else ""
    baseline = statistics.median(theirs or [0])
    ratio = f"{statistics.median(ours) / baseline:.2f} x" if baseline else ""
    return [row.title, report.with_spread(ours), peer, ratio, row.target]


if __name__ == "__main__":
    main(prog_name="scripts/benchmark")

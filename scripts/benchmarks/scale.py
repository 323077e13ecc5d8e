"""Tries one coordinator against many ranks, many tasks, many losses and its own end."""

import sys

import click

from benchmarks import crowds, full_pool, overheads, report, takeovers
from benchmarks.report import rounded


def burst(size):
    sections = max(1, round(8 * size))
    if got := report.measure("burst", crowds.burst, sections, 8):
        title = f"{8 * sections} real ranks in {sections} sections, busy coordinator: all joined"
        yield title, f"{rounded(got['seconds'])} s"
        yield "Sections that timed out or were given up", rounded(got["sections given up"])


def crowd(size):
    sections = max(2, round(100 * size))
    if got := report.measure("crowd", full_pool.full_pool, sections):
        stalls = {name: got[f"{name} stall"] for name in full_pool.PHASES}
        got = {name: rounded(value) for name, value in got.items()}
        ranks = f"{full_pool.RANKS * sections:,} simulated ranks in {sections} sections"
        yield f"{ranks} start, until all are at work", f"{got['admission']} s"
        cost = f"{got['load']}% of a core, {got['memory']} MB, {got['open files']} open files"
        yield f"The coordinator while they work, and {got['waiting']} tasks wait", cost
        yield "The coordinator is killed, until all are back at work", f"{got['takeover']} s"
        yield "Tasks that this has made start twice", got["started twice"]
        yield "Half of the sections are killed, until their tasks are requeued", f"{got['loss']} s"
        yield "Ranks given up falsely", got["given up"]
        for name, when in full_pool.PHASES.items():
            yield (
                f"The longest stall of the coordinator's loop {when}",
                f"{rounded(stalls[name])} s",
            )


def tasks(size):
    counts = round(10_000 * size), round(100_000 * size)
    few, many = (report.measure(f"{n} tasks", overheads.cost_of_a_task, n) for n in counts)
    if few and many:
        for name, what, unit in ("time", "Time", "ms"), ("memory", "Coordinator's memory", "kB"):
            title = f"{what} for each task, of {counts[0]:,} and of {counts[1]:,}"
            yield title, f"{rounded(few[name])} and {rounded(many[name])} {unit}"


def turnover(size):
    sections = round(10_000 * size)
    if got := report.measure("turnover", crowds.turnover, sections):
        for name, unit in ("memory", " MB"), ("threads", ""), ("open files", ""):
            when = f"at first, and after each quarter of {sections:,} simulated losses"
            values = ", ".join(rounded(got[f"{name} {quarter}"]) for quarter in range(5))
            yield f"Coordinator's {name} {when}", f"{values}{unit}"


def takeover(size):
    many = round(10_000 * size)
    for held, one_by_one in (10, False), (many, False), (many, True):
        if got := report.measure(f"takeover with {held}", takeovers.pause, held, one_by_one):
            how = f"{held:,} futures from `{'submit' if one_by_one else 'map'}`"
            title = f"The coordinator's job is killed, until its task runs elsewhere, with {how}"
            yield title, f"{rounded(got['seconds'])} s"


def client(size):
    count = takeovers.WINDOW * max(1, round(200 * size))
    if got := report.measure("client", takeovers.clients_memory, count):
        title = f"A client's memory after each quarter of {count:,} tasks"
        yield title, f"{', '.join(map(rounded, got.values()))} MB"


# Each yields its rows of the table, or none if it failed.
EXPERIMENTS = {each.__name__: each for each in (burst, crowd, tasks, turnover, takeover, client)}


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(EXPERIMENTS)))
@click.option(
    "--size",
    default=1.0,
    type=click.FloatRange(0.01),
    help="Scale the numbers of sections and tasks, such as 0.1 for a quick try.",
)
def main(names, size):
    """Measure how much one coordinator carries.

    Runs the named experiments, or all.
    """
    results = [list(EXPERIMENTS[name](size)) for name in names or EXPERIMENTS]
    print(report.table(["Measure", "Result"], [row for rows in results for row in rows]))
    print(f"\nOne run of each. {report.machine()}.")
    sys.exit(not all(results))

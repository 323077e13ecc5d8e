"""Defines the flags of `elastic-mpi map`. `map_sweep` carries the command out."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from elastic_mpi.cli.options import GroupedCommand, Parsed, settings_options
from elastic_mpi.config import values
from elastic_mpi.config.settings import For, Settings, settings_for
from elastic_mpi.sweep.rows import FORMATS

EXAMPLES = """\b
Examples:
  elastic-mpi map cases.csv --out results -- ./model --mesh {mesh} --re {re}
  elastic-mpi map --grid re=1,2,4 mesh=a,b --template in.cfg -- ./model {dir}/in.cfg
  ls *.nc | elastic-mpi map --sbatch section.sh --sections 0:8 -- ./regrid {} {dir}/out.nc
"""


class MapCommand(GroupedCommand):
    """Splits the arguments at `--`, which click would drop, into our own and the program's."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        ctx.obj = args[end + 1 :]
        return super().parse_args(ctx, args[:end])

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return ["[ROWS]", "[OPTIONS]", "--", "COMMAND", "[ARGS]..."]


@click.command(cls=MapCommand, epilog=EXAMPLES)
@click.argument("words", nargs=-1)
@click.option(
    "--out",
    type=Parsed(values.PATH),
    default="results",
    help="The folder for results.csv and each row's files. All jobs must see it.  "
    "[default: results]",
)
@click.option(
    "--grid",
    multiple=True,
    metavar="NAME=A,B,...",
    help="In place of ROWS, run every combination of values. More names may follow.",
)
@click.option(
    "--format",
    type=click.Choice(FORMATS),
    help="The format of ROWS, where its file name does not tell.",
)
@click.option(
    "--template",
    "templates",
    multiple=True,
    type=Parsed(values.PATH),
    help="A file to fill in and put into each row's folder. May be repeated.",
)
@click.option("--in-row-dir", is_flag=True, help="Run the command in the row's own folder.")
@click.option("--dry-run", is_flag=True, help="Print the commands that would run, and run none.")
@click.option(
    "--keep-finished",
    is_flag=True,
    help="Keep the finished rows although the program, its scripts, a file near it or a variable "
    "has changed. A row still runs again if a file that it names has changed.",
)
@click.option("--redo", is_flag=True, help="Run the finished rows again too.")
@click.option(
    "--retries",
    type=Parsed(values.COUNT),
    default=0,
    help="How many times to retry a failed row. A preemption uses no retry.  [default: 0]",
)
@click.option(
    "--warning-signal",
    type=Parsed(values.SIGNAL),
    help="Send this signal to the program when its job is warned of a preemption, so that it "
    "can save its state in {checkpoints}.",
)
@click.option(
    "--shield/--no-shield",
    help="With --shield the program ignores the batch system's warnings, and has all of the grace "
    "time. It then cannot end its own children with SIGTERM, as 'timeout' does.",
)
@click.option(
    "--task-ranks",
    type=Parsed(values.POSITIVE),
    help="Run each row as an MPI job on this many ranks of one section.",
)
@click.option(
    "--mpi/--no-mpi",
    default=True,
    help="With --no-mpi the program starts once, with the cores of all its --task-ranks.",
)
@click.option(
    "--launcher",
    type=Parsed(values.NAME),
    metavar="PROGRAM",
    help="The mpirun or srun that starts the program under --task-ranks.  "
    "[default: srun in a section that srun started, else mpirun]",
)
@click.option(
    "--task-resources",
    type=Parsed(values.RESOURCES),
    help="What a row needs of a worker, such as GPU=1.  [default: its --gpus-per-worker]",
)
@settings_options(
    *(n for n in settings_for(~(For.SECTION | For.STANDBY)) if n not in ("resume", "cache"))
)
@click.pass_obj
def command(
    program: list[str],
    /,
    settings: Settings,
    words: tuple[str, ...],
    grid: tuple[str, ...],
    **options: Any,
) -> int:
    """Run a command once for each row of a table.

    ROWS is a file: a table with a header, JSON Lines, or a list of lines. Without ROWS, or with -,
    the rows come from standard input. In the command, {column} is the row's value in that column,
    {row} its number and {dir} its folder. No shell is involved.

    If a pool is running on --scheduler-file, map uses it, and otherwise starts one. Run the same
    command again to do only the rows that failed, are new, or name a file that has changed. The
    exit code is 0 if all rows succeeded.
    """
    if not program:
        raise click.UsageError("Put -- before the command, as in: map cases.csv -- ./model {re}.")
    if len(words) > 1 and not grid:
        raise click.UsageError(f"Give one file of rows, not {' and '.join(words[:3])}.")
    if not options["task_ranks"] and (options["launcher"] or not options["mpi"]):
        raise click.UsageError("--launcher and --no-mpi need --task-ranks.")
    if options["keep_finished"] and options["redo"]:
        raise click.UsageError("Give --keep-finished or --redo, not both.")

    from elastic_mpi.cli.map_sweep import SweepOptions, run_sweep

    path = Path(words[0]) if words and words[0] != "-" and not grid else None
    axes = (*grid, *words) if grid else ()
    return run_sweep(settings, SweepOptions(program, path, axes, **options))

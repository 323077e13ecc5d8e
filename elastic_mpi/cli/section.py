"""Defines `elastic-mpi` with no verb, which runs one section under mpirun or srun."""

from __future__ import annotations

import dataclasses
import os
from pathlib import Path
from typing import Any

import click

from elastic_mpi import __version__
from elastic_mpi.cli.options import (
    GroupedCommand,
    settings_options,
    with_default_file,
)
from elastic_mpi.cli.verbs import VERBS
from elastic_mpi.config.settings import For, Settings, settings_for
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.site.checks import refusal
from elastic_mpi.site.processes.environment import TRIAL_FILE, TRIAL_INSTEAD_OF

EXAMPLES = """\b
End a job script with this line, and submit it many times. Any of the jobs may be preempted:
  exec elastic-mpi launch -- mpirun elastic-mpi --scheduler-file scheduler.json --standby

\b
Or start a pool as with dask-mpi, and add a section from another job:
  mpirun -np 56 elastic-mpi --scheduler-file scheduler.json
  mpirun -np 56 elastic-mpi --scheduler-file scheduler.json --no-scheduler --name extra

\b
Use the pool from any script:
  elastic-mpi wait --scheduler-file scheduler.json
  python sweep.py    # distributed.Client(scheduler_file="scheduler.json")
  elastic-mpi stop --scheduler-file scheduler.json

\b
Rehearse preemption on this machine:
  elastic-mpi run --preempt-every 10s sweep.py

A flag such as --lost-after can also be set as DASK_ELASTIC_MPI__LOST_AFTER, or under
'elastic-mpi:' in Dask's YAML files.
"""


class RootCommand(GroupedCommand):
    """The command with no verb. Its help also lists the verbs."""

    def format_usage(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        formatter.write_usage("mpirun ... elastic-mpi", "[OPTIONS] [ADDRESS]")
        formatter.write_usage("elastic-mpi", "COMMAND [OPTIONS]", prefix="       ")

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(verb, summary) for verb, (_, summary) in VERBS.items()])
        super().format_options(ctx, formatter)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        rest = super().parse_args(ctx, args)
        verb = ctx.params["scheduler_address"]
        if verb in VERBS:
            raise ElasticMPIError(f"The command goes before its flags: elastic-mpi {verb} ...")
        return rest

    def invoke(self, ctx: click.Context) -> Any:
        from elastic_mpi.engine.compat.imports import import_dask_config

        import_dask_config()
        return super().invoke(ctx)


@click.command(cls=RootCommand, epilog=EXAMPLES)
@click.version_option(__version__, message="elastic-mpi %(version)s")
@settings_options(*settings_for(~(For.FLEET | For.LOCAL_FLEET)), default_file=False)
def command(settings: Settings) -> int:
    """An elastic Dask worker pool for preemptible queues.

    The ranks of one mpirun or srun are a section of the pool, and each runs a Dask worker.
    Sections may come and go while the pool computes. The coordinator is the process that runs
    Dask's scheduler. A section finds it through the scheduler file, or at ADDRESS.
    """
    settings = _redirect_to_trial(choose_pool(settings))
    from elastic_mpi.section.startup.preflight import WrongLauncher
    from elastic_mpi.startup.process import run_section

    try:
        return run_section(settings)
    except WrongLauncher:
        raise
    except ElasticMPIError as error:
        leader = settings.scheduler_rank if settings.scheduler else 0
        return refusal.refuse_apart(str(error), leader)


def choose_pool(settings: Settings) -> Settings:
    """Leave exactly one way to find the pool: the scheduler file, or the address."""
    address = settings.scheduler_address
    if settings.standby:
        if address:
            raise ElasticMPIError(
                "--standby needs --scheduler-file, where a new coordinator says where it is. "
                "Leave out the address."
            )
        return with_default_file(dataclasses.replace(settings, scheduler=False))
    # As in dask-mpi, a file wins over an address, and an address may be the section's own.
    is_own = settings.scheduler and str(address).endswith(f":{settings.scheduler_port}")
    if address and not is_own and not settings.scheduler_file:
        return dataclasses.replace(settings, scheduler=False)
    return with_default_file(dataclasses.replace(settings, scheduler_address=None))


def _redirect_to_trial(settings: Settings) -> Settings:
    """Send a job of `doctor --sbatch` to the trial pool, so that it leaves the user's alone."""
    path = os.environ.get(TRIAL_FILE)
    if not path:
        return settings
    os.environ[TRIAL_INSTEAD_OF] = str(settings.scheduler_file or "")
    return dataclasses.replace(
        settings, scheduler_file=Path(path), scheduler_address=None, scheduler=False, standby=False
    )

"""Defines `elastic-mpi doctor`, which checks a site or tries a job script."""

from __future__ import annotations

import dataclasses

import click

from elastic_mpi.cli.options import GroupedCommand, settings_options
from elastic_mpi.config.settings import For, Settings, settings_for
from elastic_mpi.doctor.examination import Report, examine, examine_dask, is_healthy, report_lines
from elastic_mpi.views.terminal import open_console, show, span

EXAMPLE = """\b
On a new site, begin by trying your job script:
  elastic-mpi doctor --sbatch section.sh --interface ib0

\b
Or check every node of a job, with the flags of your section:
  mpirun -np 56 elastic-mpi doctor --scheduler-file scheduler.json --interface ib0
"""
_FOR_A_JOB = ("sbatch", "join_timeout", "state_dir", "scheduler_port", "control_port")


@click.command(cls=GroupedCommand, epilog=EXAMPLE)
@click.option(
    "--dask",
    "only_dask",
    is_flag=True,
    help="Only check that the pool works on the installed Dask. This takes a few seconds.",
)
@settings_options("scheduler", "name", *_FOR_A_JOB, *settings_for(For.WORKER | For.ADDRESS))
def command(settings: Settings, only_dask: bool) -> int:
    """Check that a pool can start here, and name the fix for each problem.

    With --sbatch the doctor submits that job script once, examines the job and cleans up. The job
    joins a trial pool, not yours. Without --sbatch it checks this machine, or under mpirun or srun
    every node of the job. It takes a section's flags, but starts no worker. The exit code is 1 if
    there is a problem.
    """
    # A script in Dask's configuration is for fleets. Only the flag makes the doctor submit.
    if click.get_current_context().params["sbatch"] and not only_dask:
        return _try_scripts(settings)
    settings = dataclasses.replace(settings, sbatch=None)
    reports = examine_dask() if only_dask else examine(settings)
    if reports:
        show(open_console(), report_lines(reports))
    return 0 if is_healthy(reports) else 1


def _try_scripts(settings: Settings) -> int:
    from elastic_mpi.startup.process import prepare_process

    prepare_process()
    from elastic_mpi.doctor.job_trial import try_job

    reports = []
    for script in settings.scripts:
        report = Report(script.name, try_job(settings, script))
        reports.append(report)
        show(open_console(), [span(str(script), "bold"), *report_lines([report])])
    return 0 if is_healthy(reports) else 1

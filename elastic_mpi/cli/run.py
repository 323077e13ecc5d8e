"""Defines the flags of `elastic-mpi run`. `run_script` carries the command out."""

from __future__ import annotations

import os
import sys
from pathlib import Path

import click

from elastic_mpi.cli.options import GroupedCommand, settings_options
from elastic_mpi.config.settings import For, Settings, settings_for

EXAMPLES = """\b
Examples:
  elastic-mpi run sweep.py --its-own-flag
  elastic-mpi run --sections 3 --ranks 2 --preempt-every 10s sweep.py
  elastic-mpi run --sbatch section.sh --sections 0:8 sweep.py
"""


@click.command(
    cls=GroupedCommand, context_settings={"allow_interspersed_args": False}, epilog=EXAMPLES
)
@click.argument("script", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("arguments", nargs=-1, metavar="[ARGS]...")
@settings_options(*settings_for(~(For.SECTION | For.STANDBY)))
def command(settings: Settings, script: Path, arguments: tuple[str, ...]) -> int:
    """Start a pool, run a Python script on it, and stop the pool when the script ends.

    In SCRIPT, distributed.Client() with no arguments finds the pool. With --sbatch the workers run
    in Slurm jobs, and otherwise on this machine. The exit code is the script's.
    """
    folder = str(script.resolve().parent)
    # The scheduler and the workers unpickle tasks, and so import the modules beside the script.
    sys.path.insert(0, folder)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))

    from elastic_mpi.startup.process import prepare_process

    prepare_process()  # This checks Dask, which the next import needs.
    from elastic_mpi.cli.run_script import run_script

    return run_script(settings, [sys.executable, str(script), *arguments])

"""Defines `elastic-mpi scale`, which changes how many sections a running fleet keeps."""

from __future__ import annotations

import os
from typing import Any

import click

from elastic_mpi.cli.options import settings_options
from elastic_mpi.config import values
from elastic_mpi.config.settings import Settings, read
from elastic_mpi.core.text import counted
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.transport.control import request
from elastic_mpi.transport.scheduler_file import NotReady, read_contact

EXAMPLES = """\b
Examples:
  elastic-mpi scale 8
  elastic-mpi scale 0:20
  elastic-mpi scale --sbatch gpu.sh 0:2
  elastic-mpi scale --resume
"""


@click.command(epilog=EXAMPLES)
@click.argument("number", metavar="[N|MIN:MAX]", required=False)
@click.option("--sbatch", metavar="SCRIPT", help="Only this job script.  [default: each of them]")
@click.option("--resume", is_flag=True, help="Only resume paused submissions.")
@settings_options("scheduler_file")
def command(settings: Settings, number: str | None, sbatch: str | None, resume: bool) -> None:
    """Change how many sections the pool keeps submitted.

    With MIN:MAX the number grows and shrinks with the work that waits. If the pool has paused its
    submissions because jobs failed to start, this resumes them.
    """
    if number is None and not resume:
        raise click.UsageError("Give a number of sections, MIN:MAX or --resume.")
    low, high = (None, None) if number is None else read(values.SPAN, "The number", number)
    assert settings.scheduler_file is not None  # The flag has a default.
    try:
        contact = read_contact(settings.scheduler_file)
    except NotReady as error:
        raise ElasticMPIError(f"No pool is running: {error}. Check --scheduler-file.") from None
    chosen: dict[str, Any] = {"script": sbatch, "path": os.path.abspath(sbatch)} if sbatch else {}
    fleet = request(contact, "scale", minimum=low, maximum=high, **chosen)
    scripts = fleet["scripts"]
    if len(scripts) < 2:
        click.echo(f"The fleet {_describe_bounds(fleet, has_resumed=fleet['resumed'])}.")
        return
    for script in scripts:
        keeps = _describe_bounds(script, has_resumed=script["name"] in fleet["resumed_scripts"])
        click.echo(f"{script['name']} {keeps}{', but is paused' if script['paused'] else ''}.")


def _describe_bounds(bounds: dict[str, Any], *, has_resumed: bool) -> str:
    target = counted(bounds["maximum"], "section")
    if bounds["minimum"] < bounds["maximum"]:
        target = f"between {bounds['minimum']} and {target}"
    return f"{'has resumed, and ' if has_resumed else ''}keeps {target}"

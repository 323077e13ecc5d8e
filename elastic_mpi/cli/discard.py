"""Defines `elastic-mpi discard`, which deletes a pool's kept results."""

from __future__ import annotations

from pathlib import Path

import click

from elastic_mpi.cli.options import settings_options
from elastic_mpi.config.settings import Settings
from elastic_mpi.core.text import counted
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.store.folder import StateFolder
from elastic_mpi.store.results import discarding
from elastic_mpi.transport.control import request
from elastic_mpi.transport.lock import hold_lock
from elastic_mpi.transport.remote import read_pool_contact
from elastic_mpi.transport.scheduler_file import NotReady, is_listening

TIMEOUT = 120.0


@click.command()
@settings_options("scheduler_file", "state_dir")
def command(settings: Settings) -> None:
    """Delete the kept results and checkpoints of a pool, running or not.

    The next run then computes everything afresh. The history that status shows is not deleted. A
    running script keeps the results that it is using, but no later run reuses them.
    """
    file = settings.scheduler_file
    state = settings.state_folder
    assert file is not None and state is not None  # The flag has a default.
    try:
        contact = read_pool_contact(file)
    except NotReady:
        contact = None
    pools_state = Path(contact.state_dir) if contact and contact.state_dir else None
    if settings.state_dir is None:
        state = pools_state or state
    if contact and is_listening(contact):
        if pools_state and pools_state.resolve() != state.resolve():
            raise ElasticMPIError(
                f"The pool on {file} keeps its results in {pools_state}, not in {state}. Leave out "
                "--state-dir, or give the --scheduler-file of the pool that is meant."
            )
        counts = request(contact, "discard", timeout=TIMEOUT)
    else:
        counts = _discard_offline(file, state)
    click.echo(f"Discarded {discarding.in_words(counts)}.")
    if in_use := counts.get("in_use"):
        click.echo(f"A script is using {counted(in_use, 'other')}, which no later run will get.")


def _discard_offline(file: Path, state: Path) -> dict[str, int]:
    try:
        if not StateFolder.runs(state):
            raise ElasticMPIError(
                f"No pool has kept anything in {state}. Check --scheduler-file, and give "
                "--state-dir if the pool had one."
            )
        with hold_lock(file):
            return discarding.discard_all(state)
    except OSError as error:
        raise ElasticMPIError(f"Cannot discard the results in {state}: {error}.") from None

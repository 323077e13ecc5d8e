"""Defines `elastic_mpi.read_history`."""

from __future__ import annotations

import os
from typing import Any

from elastic_mpi.config import values
from elastic_mpi.config.settings import Settings, read
from elastic_mpi.views.overview import find_overview


def read_history(
    scheduler_file: str | os.PathLike[str] | None = None,
    *,
    state_dir: str | os.PathLike[str] | None = None,
    previous: int = 0,
    all_runs: bool = False,
) -> dict[str, Any]:
    """Return all that `status`, `explain` and `report` show, as plain dicts and lists.

    It asks the coordinator, or reads the journal if the pool has ended or crashed. The result is
    that of `status --json`, plus "stories" and each section's "changes" and "usage".

    >>> pandas.DataFrame(read_history("scheduler.json")["sections"])

    Parameters
    ----------
    scheduler_file
        The pool's scheduler file, which need not exist any more. By default the configured one,
        or scheduler.json.
    state_dir
        The pool's `--state-dir`, if it had one.
    previous
        How many runs to go back. Each start of a coordinator is one run.
    all_runs
        Whether "core_hours" adds up all runs in the state folder.

    Raises
    ------
    ElasticMPIError
        If there is neither a pool nor a journal.
    """
    settings = Settings.load(scheduler_file=scheduler_file, state_dir=state_dir)
    if settings.scheduler_file is None:
        settings = Settings.load(scheduler_file="scheduler.json", state_dir=state_dir)
    previous = read(values.COUNT, "previous", previous)
    return find_overview(settings, previous, all_runs=all_runs).to_data()

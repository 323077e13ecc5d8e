"""Defines `elastic_mpi.read_history` and `elastic_mpi.read_results`."""

from __future__ import annotations

import os
from typing import Any

from elastic_mpi.config import values
from elastic_mpi.config.settings import Settings, read
from elastic_mpi.views.kept_results import KeptResult, find_results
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
    settings = _settings_of(scheduler_file, state_dir)
    previous = read(values.COUNT, "previous", previous)
    return find_overview(settings, previous, all_runs=all_runs).to_data()


def read_results(
    scheduler_file: str | os.PathLike[str] | None = None,
    *,
    state_dir: str | os.PathLike[str] | None = None,
    previous: int = 0,
    all_runs: bool = False,
    inner: bool = False,
) -> list[KeptResult]:
    """Return the results that the state folder keeps, from whichever run, oldest first.

    It needs no pool, and changes nothing. Each record has `key`, `call`, `size`, `time`, `seconds`,
    `run` and `inner`. No value is read until its record's `load()` is called.

    >>> {result.call: result.load() for result in read_results("scheduler.json")}

    Parameters
    ----------
    scheduler_file
        The pool's scheduler file, which need not exist any more. By default the configured one,
        or scheduler.json.
    state_dir
        The pool's `--state-dir`, if it had one.
    previous
        How many of the latest runs to leave out. Each start of a coordinator is one run.
    all_runs
        Whether to include a result when a later one has the same key and call.
    inner
        Whether to include the results of inner tasks, which no client has asked for.

    Raises
    ------
    ElasticMPIError
        If there is no state folder, or it cannot be read.
    """
    settings = _settings_of(scheduler_file, state_dir)
    previous = read(values.COUNT, "previous", previous)
    return list(find_results(settings, previous, all_runs=all_runs, inner=inner).records())


def _settings_of(
    scheduler_file: str | os.PathLike[str] | None, state_dir: str | os.PathLike[str] | None
) -> Settings:
    settings = Settings.load(scheduler_file=scheduler_file, state_dir=state_dir)
    if settings.scheduler_file is None:
        return Settings.load(scheduler_file="scheduler.json", state_dir=state_dir)
    return settings

"""Defines `ElasticCluster`, which runs a coordinator and its fleet as a Dask cluster object."""

from __future__ import annotations

import asyncio
import dataclasses
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any

from distributed import Scheduler

from elastic_mpi.config import values
from elastic_mpi.config.settings import Settings, read
from elastic_mpi.core.history.fold import History
from elastic_mpi.core.text import counted
from elastic_mpi.engine.client.cluster_base import ClusterBase
from elastic_mpi.engine.compat.probe import require_dask
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.startup.own_fleet import for_own_fleet

if TYPE_CHECKING:
    from elastic_mpi.coordinator.service import Coordinator

_SHOWN_ROWS = 20


class ElasticCluster(ClusterBase):
    """A pool whose sections are Slurm jobs, or mpiruns on this machine.

    The unit of `sections`, `scale` and `adapt` is the section: one job, however many workers its
    script starts.

    Parameters
    ----------
    sbatch
        A job script that starts one section, or a list of them in which earlier ones are
        preferred. Without it the sections are local.
    sections
        How many to keep, or `(minimum, maximum)` to follow the backlog. The default is two local
        sections, or one job. It holds for each script, unless it is a list with an entry for each.
    asynchronous, loop, name
        As for any Dask cluster.
    **settings
        The flags of `elastic-mpi run`, such as `ranks=4`, `interface="ib0"` or `cache=True`.
        A local cluster deletes its results as it closes, unless it has `cache`, `resume`,
        `scheduler_file` or `state_dir`.

    Examples
    --------
    >>> with ElasticCluster("section.sh") as cluster, Client(cluster) as client:
    ...     cluster.adapt(maximum=8)
    ...     results = client.gather(client.map(simulate, parameters))
    """

    def __init__(
        self,
        sbatch: str | Path | Sequence[str | Path] | None = None,
        sections: int | tuple[int, int] | list[int | tuple[int, int]] | None = None,
        *,
        asynchronous: bool = False,
        loop: Any = None,
        name: str | None = None,
        **settings: Any,
    ) -> None:
        require_dask(for_cluster=True)
        self._settings = Settings.load(sbatch=sbatch, sections=sections, **settings)
        self._coordinator: Coordinator | None = None
        self._temporary: str | None = None
        super().__init__(asynchronous=asynchronous, loop=loop, name=name)

    @property
    def scheduler_file(self) -> Path | None:
        """The file through which `elastic-mpi status`, clients and other sections find the pool."""
        return self._settings.scheduler_file

    @property
    def dashboard_link(self) -> str:
        return (self._coordinator and self._coordinator.journal.history.pool.dashboard) or ""

    def scale(
        self, n: int | None = None, *, jobs: int | None = None, sbatch: str | Path | None = None
    ) -> Any:
        """Keep `n` sections of the script `sbatch`, or of each, and resume it if it has paused.

        `jobs` is dask-jobqueue's name for `n`.
        """
        number = read(values.COUNT, "The number of sections", _either(n, jobs))
        return self._set_bounds(number, number, sbatch)

    def adapt(  # type: ignore[override]
        self,
        *,
        minimum: int | None = None,
        maximum: int | None = None,
        minimum_jobs: int | None = None,
        maximum_jobs: int | None = None,
        sbatch: str | Path | None = None,
    ) -> Any:
        """Follow the backlog between two numbers of sections. The rest is as for `scale`."""
        most = _either(maximum, maximum_jobs)
        if most is None:
            raise ElasticMPIError("adapt() needs a maximum, as in adapt(maximum=8).")
        least = _either(minimum, minimum_jobs) or 0
        least, most = read(values.SPAN, "minimum:maximum", f"{least}:{most}")
        return self._set_bounds(least, most, sbatch)

    def _set_bounds(self, minimum: int, maximum: int, sbatch: str | Path | None) -> Any:
        script = (str(sbatch), os.path.realpath(sbatch)) if sbatch else ()
        if self._starting is None and sbatch:
            raise ElasticMPIError("Await the cluster before you scale one of its scripts.")
        if self._starting is None:  # An asynchronous cluster has not been awaited yet.
            self._settings = dataclasses.replace(self._settings, sections=((minimum, maximum),))
            return self._done()
        fleet = self._running_coordinator().fleet
        return self._run_on_loop(lambda: fleet.scale(minimum, maximum, *script))

    def _running_coordinator(self) -> Coordinator:
        if self._coordinator is None or self._coordinator.journal.history.pool.ended_at:
            raise ElasticMPIError("This cluster's pool is not running. Make a new ElasticCluster.")
        return self._coordinator

    async def _start_pool(self) -> Scheduler:
        # This import needs a Dask that has passed the probe.
        from elastic_mpi.coordinator.service import Coordinator

        self._settings = await asyncio.to_thread(self._complete_settings)
        coordinator = Coordinator(self._settings, local_fleet=not self._settings.sbatch)
        await coordinator.start()
        self._coordinator = coordinator
        return coordinator.scheduler

    def _complete_settings(self) -> Settings:
        """Choose a scheduler file if none was given, and check the settings. This uses the disk."""
        settings = self._settings
        if settings.scheduler_file is None:
            if not (settings.sbatch or settings.reuses):  # No job or later run needs to find it.
                self._temporary = tempfile.mkdtemp(prefix="elastic-mpi-")
            path = Path(self._temporary or Path.cwd(), "scheduler.json")
            settings = dataclasses.replace(settings, scheduler_file=path)
        return for_own_fleet(settings)

    async def _stop_pool(self) -> None:
        if self._coordinator:
            is_lasting = not self._temporary or self._settings.state_dir is not None
            reason = "the program that started it has closed it"
            await self._coordinator.stop(reason, saves_results=is_lasting)
        if self._temporary:
            await asyncio.to_thread(shutil.rmtree, self._temporary, ignore_errors=True)

    def _check_workers_can_come(self) -> None:
        if cause := self._running_coordinator().fleet.paused:
            raise ElasticMPIError(
                f"The fleet has paused after failed starts. Fix the cause, then call scale() or "
                f"adapt() to resume it. {cause}"
            )

    def _fleet_html(self) -> str:
        if self._coordinator is None:
            return ""
        return "".join(_fleet_rows(History.from_dict(self._coordinator.journal.snapshot())))


def _either(value: int | None, alias: int | None) -> int | None:
    if value is not None and alias is not None:
        raise ElasticMPIError("A section is a job, so give the number only once.")
    return alias if value is None else value


def _fleet_rows(history: History) -> Iterator[str]:
    def row(subject: str, text: str) -> str:
        cell = '<td style="text-align: left; white-space: pre-wrap;">'
        return f"<tr>{cell}<strong>{escape(subject)}</strong></td>{cell}{escape(text)}</td></tr>"

    scripts = history.fleet.get("scripts", ()) if history.fleet else ()
    for fleet in scripts if len(scripts) > 1 else filter(None, [history.fleet]):
        bounds = f" (between {fleet['minimum']} and {fleet['maximum']})"
        wanted = counted(fleet["wanted"], "section")
        target = f"wants {wanted}{bounds if fleet['minimum'] < fleet['maximum'] else ''}"
        yield row(fleet.get("name", "Fleet"), target)
        if fleet["paused"]:
            yield row("Paused", fleet["paused"])
    live = [
        (section.id, f"{section.state}, {counted(section.workers, 'worker')}")
        for section in history.sections.values()
        if not section.ended_at
    ] + [
        (f"Job {job.job or ''}", ", ".join(filter(None, [job.state, job.reason])))
        for job in history.jobs.values()
        if not (job.joined or job.ended_at)
    ]
    yield from (row(*pair) for pair in live[:_SHOWN_ROWS])
    if len(live) > _SHOWN_ROWS:
        yield row("", f"and {len(live) - _SHOWN_ROWS} more")

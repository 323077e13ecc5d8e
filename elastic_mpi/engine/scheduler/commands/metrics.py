"""Serves the pool's counters on the scheduler's Prometheus route, `/metrics`.

elastic_mpi_sections               by state
elastic_mpi_jobs_pending
elastic_mpi_fleet_paused
elastic_mpi_tasks_total            by outcome: finished, repeated or failed
elastic_mpi_attempts_total         those that gave no result, by verdict
elastic_mpi_compute_seconds_total  by outcome: useful, repeated, lost or failed
elastic_mpi_kept_results
elastic_mpi_kept_bytes
elastic_mpi_reused_results
"""

from __future__ import annotations

import contextlib
import importlib.util
import weakref
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from msgspec.structs import asdict

from elastic_mpi.core.history.fold import History
from elastic_mpi.core.pool.attempts import Verdict
from elastic_mpi.core.pool.sections import SectionState
from elastic_mpi.engine.compat import patches

if TYPE_CHECKING:
    from prometheus_client.core import Metric

    from elastic_mpi.store.journal.events import Journal


class _PoolCollector:
    """Collects the metrics of the newest pool, because Dask has one registry for the process."""

    journal: weakref.ref[Journal] | None = None

    def collect(self) -> Iterator[Metric]:
        if self.journal and (journal := self.journal()):
            yield from _metrics(journal.history)


_collector = _PoolCollector()


def add_metrics(journal: Journal) -> None:
    """Serve the metrics of this journal's pool.

    This does nothing without prometheus_client. Dask's own route then says what to install.
    """
    if importlib.util.find_spec("prometheus_client"):
        _collector.journal = weakref.ref(journal)
        patches.for_schedulers.apply(_registered)


@contextlib.contextmanager
def _registered() -> Iterator[None]:
    from prometheus_client import REGISTRY

    REGISTRY.register(_collector)
    yield
    REGISTRY.unregister(_collector)


def _metrics(history: History) -> Iterator[Metric]:
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

    def counter(name: str, text: str, label: str, values: Mapping[str, float]) -> Metric:
        family = CounterMetricFamily(f"elastic_mpi_{name}", text, labels=[label])
        for value, number in values.items():
            family.add_metric([str(value)], number)
        return family

    def gauge(name: str, text: str, value: float) -> Metric:
        return GaugeMetricFamily(f"elastic_mpi_{name}", text, value=value)

    totals = history.totals
    sections = GaugeMetricFamily("elastic_mpi_sections", "Sections by state", labels=["state"])
    for state in SectionState:
        sections.add_metric([state.value], history.section_counts[state])
    yield sections
    jobs = Counter(job.state for job in history.jobs.values())
    yield gauge("jobs_pending", "Jobs of the fleet that wait in the queue", jobs["pending"])
    paused = bool(history.fleet and history.fleet["paused"])
    yield gauge("fleet_paused", "1 while the fleet submits nothing after failed starts", paused)
    yield counter(
        "tasks",
        "Tasks that have ended",
        "outcome",
        {outcome: totals.tasks.get(outcome, 0) for outcome in ("finished", "repeated", "failed")},
    )
    yield counter(
        "attempts",
        "Attempts that gave no result",
        "verdict",
        {verdict: totals.attempts.get(verdict, 0) for verdict in Verdict},
    )
    yield counter("compute_seconds", "Time spent in tasks", "outcome", asdict(history.compute))
    yield gauge("kept_results", "Results kept outside the sections", totals.kept.get("results", 0))
    yield gauge("kept_bytes", "Size of the kept results", totals.kept.get("bytes", 0))
    yield gauge("reused_results", "Results taken from earlier runs", totals.kept.get("reused", 0))

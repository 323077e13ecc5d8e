"""Runs the checks on every rank, and brings their findings together on the first."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import resource
import socket
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from rich.text import Text

from elastic_mpi.config.settings import Settings
from elastic_mpi.core.text import counted
from elastic_mpi.doctor import mpi
from elastic_mpi.doctor.dask import check_dask, dask_findings
from elastic_mpi.doctor.network import network_findings
from elastic_mpi.doctor.speed import measure_imports, measure_scratch
from elastic_mpi.section.startup import preflight
from elastic_mpi.site.checks import surroundings
from elastic_mpi.site.checks.refusal import rank_and_size
from elastic_mpi.site.checks.surroundings import Finding, Level
from elastic_mpi.views.terminal import line, span, state, table

ORDER = (
    *("job", "MPI", "flags", "shares", "binding", "GPUs", "interface", "coordinator"),
    *("key", "versions", "state folder", "scratch", "imports", "open files", "warning", "log"),
    *("Dask", "behaviour", "hooks"),
)
HOSTS_NAMED = 3


@dataclass(frozen=True)
class Report:
    """The findings of one rank, or of one job script."""

    host: str
    findings: list[Finding]


def examine(settings: Settings) -> list[Report]:
    """Run the checks. The first rank gets the reports of all, and the others get none."""
    launcher = mpi.launched_by()
    rank, launched = rank_and_size()
    host = socket.gethostname()
    size = 1
    trouble = None
    with contextlib.closing(mpi.WorldCheck()) as world:
        try:
            library = world.library()
        except mpi.MPIFailure as failure:
            return _report_without_mpi(settings, rank, mpi.check_missing(failure))
        family = mpi.family_of(library)
        try:
            if launcher in (mpi.OPEN_MPI, mpi.MPICH) and family not in (None, launcher):
                # Trying would abort it, and the launcher would kill the doctor with it.
                raise mpi.MPIFailure("cannot start under this launcher")
            mpi_rank, size = world.start()
            if size < launched:
                raise mpi.MPIFailure(f"tells each of {launched} ranks that it is alone")
            hosts = world.allgather(host)
            findings = list(_rank_findings(settings))
            if hosts.index(host) == mpi_rank:
                findings += _host_findings(settings, len(set(hosts)))
            reports = world.allgather(Report(host, findings))
        except mpi.MPIFailure as failure:
            trouble = str(failure)
    verdict = mpi.check_launcher(library, launcher, trouble, size)
    if trouble:
        return _report_without_mpi(settings, rank, verdict)
    reports[0].findings.append(verdict if launcher or size > 1 else mpi.check_path(library))
    return reports if mpi_rank == 0 else []


def examine_dask() -> list[Report]:
    """Check only Dask. That needs no MPI, so under a launcher only the first rank does it."""
    return [] if rank_and_size()[0] else [Report(socket.gethostname(), list(dask_findings()))]


def _report_without_mpi(settings: Settings, rank: int, verdict: Finding) -> list[Report]:
    """Report on the first rank's host alone, because the ranks cannot exchange their findings."""
    if rank:
        return []
    findings = [verdict, *_rank_findings(settings), *_host_findings(settings, hosts=1)]
    return [Report(socket.gethostname(), findings)]


def _rank_findings(settings: Settings) -> Iterator[Finding]:
    cores = len(os.sched_getaffinity(0))
    if settings.nthreads:
        yield surroundings.check_binding(settings.nthreads, cores)
    else:
        text = f"A rank may use {counted(cores, 'core')}, and runs no more threads than that."
        yield Finding("binding", Level.OK, text)
    yield surroundings.check_open_files(resource.getrlimit(resource.RLIMIT_NOFILE)[1])


def _host_findings(settings: Settings, hosts: int) -> Iterator[Finding]:
    yield from network_findings(settings, hosts=hosts)
    yield measure_scratch(surroundings.scratch_folder(settings))
    yield measure_imports()
    yield check_dask()
    # Add whatever else a section would refuse, leaving out what has a finding of its own above.
    rest = dataclasses.replace(settings, scheduler=False, interface=None, local_directory=None)
    for problem in preflight.problems(rest, rank=0, size=rank_and_size()[1], leads=False):
        yield Finding("flags", Level.PROBLEM, problem)


def is_healthy(reports: list[Report]) -> bool:
    return all(f.level is not Level.PROBLEM for report in reports for f in report.findings)


def report_lines(reports: list[Report]) -> list[Text]:
    """Lay out the findings, each once, however many ranks have made it."""
    groups: dict[tuple[str, Level, str], list[tuple[str, Finding]]] = defaultdict(list)
    for report in reports:
        for finding in report.findings:
            # Measurements differ from host to host, but trouble with one fix is one trouble.
            is_distinct = finding.level is Level.PROBLEM or finding.check == "behaviour"
            advice = finding.fix or (finding.text if is_distinct else "")
            groups[finding.check, finding.level, advice].append((report.host, finding))
    several = len({report.host for report in reports}) > 1
    rows: list[tuple[Text | str, ...]] = []
    for (check, level, _), found in sorted(groups.items(), key=lambda g: ORDER.index(g[0][0])):
        finding = found[0][1]
        hosts = list(dict.fromkeys(host for host, _ in found))
        where = f"On {_listed(hosts)}: " if several and level is not Level.OK else ""
        rows.append((state(level), check, where + finding.text))
        if finding.fix:
            rows.append(("", "", line(span("Fix: ", "bold"), finding.fix)))
    problems = sum(level is Level.PROBLEM for _, level, _ in groups)
    warnings = sum(level is Level.WARNING for _, level, _ in groups)
    summary = f"{counted(problems, 'problem')} and {counted(warnings, 'warning')}."
    return [*table(rows), Text(), span(summary, "bold")]


def _listed(hosts: list[str]) -> str:
    more = len(hosts) - HOSTS_NAMED
    return ", ".join(hosts[:HOSTS_NAMED]) + (f" and {more} more" if more > 0 else "")

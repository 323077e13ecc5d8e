"""Run the checks on every rank, and bring their findings together on the first."""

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
from elastic_mpi.section import preflight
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
    """One rank's findings."""

    host: str
    findings: list[Finding]


def examine(settings: Settings) -> list[Report]:
    """Every rank's report on the first rank, and nothing on the others."""
    launcher, (rank, launched) = mpi.launched_by(), rank_and_size()
    host, size, trouble = socket.gethostname(), 1, None
    with contextlib.closing(mpi.WorldCheck()) as world:
        try:
            library = world.library()
        except mpi.MPIFailure as failure:
            return _alone(settings, rank, mpi.check_missing(failure))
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
        return _alone(settings, rank, verdict)
    reports[0].findings.append(verdict if launcher or size > 1 else mpi.check_path(library))
    return reports if mpi_rank == 0 else []


def examine_dask() -> list[Report]:
    """It needs no MPI, so under a launcher the first rank speaks for all."""
    return [] if rank_and_size()[0] else [Report(socket.gethostname(), list(dask_findings()))]


def _alone(settings: Settings, rank: int, verdict: Finding) -> list[Report]:
    """Without MPI the first rank speaks for all, and only of its own host."""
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
    # All else that a section would refuse, less what has a finding of its own above.
    rest = dataclasses.replace(settings, scheduler=False, interface=None, local_directory=None)
    for problem in preflight.problems(rest, rank=0, size=rank_and_size()[1], leads=False):
        yield Finding("flags", Level.PROBLEM, problem)


def is_healthy(reports: list[Report]) -> bool:
    return all(f.level is not Level.PROBLEM for report in reports for f in report.findings)


def report_lines(reports: list[Report]) -> list[Text]:
    """Each finding once, however many ranks made it."""
    groups: dict[tuple[str, Level, str], list[tuple[str, Finding]]] = defaultdict(list)
    for report in reports:
        for finding in report.findings:
            # Measurements differ from host to host, but trouble with one fix is one trouble.
            is_distinct = finding.level is Level.PROBLEM or finding.check == "behaviour"
            advice = finding.fix or finding.text * is_distinct
            groups[finding.check, finding.level, advice].append((report.host, finding))
    several = len({report.host for report in reports}) > 1
    rows: list[tuple[Text | str, ...]] = []
    for (check, level, _), found in sorted(groups.items(), key=lambda g: ORDER.index(g[0][0])):
        finding, hosts = found[0][1], list(dict.fromkeys(host for host, _ in found))
        where = f"On {_listed(hosts)}: " if several and level is not Level.OK else ""
        rows.append((state(level), check, where + finding.text))
        if finding.fix:
            rows.append(("", "", line(span("Fix: ", "bold"), finding.fix)))
    problems, warnings = (
        sum(key[1] is lv for key in groups) for lv in (Level.PROBLEM, Level.WARNING)
    )
    summary = f"{counted(problems, 'problem')} and {counted(warnings, 'warning')}."
    return [*table(rows), Text(), span(summary, "bold")]


def _listed(hosts: list[str]) -> str:
    more = len(hosts) - HOSTS_NAMED
    return ", ".join(hosts[:HOSTS_NAMED]) + (f" and {more} more" if more > 0 else "")

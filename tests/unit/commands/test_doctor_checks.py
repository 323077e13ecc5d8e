"""Tests the doctor's findings that this machine cannot be made to produce."""

from pathlib import Path

import pytest

from elastic_mpi.doctor import mpi
from elastic_mpi.doctor.examination import Report, is_healthy, report_lines
from elastic_mpi.doctor.network import check_interface
from elastic_mpi.doctor.speed import check_import_time, check_scratch_speed
from elastic_mpi.site.checks.surroundings import Finding, Level, check_scratch

INTERFACES = {"eth0": "10.0.0.2", "ib0": "10.1.0.2", "lo": "127.0.0.1"}
MOUNTS = {"/": "xfs", "/home": "nfs4", "/home/local": "tmpfs", "/work": "fuse.glusterfs"}


@pytest.mark.parametrize(
    ("chosen", "route", "hosts", "level", "words"),
    [
        ("ib0", "10.1.0.2", 2, Level.OK, "ib0"),
        (None, "10.1.0.2", 2, Level.OK, "ib0"),
        ("lo", None, 1, Level.OK, "lo"),
        (None, None, 1, Level.WARNING, "--interface ib0"),
        ("eth0", "10.1.0.2", 1, Level.WARNING, "--interface ib0"),
        ("lo", None, 2, Level.PROBLEM, "cannot reach workers on lo"),
        ("lo", "10.1.0.2", 1, Level.PROBLEM, "--interface ib0"),
        ("ib1", None, 1, Level.PROBLEM, "eth0 (10.0.0.2), ib0 (10.1.0.2)"),
    ],
)
def test_interface(chosen, route, hosts, level, words):
    finding = check_interface(chosen, INTERFACES, route, hosts)
    assert finding.level is level
    assert words in finding.text + finding.fix


@pytest.mark.parametrize(
    ("folder", "words"),
    [
        ("/tmp", "is local"),
        ("/home/me", "network file system"),
        ("/home/local/me", "is in memory"),
        ("/work", "network file system"),
    ],
)
def test_scratch_that_is_not_on_a_local_disk(folder, words):
    finding = check_scratch(Path(folder), MOUNTS)
    assert (words in finding.text, finding.level == "ok") == (True, words == "is local")


@pytest.mark.parametrize(
    ("speed", "latency", "level"),
    [(1e9, 1e-4, "ok"), (1e6, 1e-4, "warning"), (1e9, 0.1, "warning")],
)
def test_slow_scratch(speed, latency, level):
    finding = check_scratch_speed(check_scratch(Path("/tmp"), MOUNTS), speed, latency)
    assert (finding.level, "--local-directory" in finding.fix) == (level, level == "warning")


def test_slow_imports():
    assert check_import_time(2).level is Level.OK
    assert "local disk" in check_import_time(40).fix


@pytest.mark.parametrize(
    ("library", "fix"),
    [
        ("Open MPI v5.0.11, package: Open MPI", "--mpi=pmix"),
        ("MPICH Version:\t4.2.0", "--mpi=pmi2"),
        ("Intel(R) MPI Library 2021.11 for Linux* OS", "--mpi=pmi2"),
        ("Unheard-of MPI 1.0", "srun --mpi=list"),
    ],
)
def test_srun_with_the_wrong_plugin(library, fix):
    assert fix in mpi.check_launcher(library, "srun", "tells each rank that it is alone", 1).fix


def test_a_finding_is_shown_once_and_names_the_hosts_that_have_it():
    def report(number):
        broken = Finding("key", Level.PROBLEM, "No key.", "Copy it.")
        return Report(
            f"n{number}", [check_import_time(1 + number / 100), *[broken] * (number > 94)]
        )

    reports = [report(number) for number in range(100)]
    assert [" ".join(line.plain.split()) for line in report_lines(reports)] == [
        "problem key On n95, n96, n97 and 2 more: No key.",
        "Fix: Copy it.",
        "ok imports Importing Dask takes 1s.",
        "",
        "1 problem and 0 warnings.",
    ]
    assert is_healthy(reports[:95]) and not is_healthy(reports)

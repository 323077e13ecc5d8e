import asyncio
import threading
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from elastic_mpi.doctor import job_findings, job_probe
from elastic_mpi.doctor.job_probe import WorkerFacts
from elastic_mpi.doctor.speed import measure_state_folder
from elastic_mpi.site.checks import surroundings

WORKER = WorkerFacts("n1", 1, 10**9, frozenset(range(8)), (), {}, None)


@pytest.mark.parametrize(
    ("seen", "offered", "level", "words"),
    [
        ([(), ()], {}, "ok", "see none"),
        ([(), ()], {"GPU": 1}, "warning", "--gpus"),
        ([("0",), ("1",)], {"GPU": 1}, "ok", "see: 0; 1"),
        ([("0",), ("1",)], {}, "warning", "--gpus-per-worker"),
        ([("0", "1"), ("0", "1")], {"GPU": 1}, "warning", "crowd"),
    ],
)
def test_gpus(seen, offered, level, words):
    finding = job_findings.check_gpus(
        [replace(WORKER, gpus=ids, resources=offered) for ids in seen]
    )
    assert (finding.level, words in finding.text + finding.fix) == (level, True)


@pytest.mark.parametrize(("cores", "advice"), [(1, "Lower"), (2, ""), (56, "Unless")])
def test_shares(cores, advice):
    shares, _ = job_findings.check_shares([WORKER] * 2, cores)
    assert shares.fix.partition(" ")[0] == advice


def test_a_state_folder_that_is_not_the_coordinators(tmp_path):
    finding = measure_state_folder(tmp_path)
    assert (finding.level, "--state-dir" in finding.fix) == ("problem", True)


def test_a_script_that_names_another_scheduler_file():
    own, trial = Path("/pool/scheduler.json"), Path("/pool/doctor/scheduler.json")
    assert not list(job_findings.check_scheduler_file(str(own), own, trial))
    [finding] = job_findings.check_scheduler_file("/elsewhere.json", own, trial)
    assert "/elsewhere.json" in finding.text


@pytest.mark.parametrize(
    ("log", "checks"),
    [
        (None, ["state folder", "job"]),
        ("Waiting: the scheduler file s.json does not exist [no-file]", ["state folder", "job"]),
        ("Waiting: nothing answers at node:1 [no-answer]", ["coordinator", "job"]),
        ("Waiting: not there yet [no-file]\nGave up: silence [no-answer]", ["coordinator", "job"]),
        ("The licence server does not answer", ["job"]),
        ("echo: the scheduler file is s.json", ["job"]),
        ("mesh.h5 cannot be read", ["job"]),
    ],
)
def test_a_job_that_did_not_join_is_diagnosed_from_its_log(tmp_path, log, checks):
    path = tmp_path / "job.out"
    if log:
        path.write_text(log)
    findings = job_findings.diagnose_failed_join("It ended", str(path), tmp_path)
    assert [finding.check for finding in findings] == checks


def test_a_worker_reads_its_versions_off_its_event_loop(tmp_path, monkeypatch):
    threads = []

    def package_versions():
        threads.append(threading.current_thread())
        return {}

    monkeypatch.setattr(surroundings, "package_versions", package_versions)
    worker = SimpleNamespace(local_directory=tmp_path / "worker")
    asyncio.run(job_probe.host_findings(tmp_path, {}, worker))
    assert threads and threading.current_thread() not in threads

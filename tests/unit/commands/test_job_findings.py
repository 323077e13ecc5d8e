from dataclasses import replace
from pathlib import Path

import pytest

from elastic_mpi.doctor import job_findings
from elastic_mpi.doctor.job_probe import WorkerFacts
from elastic_mpi.doctor.speed import measure_state_folder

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

import socket

import pytest

from elastic_mpi.config.settings import Settings
from elastic_mpi.section.startup import preflight
from elastic_mpi.site.checks.refusal import rank_and_size


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "plain").write_text("not PEM")
    (tmp_path / "windows.sh").write_bytes(b"#!/bin/sh\r\nmpirun elastic-mpi\r\n")


@pytest.fixture
def taken_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server.getsockname()[1]


def problems(size=2, leads=True, local_workers=1, **given):
    settings = Settings.load(**{"scheduler_file": "s.json", "interface": "lo", **given})
    return preflight.problems(settings, rank=0, size=size, leads=leads, local_workers=local_workers)


def test_a_sound_launch_has_none():
    assert problems(worker_options={"lifetime": "1h"}, local_directory="not/yet") == []


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"interface": "ib7"}, ["--interface 'ib7'", "lo (127.0.0.1)"]),
        ({"scheduler_file": "."}, ["--scheduler-file", "is a folder"]),
        ({"scheduler_file": "plain/s.json"}, ["--scheduler-file", "plain is no folder"]),
        ({"scheduler_file": "missing/s.json"}, ["--scheduler-file", "does not exist"]),
        ({"local_directory": "plain/scratch"}, ["--local-directory", "not a writable folder"]),
        ({"preload": "missing.py"}, ["--preload missing.py"]),
        ({"preload": "no_such_module"}, ["--preload no_such_module"]),
        ({"worker_class": "distributed.Wrker"}, ["--worker-class", "Wrker"]),
        ({"tls_ca_file": "missing.pem"}, ["--tls-ca-file", "not a readable file"]),
        ({"tls_ca_file": "plain"}, ["--tls-ca-file", "PEM"]),
        ({"protocol": "tls"}, ["--protocol tls needs --tls-ca-file"]),
        ({"sbatch": "windows.sh"}, ["--sbatch", "CRLF"]),
        ({"size": 1}, ["found 1 MPI ranks but needs 2", "--inclusive-workers"]),
        ({"size": 3, "scheduler_rank": 3}, ["needs 4", "lower --scheduler-rank"]),
    ],
)
def test_each_problem_is_one_message_that_names_its_flag(given, words):
    (problem,) = problems(**given)
    assert [word for word in words if word not in problem] == []


def test_a_joining_section_may_come_before_the_folder_of_its_file():
    assert problems(size=1, leads=False, scheduler=False, scheduler_file="missing/s.json") == []


def test_ports_in_use(taken_port):
    (problem,) = problems(scheduler_port=taken_port)
    assert f"--scheduler-port {taken_port} is in use" in problem
    (problem,) = problems(worker_port=f"{taken_port - 1}:{taken_port}", local_workers=2)
    assert "workers need 2" in problem


def test_mpirun_in_a_slurm_job_is_believed_before_slurm():
    step = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "2"}
    assert rank_and_size(step) == (0, 2)
    assert rank_and_size({**step, "PMI_RANK": "5", "PMI_SIZE": "8"}) == (5, 8)
    # The batch shell has these variables, and is no rank.
    assert rank_and_size({"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}) == (0, 1)

"""Tests the Slurm back end with stand-in commands, for answers that real Slurm will not give."""

import asyncio
import re

import pytest

from elastic_mpi.config.settings import Settings
from elastic_mpi.core.fleet.jobs import Phase
from elastic_mpi.core.pool.sections import Cause
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.fleet import slurm, squeue
from elastic_mpi.fleet.backend import BackendError, NoAnswer, TryLater
from elastic_mpi.fleet.inheritance import without_own_job

POLICY = (
    "sbatch: error: Batch job submission failed: Job violates accounting/QOS policy "
    "(job submit limit, user's size and/or time limits)"
)


def record(**values):
    row = dict.fromkeys(squeue.FIELDS, "N/A") | {"JobID": "7", "WorkDir": "/w", "Reason": "None"}
    return squeue.UNIT.join((row | values).values()) + squeue.RECORD + "\n"


def parsed(**values):
    (listing,) = squeue.parse(record(**values), now=1000)
    return listing


@pytest.mark.parametrize(
    ("values", "phase", "cause"),
    [
        ({"State": "NODE_FAIL"}, Phase.ENDED, Cause.NODE_FAILURE),
        ({"State": "OUT_OF_MEMORY"}, Phase.ENDED, Cause.OUT_OF_MEMORY),
        ({"State": "TIMEOUT"}, Phase.ENDED, Cause.TIME_LIMIT),
        ({"State": "FAILED", "PreemptTime": "990"}, Phase.ENDED, Cause.PREEMPTED),
        ({"State": "COMPLETED", "PreemptTime": "990"}, Phase.ENDED, Cause.PREEMPTED),
        ({"State": "CONFIGURING"}, Phase.QUEUED, None),
        ({"State": "REQUEUE_HOLD"}, Phase.QUEUED, None),
        ({"State": "PENDING", "Reason": "launch failed requeued held"}, Phase.STUCK, None),
        ({"State": "PENDING", "Reason": "launch_failed_requeued_held"}, Phase.STUCK, None),
    ],
)
def test_states(values, phase, cause):
    listing = parsed(**values)
    assert (listing.phase, listing.cause) == (phase, cause)


@pytest.mark.parametrize(
    ("code", "words"),
    [("768", "code 3"), ("3:0", "code 3"), ("9", "signal 9"), ("0:9", "signal 9")],
)
def test_exit_codes_in_both_notations(code, words):
    assert parsed(State="FAILED", exit_code=code).detail.endswith(words)


def test_free_text_banners_and_unknown_states_do_no_harm():
    odd = record(State="PENDING", Reason="a, b|c", Comment="x\ny elastic-mpi:f.i.1", Name="|\n")
    output = "CLUSTER: other\n" + odd + record(State="INVENTED_LATER") + "8\x1fcut off"
    (listing,) = squeue.parse(output, now=0)
    assert (listing.id, listing.detail, listing.ticket) == ("7", "a, b|c", "f.i.1")


@pytest.fixture
def stand_in(stand_in):
    for name in ("sbatch", "squeue", "scancel", "scontrol", "sinfo"):
        stand_in(name, "exit 0")
    return stand_in


@pytest.fixture
def script(tmp_path):
    (path := tmp_path / "section.sh").write_text("#!/bin/sh\n")
    return path


def submit(script, excluded=(), **settings):
    backend = slurm.Slurm(Settings.load(sbatch=script, **settings))
    return asyncio.run(backend.submit(script, "f.i.1", excluded))


@pytest.mark.parametrize(
    ("said", "kind"),
    [
        (f"sbatch: error: QOSMaxSubmitJobPerUserLimit\n{POLICY}", TryLater),
        (f"sbatch: error: AssocMaxSubmitJobLimit\n{POLICY}", TryLater),
        ("Unable to contact slurm controller (connect failure)", TryLater),
        (f"sbatch: error: QOSMaxWallDurationPerJobLimit\n{POLICY}", BackendError),
        (f"sbatch: error: QOSGrpSubmitJobsLimit\n{POLICY}", TryLater),
        (f"sbatch: error: QOSMinNode\n{POLICY}", BackendError),
        (f"sbatch: error: QOSMaxGRESPerUser\n{POLICY}", BackendError),
        (f"sbatch: error: AssocGrpBillingMinutes\n{POLICY}", BackendError),
        (POLICY, BackendError),
        ("Batch job submission failed: Socket timed out on send/recv operation", NoAnswer),
    ],
)
def test_refusals_are_told_apart(stand_in, script, said, kind):
    stand_in("sbatch", f'echo "{said}" >&2; exit 1')
    with pytest.raises(BackendError, match=said.split()[-1].rstrip(")")) as caught:
        submit(script)
    assert type(caught.value) is kind


def test_an_sbatch_that_hangs_is_ended_and_may_have_been_accepted(stand_in, script, monkeypatch):
    monkeypatch.setattr(slurm, "SUBMIT_TIMEOUT", 0.2)
    stand_in("sbatch", "sleep 1000")
    with pytest.raises(NoAnswer, match="did not answer"):
        submit(script)


@pytest.mark.parametrize(
    "answer", ["42", "42;other", "Welcome, user 7\n--> OK\nSubmitted batch job 42"]
)
def test_the_job_id_is_found_in_what_a_wrapper_prints(stand_in, script, answer):
    stand_in("sbatch", f'echo "{answer}"')
    assert submit(script) == "42"


def test_the_script_keeps_its_own_comment_and_exclusions(stand_in, script, tmp_path):
    script.write_text("#!/bin/sh\n#SBATCH -x old[1-2] --comment='my sweep'\ntrue\n#SBATCH -x no\n")
    stand_in("sinfo", "echo node4 gpu4; echo node5 gpu5")
    stand_in("sbatch", f'printf "%s\\n" "$@" > {tmp_path}/argv; echo 1')
    submit(script, excluded={"gpu5.example", "unknown"})
    assert (tmp_path / "argv").read_text().splitlines()[1:] == [
        "--comment=my sweep elastic-mpi:f.i.1",
        "--exclude=old[1-2],node5",
        str(script),
    ]


def test_a_job_inherits_the_settings_but_not_the_coordinators_job(
    stand_in, script, tmp_path, monkeypatch
):
    given = {"scheduler_file": tmp_path / "it's é", "preload": ["a", "b"], "nanny": False}
    given |= {"worker_options": {"x": True}, "resources": "GPU=1", "memory_limit": "1GB"}
    for name in ("SLURM_JOB_ID", "SLURM_MEM_PER_CPU", "SLURM_CONF"):
        monkeypatch.setenv(name, "1")
    stand_in("sbatch", f"env -0 > {tmp_path}/env; echo 1")
    submit(script, **given)
    seen = dict(line.split("=", 1) for line in (tmp_path / "env").read_text().split("\0")[:-1])
    assert [name for name in seen if name.startswith("SLURM_")] == ["SLURM_CONF"]

    import dask.config

    wanted = Settings.load(scheduler=False, **given)
    with dask.config.set(dask.config.collect_env(seen)):
        assert Settings.load() == wanted


@pytest.mark.parametrize(
    ("line", "advice"),
    [("-a 1-4", "--sections"), ("--wait", "Remove"), ("-M far", "SLURM_CLUSTERS")],
)
def test_a_script_whose_jobs_could_not_be_followed_is_refused(stand_in, script, line, advice):
    script.write_text(f"#!/bin/sh\n#SBATCH {line}\n")
    with pytest.raises(ElasticMPIError, match=advice):
        slurm.Slurm(Settings.load(sbatch=script)).check()


def test_a_job_missing_from_squeue_has_ended_only_if_slurm_denies_its_id(stand_in):
    stand_in(
        "scontrol",
        'case $3 in 1) exit 0;; 2) echo "Socket timed out";; 3) echo "Invalid job id specified";; '
        "esac >&2; exit 1",
    )
    listings = asyncio.run(slurm.Slurm(Settings.load()).query(["1", "2", "3"]))
    assert [(listing.id, listing.phase) for listing in listings] == [("3", Phase.ENDED)]


@pytest.mark.parametrize(
    ("line", "variable", "kept"),
    [("--export=NONE", "", []), ("--export=ALL", "nil", []), ("--export A,B=1", "", ["A", "B=1"])],
)
def test_the_fleets_variables_are_added_to_a_narrow_export(
    stand_in, script, tmp_path, monkeypatch, line, variable, kept
):
    script.write_text(f"#!/bin/sh\n#SBATCH {line}\n")
    monkeypatch.setenv("SBATCH_EXPORT", variable)
    stand_in("sbatch", f'printf "%s\\n" "$@" > {tmp_path}/argv; echo 1')
    submit(script, nthreads=2)
    [exported] = re.findall("--export=(.*)", (tmp_path / "argv").read_text())
    words = exported.split(",")
    assert [word for word in words if "ELASTIC_MPI" not in word] == kept
    assert {"DASK_ELASTIC_MPI__NTHREADS", "ELASTIC_MPI_TICKET", "ELASTIC_MPI_KEY_FILE"} <= {*words}


def test_a_job_inherits_nothing_of_a_notebooks_step():
    step = dict.fromkeys(["SLURM_JOB_ID", "SLURM_STEP_ID", "PMIX_RANK", "PMIX_NAMESPACE"], "1")
    users = {"OMPI_MCA_mtl": "ofi", "PMIX_MCA_gds": "hash", "SLURM_CONF": "/etc/slurm.conf"}
    assert without_own_job(step | users | {"SLURM_MPI_TYPE": "pmix"}) == users

"""These tests change a copy of the installed `distributed` as a later release might change it."""

import shutil
import sys
from pathlib import Path

import distributed
import pytest
from harness.pool import ELASTIC_MPI, mpirun

from elastic_mpi.engine.compat.releases import NEWEST

INSTALL = f"pip install dask=={NEWEST} distributed=={NEWEST}"


@pytest.fixture
def newer_dask(tmp_path):
    """Give a function that edits the copy's source, and returns an environment that imports it."""

    def make(replacements):
        copy = tmp_path / "newer" / "distributed"
        shutil.copytree(
            Path(distributed.__file__).parent, copy, ignore=shutil.ignore_patterns("tests")
        )
        unused = set(replacements)
        for path in copy.rglob("*.py"):
            for old, new in replacements.items():
                if old in (text := path.read_text()):
                    path.write_text(text.replace(old, new))
                    unused.discard(old)
        assert not unused
        with (copy / "__init__.py").open("a") as file:
            file.write('\n__version__ = "2031.1.0"\n')
        return {"PYTHONPATH": f"{copy.parent}:{Path(__file__).parents[2]}"}

    return make


@pytest.mark.slow
def test_a_pool_runs_without_the_optimisations_that_no_longer_fit(pool, gate, newer_dask):
    env = newer_dask(
        {
            "host_array": "new_buffer",
            "_topics": "_channels",
            "decide_worker_rootish_queuing_enabled": "choose_for_queue",
            # This adds an argument that our override does not know.
            "def _task_to_msg(self, ts: TaskState": "def _task_to_msg(self, ts: TaskState, why",
            "self._task_to_msg(ts)": "self._task_to_msg(ts, 'new')",
        }
    )
    leader = pool.section("leader", 2, env=env, leads=True)
    client = pool.client(1)
    futures = client.map(gate.hold, range(2))
    gate.wait_for_starts(1)
    late = pool.section("late", 2, env=env)
    assert gate.wait_for_starts(2)[1].section == "late"
    gate.open()
    assert client.gather(futures) == [0, 1]
    assert client.gather(client.map(abs, range(300))) == list(range(300))
    late.kill_all()
    pool.wait_for_state("late", "lost")
    assert client.submit(sum, futures).result(60) == 1
    assert len(gate.starts()) == 2

    for section in (leader, late):
        [warning] = [line for line in section.output.splitlines() if "doctor --dask" in line]
        assert "distributed 2031.1.0" in warning
        assert "late-numpy (distributed.protocol.utils.host_array is missing)" in warning
        assert "silent-recall" not in warning


@pytest.mark.slow
def test_each_way_to_start_refuses_a_dask_that_lacks_something_essential(pool, newer_dask):
    env = newer_dask({"_task_to_msg": "_message_for", "id_from_key": "shuffle_of"})
    (pool.folder / "script.py").touch()
    cluster = "from elastic_mpi import ElasticCluster; ElasticCluster()"
    script = [*mpirun(4), sys.executable, "-c", "import elastic_mpi; elastic_mpi.initialize('lo')"]
    section = pool.section("one", 3, env=env, leads=True)
    assert section.wait() != 0
    refusals = [
        section,
        pool.cli("coordinator", "--interface", "lo", env=env),
        pool.cli("run", "script.py", env=env),
        pool.cli("doctor", "--dask", env=env),
        pool.processes.run("cluster", [sys.executable, "-c", cluster], env),
        pool.processes.run("script", script, env),
    ]
    for process in refusals:
        assert process.wait() != 0
        words = " ".join(process.output.split())
        assert words.count("Scheduler._task_to_msg is missing") == 1, process.name
        assert "id_from_key is missing" in words
        assert INSTALL in words
        assert "ImportError" not in words


@pytest.mark.core
def test_the_doctor_finds_that_the_installed_dask_behaves(processes):
    doctor = processes.run("doctor", [ELASTIC_MPI, "doctor", "--dask"])
    assert doctor.code == 0
    for words in ("survives its worker", "recalled task runs once", "of the pool's hooks"):
        assert words in doctor.output
    assert "0 problems" in doctor.output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "finding"),
    [
        (
            "self._remove_key(",
            "SchedulerState._remove_key(self, ",
            "never called Scheduler._remove",
        ),
        (
            "self.remove_replica(ts, ws)",
            "SchedulerState.remove_replica(self, ts, ws)",
            "A kept result survives its worker': it was computed again",
        ),
    ],
    ids=["hook", "kept"],
)
def test_and_finds_one_that_goes_round_a_hook(processes, newer_dask, old, new, finding):
    doctor = processes.run("doctor", [ELASTIC_MPI, "doctor", "--dask"], newer_dask({old: new}))
    assert doctor.code == 1
    words = " ".join(doctor.output.split())
    assert finding in words
    assert INSTALL in words

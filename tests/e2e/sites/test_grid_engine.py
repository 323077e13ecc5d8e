"""The shipped script for Grid Engine, on a real one."""

import os

import psutil
import pytest
from harness.grid_engine import PROGRAMS, GridEngine
from harness.slurm import JOBS, has_namespaces, own_network
from harness.warned_sweep import WarnedSweep

pytestmark = pytest.mark.slow


@pytest.fixture
def grid_engine(pool, monkeypatch):
    if not (PROGRAMS.exists() and has_namespaces()):
        required = os.environ.get("ELASTIC_MPI_REQUIRE_GRID_ENGINE") == "1" and has_namespaces()
        (pytest.fail if required else pytest.skip)("it needs root and Debian's Grid Engine")
    monkeypatch.setenv("DASK_ELASTIC_MPI__INTERFACE", "lo")
    with own_network():
        yield GridEngine(pool.processes)
        pool.close()


def test_a_section_gets_its_share_and_drains_when_it_is_deleted(grid_engine, pool):
    pool.coordinator()
    (script := pool.folder / "section.sh").write_text(
        (JOBS / "section-sge.sh").read_text().replace("-pe mpi 2", "-pe mpi 1")
    )
    job = grid_engine.call("qsub", "-terse", script).strip()
    client = pool.client(workers=1)
    [worker] = client.scheduler_info()["workers"].values()
    assert worker["nthreads"] == 1
    assert worker["memory_limit"] == psutil.virtual_memory().total // os.cpu_count()
    assert pool.history().sections[f"job{job}"].job == job

    sweep = WarnedSweep(client, pool.folder, workers=1, tasks=1)
    grid_engine.call("qdel", job)
    sweep.check_each_ran_once()
    pool.wait_for_state(f"job{job}", "left")

"""Real xarray work gives a serial run's answer, though every section that began it is killed."""

import contextlib
import functools
import os
import time
from collections import Counter
from pathlib import Path

import pytest
from harness.background import in_background
from harness.tasks import Gate
from harness.waiting import TIMEOUT, wait_until

pytestmark = pytest.mark.slow

SCRIPTS = Path(__file__).parents[3] / "scripts"
MONTHS = 14  # so that the climatology has months to average
KILLS = 2
LOADS_PER_STAGE = 4  # and the last stage has the rest
LOAD_SECONDS = 0.5  # long enough to be worth keeping


@contextlib.contextmanager
def load(month, loads, stages):
    """Waits until the test opens its stage, which it does after each kill."""
    loads.note(month)
    stages.hold(min(KILLS, (len(loads.starts()) - 1) // LOADS_PER_STAGE))
    time.sleep(LOAD_SECONDS)
    yield


@pytest.fixture
def workloads(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    monkeypatch.setenv("PYTHONPATH", str(SCRIPTS), prepend=os.pathsep)
    from benchmarks import xarray_workloads

    return xarray_workloads


@pytest.mark.parametrize("name", ["climatology", "netcdf", "zarr"])
def test_only_the_loads_that_a_kill_interrupted_run_again(workloads, pool, tmp_path, name):
    loads, stages = Gate(tmp_path / "loads"), Gate(tmp_path / "stages")
    pool.coordinator()
    victims = [pool.section(f"victim{number}", 1) for number in range(KILLS)]
    pool.client(KILLS)
    slow = functools.partial(load, loads=loads, stages=stages)
    compute, check = getattr(workloads, name)(MONTHS, slow, tmp_path)
    result = in_background(compute)

    def wait_until_held(section, stage):
        def held():
            assert not result.done(), result.result()
            return any(start.section == section.name for start in stages.starts(stage))

        wait_until(held, f"{section.name} to reach stage {stage}")

    expected = Counter(map(str, range(MONTHS)))
    stages.open(0)
    for stage, victim in enumerate(victims, 1):
        wait_until_held(victim, stage)
        victim.kill_all()
        interrupted = [start for start in loads.starts() if start.section == victim.name][-1]
        expected[interrupted.task] += 1
        pool.section(f"late{stage}", 1)
        stages.open(stage)

    check(result.result(TIMEOUT))
    assert Counter(start.task for start in loads.starts()) == expected

"""The scripts of docs/recipes.md run as written, and survive the faults that it describes."""

import ast
import sys

import numpy as np
import pytest
import xarray as xr
from harness.manual import Page
from harness.tasks import Gate
from harness.waiting import wait_until

pytestmark = pytest.mark.slow

PAGE = Page("docs/recipes.md")

# With this preload, the calls of one library method wait for the test to open their stage.
STAGES = """
from harness.tasks import Gate
from {module} import {owner} as owner

def dask_setup(worker):
    calls, stages, original = Gate("calls"), Gate("stages"), owner.{method}

    def {method}(*arguments, **options):
        calls.note("call")
        stages.hold(min(2, (len(calls.starts()) - 1) // {calls_per_stage}))
        return original(*arguments, **options)

    owner.{method} = {method}
"""
FITS = {"module": "sklearn.svm", "owner": "SVC", "method": "fit"}
READS = {"module": "xarray.backends.netCDF4_", "owner": "NetCDF4ArrayWrapper", "method": "_getitem"}
STEPS = {"module": "torch.optim", "owner": "Adam", "method": "step"}
DRAWS = {"module": "random", "owner": "Random", "method": "gauss"}


class Example:
    """A script on a pool, in which two workers wait at each stage of the script's work."""

    def __init__(self, pool, method, calls_per_stage=4):
        PAGE.write_files(pool.folder)
        (pool.folder / "stages.py").write_text(
            STAGES.format(**method, calls_per_stage=calls_per_stage)
        )
        self.calls, self.stages = Gate(pool.folder / "calls"), Gate(pool.folder / "stages")
        self.stages.open(0)
        self.pool, self.coordinator = pool, pool.coordinator()
        self.section = pool.section("first", 2, "--preload", "stages.py")

    def start(self, name):
        # `elastic-mpi run` sets this too.
        env = {"DASK_SCHEDULER_ADDRESS": self.pool.contact().address}
        self.script = self.pool.processes.start(name, [sys.executable, name], env)

    def wait_for_stage(self, stage):
        def reached():
            assert self.script.running, self.script.output
            return len(self.stages.starts(stage)) >= 2

        wait_until(reached, f"both workers to wait at stage {stage}")

    def replace_the_section(self):
        self.section.kill_all()
        self.stages.open(1)
        self.section = self.pool.section("second", 2, "--preload", "stages.py")

    def run_through_kills(self, name):
        """Kill every worker, and later the coordinator. Return the script's exit code."""
        self.pool.lone_standby()
        self.start(name)
        self.wait_for_stage(1)
        self.replace_the_section()
        self.wait_for_stage(2)
        self.pool.wait_for_standbys(1)
        before = self.pool.contact()
        self.coordinator.kill_all()
        self.pool.contact(after=before)
        self.stages.open()
        return self.script.wait()


@pytest.fixture
def months(tmp_path):
    (tmp_path / "data").mkdir()
    days = np.arange("2001-01", "2002-03", dtype="datetime64[D]").astype("datetime64[ns]")
    kelvin = np.random.default_rng(0).normal(288, 10, (len(days), 4))
    data = xr.Dataset({"temperature": (("time", "place"), kelvin)}, {"time": days})
    for number, (_, month) in enumerate(data.resample(time="MS")):
        month.to_netcdf(tmp_path / "data" / f"{number:02}.nc")
    return data


def check_climatology(folder, data):
    means = data.groupby("time.month").mean()
    xr.testing.assert_allclose(xr.load_dataset(folder / "climatology.nc"), means)
    anomalies = xr.load_dataset(folder / "anomalies.zarr", engine="zarr")
    xr.testing.assert_allclose(anomalies, data.groupby("time.month") - means)


def test_xarray(pool, months):
    assert Example(pool, READS).run_through_kills("climatology.py") == 0
    check_climatology(pool.folder, months)


def test_scikit_learn(pool):
    example = Example(pool, FITS)
    assert example.run_through_kills("search.py") == 0
    # It is the same without Dask.
    assert "{'C': 10, 'gamma': 0.001} 0.976" in example.script.output
    assert len(example.calls.starts()) >= 6 * 3 + 2


def test_optuna(pool):
    import optuna
    from optuna.storages.journal import JournalFileBackend, JournalStorage

    example = Example(pool, FITS)
    assert example.run_through_kills("tune.py") == 0
    storage = JournalStorage(JournalFileBackend(str(pool.folder / "study.journal")))
    trials = optuna.load_study(study_name="svc", storage=storage).trials
    assert [trial.state.name for trial in trials] == ["COMPLETE"] * 12
    assert len(example.calls.starts()) == 12 + 2


def printed_list(process):
    [line] = (line for line in process.output.splitlines() if line.startswith("["))
    return ast.literal_eval(line)


def test_pytorch(pool):
    example = Example(pool, STEPS, calls_per_stage=14)
    assert example.run_through_kills("train.py") == 0

    definitions = PAGE.files()["train.py"].partition("with Client()")[0]
    plain = f"{definitions}print([train(0.01), train(0.001)])"
    undisturbed = pool.processes.run("plain", [sys.executable, "-c", plain])
    assert printed_list(example.script) == printed_list(undisturbed)
    # Each training has ten epochs of four steps, and repeats only the epoch that was killed.
    assert 2 * 40 < len(example.calls.starts()) <= 2 * 44


def test_concurrent_futures(pool):
    example = Example(pool, DRAWS)
    assert example.run_through_kills("draws.py") == 0
    assert len(set(printed_list(example.script))) == 12
    assert len(example.calls.starts()) == 12 + 2


IN_THE_SCHEDULER = """
import optuna, pathlib
from distributed import Client, wait
from optuna_integration import DaskStorage
from harness.tasks import Gate

def objective(trial):
    return Gate("gate").hold(trial.number) + trial.suggest_float("x", 0, 1)

with Client(scheduler_file="scheduler.json") as client:
    study = optuna.create_study(storage=DaskStorage())
    client.submit(study.optimize, objective, n_trials=1).result()
    print([trial.state.name for trial in study.trials], flush=True)
    client.submit(Gate("gate").hold, "takeover").result()
    print(study.trials)
"""


def test_what_optunas_dask_storage_loses(pool, gate):
    coordinator, section = pool.coordinator(), pool.section("first", 1)
    pool.lone_standby()
    script = pool.processes.start("script", [sys.executable, "-c", IN_THE_SCHEDULER])
    gate.wait_for_starts(1)
    section.kill_all()
    gate.open(1)
    pool.section("second", 1)
    script.wait_for_output("['RUNNING', 'COMPLETE']")

    gate.wait_for_starts(1, "takeover")
    pool.wait_for_standbys(1)
    coordinator.kill_all()
    gate.open()
    assert script.wait() == 1
    assert (
        "ElasticMPIError: The coordinator has no handler 'optuna_get_all_trials'" in script.output
    )


def test_gpus(pool):
    PAGE.write_files(pool.folder)
    pool.coordinator()
    job = {"SLURM_NTASKS": "2", "CUDA_VISIBLE_DEVICES": "4,5", "DASK_ELASTIC_MPI__INTERFACE": "lo"}
    pool.processes.start("job", ["bash", "gpu.sh"], job)
    client = pool.client(workers=2)
    env = {"DASK_SCHEDULER_ADDRESS": client.scheduler.address}
    done = pool.processes.run("devices", [sys.executable, "devices.py"], env)
    devices = ast.literal_eval(done.output)
    assert len(devices) == 8 and set(devices) == {"4", "5"}

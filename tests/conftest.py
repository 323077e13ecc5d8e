import os
import signal
from pathlib import Path

import pytest
from harness.internal_errors import InternalErrors
from harness.pool import BIN, Pool
from harness.processes import Processes
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

TESTS = Path(__file__).parent
PRIVATE = ("DASK_", "ELASTIC_MPI_", "SLURM_", "SBATCH_", "PBS_", "LSB_", "FLUX_", "NSLOTS")


@pytest.fixture(autouse=True, scope="session")
def default_signals_in_children():
    """`&` and nohup make us ignore these. A child inherits that, but not a handler."""
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


@pytest.fixture(autouse=True)
def private_environment(request, tmp_path, monkeypatch):
    """No test sees the user's key, Dask settings or batch job, or leaves loopback."""
    for name in list(os.environ):
        if name.startswith(PRIVATE) and "REQUIRE" not in name:
            monkeypatch.delenv(name)
    for name, value in {
        "ELASTIC_MPI_KEY_FILE": tmp_path / "config" / "key",
        "DASK_CONFIG": tmp_path / "config" / "dask",
        "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": f"{TESTS}{os.pathsep}{request.path.parent}",  # for the tests' tasks
        "FI_PROVIDER": "tcp",
        "FI_TCP_IFACE": "lo",
        "UCX_TLS": "self,sm",
        "I_MPI_FABRICS": "shm",
        # The tests start hundreds of processes. These spare each a restart and a sampling thread.
        "PYTHONHASHSEED": "6640",
        "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
    }.items():
        monkeypatch.setenv(name, str(value))


@pytest.fixture(autouse=True)
def internal_errors(tmp_path):
    """The coordinator logs an error of its own and goes on. No test may go on so lightly."""
    with InternalErrors(tmp_path) as errors:
        yield errors
    assert not errors.found(), "\n".join(errors.found())


@pytest.fixture
def processes(tmp_path):
    owner = Processes(tmp_path)
    yield owner
    owner.close()


@pytest.fixture
def pool(processes):
    pool = Pool(processes)
    yield pool
    pool.close()


@pytest.fixture
def gate(tmp_path):
    from harness.tasks import Gate

    return Gate(tmp_path / "gate")


@pytest.fixture
def programs(gate):
    from harness.programs import Programs

    return Programs(gate)


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """Puts a shell script on the PATH, in place of a site's command."""
    (folder := tmp_path / "stand-ins").mkdir()
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")

    def install(name, body, shell="/bin/sh"):
        (folder / name).write_text(f"#!{shell}\n{body}\n")
        (folder / name).chmod(0o755)
        return folder / name

    return install

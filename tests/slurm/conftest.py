import contextlib
import os
import tempfile

import pytest
from harness.slurm import (
    GRACE,
    LOCAL_SLURM,
    Slurm,
    call,
    has_namespaces,
    is_open_mpi,
    own_network,
    tracks_by_cgroup,
    why_no_slurm,
)


@pytest.fixture
def slurm(request, pool, monkeypatch):
    """Start a Slurm. The parameter, if there is one, is the seconds from SIGTERM to SIGKILL."""
    if reason := why_no_slurm():
        required = os.environ.get("ELASTIC_MPI_REQUIRE_SLURM") == "1"
        (pytest.fail if required else pytest.skip)(reason)
    if is_open_mpi() and not has_namespaces():
        pytest.skip("Open MPI in a job needs an interface besides lo, and making one needs root")

    for name, value in {
        "DASK_ELASTIC_MPI__INTERFACE": "lo",  # The shipped scripts name no interface.
        "DASK_ELASTIC_MPI__DASHBOARD": "False",
        "DASK_ELASTIC_MPI__DASHBOARD_ADDRESS": "127.0.0.1:0",
        "DASK_ELASTIC_MPI__NTHREADS": "1",
        "SLURM_MPI_TYPE": "pmix" if is_open_mpi() else "pmi2",
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_pml": "ob1",
        "OMPI_MCA_btl": "self,tcp",
        "OMPI_MCA_btl_tcp_if_include": "lo1",
        "PRTE_MCA_prte_if_include": "lo1",
    }.items():
        monkeypatch.setenv(name, value)
    site = {
        "LOCAL_SLURM_GRACE": str(GRACE),
        "LOCAL_SLURM_KILLWAIT": str(getattr(request, "param", 30)),
        "LOCAL_SLURM_HOSTS": "1" * has_namespaces(),
        "LOCAL_SLURM_CGROUP": "1" * tracks_by_cgroup(),
    }
    with contextlib.ExitStack() as stack:
        if has_namespaces():
            stack.enter_context(own_network())
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-", dir="/tmp"))
        call(LOCAL_SLURM, "up", folder, env=site)
        stack.callback(call, LOCAL_SLURM, "down", folder)
        stack.callback(pool.close)
        monkeypatch.setenv("SLURM_CONF", f"{folder}/slurm.conf")
        yield Slurm(pool.processes)
    for log in sorted(pool.folder.glob("slurm-*.out")):
        print(f"--- {log.name} ---\n{log.read_text()[-4000:]}")

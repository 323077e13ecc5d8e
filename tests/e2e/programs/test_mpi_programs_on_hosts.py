"""An MPI program across two hosts with no batch system, where launchers use ssh."""

import pytest
from harness.network import Network, why_unavailable
from harness.pool import ELASTIC_MPI
from harness.slurm import is_open_mpi

pytestmark = [pytest.mark.core, pytest.mark.skipif(why_unavailable(), reason="no namespaces")]

# The addresses are the hosts' names too, so that none need be looked up.
NEAR, FAR = "10.78.0.1", "10.78.0.2"
SSH = """#!/bin/sh
while [ "$1" != {host} ]; do shift; done
shift
exec {enter} sh -c "$*"
"""


def test_a_row_spans_the_hosts_of_its_section(processes, gate, programs):
    network = Network(processes)
    near, far = (network.host(address, net0=address) for address in (NEAR, FAR))
    ssh = processes.folder / "ssh"
    ssh.write_text(SSH.format(host=FAR, enter=" ".join(far.enter[:5])))
    ssh.chmod(0o755)
    env = {"FI_TCP_IFACE": "net0", "MPICH_CH4_NETMOD": "ofi"}  # UCX would look in the wrong /sys.
    env |= {"HYDRA_LAUNCHER": "ssh", "HYDRA_LAUNCHER_EXEC": str(ssh)}
    env |= {"PRTE_MCA_plm_ssh_agent": str(ssh), "OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,tcp"}
    hosts = ["--allow-run-as-root", "--bind-to", "none", "--host"] if is_open_mpi() else ["-hosts"]
    pool = near.pool("net0")
    pool.coordinator()
    line = [ELASTIC_MPI, *pool.flags, "--no-scheduler", "--nthreads", "1"]
    near.start("section", ["mpirun", *hosts, f"{NEAR}:1,{FAR}:1", "-n", "2", *line], env)

    gate.open()
    rows = ["--grid", "how=mpi,exits", "--task-ranks", "2"]
    program = programs.argv("{how}", "daemon", "{how}")
    sweep = near.run("map", [ELASTIC_MPI, "map", *rows, "--", *program])
    assert sweep.code == 1 and "Row 2 failed: exit code 3" in sweep.output
    assert (processes.folder / "results" / "1" / "stdout").read_text() == "mpi on 2\n"
    assert sorted(start["host"] for start in programs.starts("mpi")) == [NEAR, FAR]
    assert programs.living(programs.starts()) == []

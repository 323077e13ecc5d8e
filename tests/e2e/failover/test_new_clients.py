"""A client that starts while the scheduler file is stale still finds the coordinator."""

import json
import shutil
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from distributed import Client
from harness.waiting import TIMEOUT, wait_until

from elastic_mpi.engine.comm.keyed import KeyedComm
from elastic_mpi.engine.comm.link import ClientLink
from elastic_mpi.engine.comm.new_clients import every_client


def dialling(address):
    return [
        client
        for client in every_client()
        if client.status == "connecting" and client.scheduler and client.scheduler.addr == address
    ]


def new_client_computes(path, timeout=TIMEOUT):
    with Client(scheduler_file=str(path), timeout=timeout, set_as_default=False) as client:
        return client.submit(abs, -7, pure=False).result(TIMEOUT)


@pytest.mark.core
def test_clients_that_start_during_a_takeover_find_the_successor(pool, gate):
    first = pool.coordinator()
    pool.section("a", 2)
    held = pool.client(2).submit(gate.hold, "old")
    gate.wait_for_starts(1)
    dead = pool.contact().address
    first.signal(signal.SIGKILL)
    first.wait()
    with ThreadPoolExecutor() as threads:
        results = [threads.submit(new_client_computes, pool.scheduler_file) for _ in range(2)]
        wait_until(lambda: len(dialling(dead)) == 2, "both to dial the dead coordinator")
        pool.coordinator()
        assert [result.result() for result in results] == [7, 7]
    gate.open()
    assert held.result(TIMEOUT) == "old"
    assert len(gate.starts()) == 1


@pytest.mark.parametrize(
    ("owner", "step"),
    [(KeyedComm, "handshake_info"), (ClientLink, "__init__")],
    ids=["greets", "links"],
)
def test_a_client_outlives_a_coordinator_that_dies_as_it_registers(pool, monkeypatch, owner, step):
    first, plain = pool.coordinator(), getattr(owner, step)
    pool.standby("a")
    pool.wait_for_standbys(1)

    def kill_first(*arguments):
        first.kill_all()
        return plain(*arguments)

    monkeypatch.setattr(owner, step, kill_first)
    assert new_client_computes(pool.scheduler_file) == 7
    assert not first.running


def test_a_client_leaves_an_address_that_does_not_even_refuse(pool, tmp_path):
    pool.coordinator()
    pool.section("a", 1)
    # With its backlog full, a listener is as silent as a node that is down.
    with (
        socket.create_server(("127.0.0.1", 0), backlog=0) as silent,
        socket.create_connection(silent.getsockname()),
        ThreadPoolExecutor() as threads,
    ):
        dead = f"elastic-mpi://127.0.0.1:{silent.getsockname()[1]}"
        stale = json.loads(pool.scheduler_file.read_text()) | {"address": dead}
        (path := tmp_path / "stale.json").write_text(json.dumps(stale))
        # Dask itself ends a first try after a fifth of the timeout.
        result = threads.submit(new_client_computes, path, timeout=10 * TIMEOUT)
        wait_until(lambda: dialling(dead), "it to dial the silent address")
        shutil.copy(pool.scheduler_file, path)
        assert result.result(TIMEOUT) == 7


def test_with_no_successor_a_client_times_out_as_in_dask(pool):
    coordinator = pool.coordinator()
    coordinator.signal(signal.SIGKILL)
    coordinator.wait()
    with pytest.raises(OSError, match="Timed out trying to connect") as raised:
        new_client_computes(pool.scheduler_file, timeout=1)
    assert pool.contact().address in str(raised.value)

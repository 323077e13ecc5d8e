"""A client's connection can drop, and nothing is lost."""

import asyncio
import signal
import sys
from concurrent.futures import CancelledError

import pytest
from distributed import Client, as_completed, wait
from harness.tunnel import Tunnel
from harness.waiting import TIMEOUT, wait_until

from elastic_mpi.code import capturing
from elastic_mpi.engine import wire
from elastic_mpi.engine.comm import keyed, new_clients
from elastic_mpi.transport import keys


@pytest.fixture
def tunnelled(pool, monkeypatch):
    """Give a function that starts a pool, and returns a client and the tunnel that it uses."""
    monkeypatch.setenv("ELASTIC_MPI_ALLOW_TUNNEL", "1")
    opened = []

    def start(*flags):
        pool.coordinator(*flags)
        pool.section("a", 2)
        opened.append(tunnel := Tunnel(pool.contact().address))
        opened.insert(0, client := Client(tunnel.address, timeout=TIMEOUT))
        client.wait_for_workers(2, timeout=TIMEOUT)
        return client, tunnel

    yield start
    for each in opened:
        each.close()


@pytest.mark.core
def test_work_goes_on_while_the_tunnel_is_down(pool, gate, tunnelled, caplog):
    client, tunnel = tunnelled()
    data = client.scatter(10)
    futures = [client.submit(gate.hold, n, data, pure=False) for n in range(6)]
    gate.wait_for_starts(2)
    tunnel.close()
    late = client.submit(sum, futures)
    dropped = client.submit(gate.hold, "dropped", late)
    del dropped
    gate.open()
    wait_until(lambda: pool.history().totals.tasks["finished"] == 6, "the tasks to finish")
    wait_until(lambda: "Lost the coordinator" in caplog.text, "the client to say what it waits for")
    assert {future.status for future in futures} == {"pending"}

    tunnel.open()
    assert sorted(future.result() for future in as_completed(futures)) == list(range(6))
    assert late.result(TIMEOUT) == 15
    assert sorted(start.task for start in gate.starts() if start.task != "dropped") == list(
        "012345"
    )
    assert caplog.text.count("Lost the coordinator") == 1


def test_resets_and_a_tunnel_that_swallows_all_lose_and_repeat_no_message(gate, tunnelled):
    client, tunnel = tunnelled()
    futures = []
    for number in range(300):
        futures.append(client.submit(gate.note, number, pure=False))
        if number % 50 == 25:
            futures[-10].result(TIMEOUT)
            tunnel.close()
            tunnel.open()
    wait(futures, TIMEOUT)
    tunnel.swallow()
    futures.append(client.submit(gate.note, 300))
    assert client.gather(futures) == list(range(301))
    assert len(gate.starts()) == 301


def test_both_ends_give_up_after_the_death_timeout(pool, gate, tunnelled, caplog):
    client, tunnel = tunnelled("--death-timeout", "3s")
    futures = client.map(gate.hold, range(4))
    gate.wait_for_starts(2)
    tunnel.close()
    with pytest.raises(CancelledError):
        futures[0].result(TIMEOUT)
    assert "no coordinator has answered for 3s (--death-timeout)" in caplog.text
    wait_until(lambda: pool.history().totals.tasks["waiting"] == 0, "its tasks to be released")


def test_a_killed_client_is_not_waited_for(pool, gate):
    pool.coordinator()
    script = "import distributed, time\nc = distributed.Client(scheduler_file='scheduler.json')\n"
    script += "futures = c.map(abs, range(5))\ntime.sleep(150)"
    process = pool.processes.start("script", [sys.executable, "-c", script])
    wait_until(lambda: pool.history().totals.tasks.get("waiting") == 5, "its tasks")
    process.signal(signal.SIGKILL)
    wait_until(lambda: pool.history().totals.tasks["waiting"] == 0, "their release", timeout=10)


def test_a_client_gives_up_at_once_if_its_pool_is_stopped_behind_its_back(pool, gate, tunnelled):
    client, tunnel = tunnelled()
    future = client.submit(gate.hold, 1)
    gate.wait_for_starts(1)
    tunnel.close()
    assert pool.cli("stop").code == 0
    with pytest.raises(CancelledError):
        future.result(10)


def test_a_client_of_another_release_says_so_and_works_as_a_stock_one(pool, monkeypatch, caplog):
    pool.coordinator()
    pool.section("a", 1)
    monkeypatch.setattr(wire, "LINKS", f"{wire.LINKS_PREFIX}-{wire.VERSION + 1}")
    client = pool.client(1)
    assert client.submit(abs, -1).result(TIMEOUT) == 1
    assert client.scheduler_comm.comm._link is None
    assert caplog.text.count("is of another release") == 1


def test_a_client_reads_no_file_on_its_event_loop(pool, monkeypatch):
    pool.coordinator()
    on_the_loop = {}

    def watch(owner, name):
        read = getattr(owner, name)

        def watched(*arguments):
            on_the_loop[name] = on_the_loop.get(name) or asyncio._get_running_loop() is not None
            return read(*arguments)

        monkeypatch.setattr(owner, name, watched)

    monkeypatch.setattr(keyed, "_accepted_keys", {})
    watch(keys, "read_key")
    watch(new_clients, "read_contact")
    watch(capturing, "importable")
    Client(scheduler_file=str(pool.scheduler_file), set_as_default=False).close()
    assert on_the_loop == {"read_key": False, "read_contact": False, "importable": False}

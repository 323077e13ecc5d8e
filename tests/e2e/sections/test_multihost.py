"""Pools that span hosts, over real links that can fail."""

import sys

import pytest
from harness.network import Network, why_unavailable
from harness.waiting import wait_until

from elastic_mpi.site.processes import linux


@pytest.fixture
def network(processes):
    if reason := why_unavailable():
        pytest.skip(reason)
    return Network(processes)


def start_client(host, script):
    code = "import multihost_client; multihost_client.main()"
    return host.start("client", [sys.executable, "-c", code, script])


def states(pool):
    return {section["id"]: section["state"] for section in pool.json("status")["sections"]}


def cut_off_a_busy_section(network, script, *flags):
    head = network.host("head", net0="10.1.0.1")
    node1, node2 = network.host("node1", net0="10.1.0.2"), network.host("node2", net0="10.1.0.3")
    pool = head.pool("net0")
    far = node1.pool("net0").section("far", 1, *flags)
    node2.pool("net0").section("near", 1)
    pool.coordinator("--lost-after", "4")
    client = start_client(head, script)
    wait_until(lambda: list(pool.folder.glob("started-[01]-node1")), "a task on the far host")

    before = far.family()
    network.cut(node1, "net0")
    wait_until(lambda: states(pool)["far"] == "lost", "the far section to be given up")
    assert (
        len([process for process in before if linux.has_ended(process)]) == 1
    )  # It is the worker.
    (pool.folder / "finish").touch()
    wait_until(lambda: "gathered" in client.output or not client.running, "the results")
    assert "gathered" in client.output
    return pool, node1, far, client


def test_a_section_that_was_cut_off_rejoins_and_nothing_stale_is_accepted(network):
    pool, node1, far, client = cut_off_a_busy_section(network, "healed_partition")

    network.plug(node1, "net0")
    wait_until(lambda: states(pool).get("far#2") == "active", "it to rejoin")
    (pool.folder / "healed").touch()

    assert client.wait() == 0
    assert states(pool) == {"far": "lost", "near": "active", "far#2": "active"}
    assert pool.cli("stop").code == 0
    assert far.wait() == 0


def test_a_section_that_stays_cut_off_ends_by_itself_and_says_why(network):
    pool, node1, far, client = cut_off_a_busy_section(network, "partition", "--death-timeout", "10")

    assert client.wait() == 0
    doctor = node1.pool(None).cli("doctor", "--interface", "net0")
    assert doctor.code == 1
    assert "Cannot reach tcp://10.1.0.1:" in doctor.output
    assert far.wait() != 0
    assert "--death-timeout" in far.output
    assert "Traceback" not in far.output
    assert states(pool) == {"far": "lost", "near": "active"}


def test_a_host_with_two_interfaces_uses_the_one_that_leads_to_the_pool(network):
    head = network.host("head", eth0="10.0.0.1", ib0="10.1.0.1")
    node1 = network.host("node1", eth0="10.0.0.2", ib0="10.1.0.2")
    node2 = network.host("node2", ib0="10.1.0.3")
    node1.ip("route add default via 10.0.0.1")  # It tempts, but node2 cannot reach it.
    node1.pool(None).section("both", 1)
    node2.pool("ib0").section("only", 1)
    head.pool("ib0").coordinator()

    client = start_client(node2, "exchange")

    assert client.wait() == 0
    assert "://10.1.0.2:" in client.output
    doctor = node1.pool(None).cli("doctor", "--interface", "eth0").output
    assert "Workers would listen on eth0, but the coordinator is reached over ib0." in doctor
    assert "--interface ib0" in doctor


def test_workers_that_cannot_reach_each_other_are_named(network):
    head = network.host("head", net0="10.1.0.1")
    node1, node2 = network.host("node1", net0="10.1.0.2"), network.host("node2", net0="10.1.0.3")
    node2.ip("route add blackhole 10.1.0.2/32")
    pool = head.pool("net0")
    coordinator = pool.coordinator()
    node1.pool("net0").section("one", 1)
    node2.pool("net0").section("two", 1, env={"DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": "5s"})
    code = (
        "import distributed; c = distributed.Client(scheduler_file='scheduler.json');"
        "c.wait_for_workers(2); x = c.submit(bytes, 10, workers=['one-0']);"
        "print(c.submit(len, x, workers=['two-0'], key='user').result())"
    )
    client = head.start("client", [sys.executable, "-c", code])
    news = "worker two-0 on node2 cannot fetch results from worker one-0 on node1"
    client.wait_for_output(news)
    assert news in coordinator.output and news in pool.cli("status").output
    assert "1 input to reach worker two-0 on node2" in pool.cli("explain", "user").output
    node2.ip("route del blackhole 10.1.0.2/32")
    assert client.wait() == 0
    wait_until(lambda: not pool.json("status")["stalls"], "the news to go")

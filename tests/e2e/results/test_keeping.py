"""Finished results outlive their sections."""

import os
import threading
import time
import warnings
from concurrent.futures import CancelledError

import pytest
from dask import delayed
from distributed import wait
from harness.pool import ELASTIC_MPI
from harness.waiting import wait_until

MB = 2**20


def wait_for_kept(pool, **counts):
    def reached():
        kept = pool.history().totals.kept
        return all(kept[name] == count for name, count in counts.items())

    wait_until(reached, f"the keeper to have {counts}")


def on_disk(pool):
    files = pool.folder.glob("scheduler.json.state/runs/*/kept/*")
    return sum(path.stat().st_size for path in files if path.exists())


def lose(pool, section):
    section.kill_all()
    pool.wait_for_state(section.name, "lost")


@pytest.mark.core
def test_results_and_scattered_data_outlive_every_section(pool, gate):
    coordinator = pool.coordinator()
    assert "scheduler.json.state" in coordinator.output
    client = pool.client()
    before_any_worker = client.scatter({"early": "bird"})["early"]
    section = pool.section("one", 2)
    client.wait_for_workers(2, timeout=60)
    small = client.map(gate.note, range(20))
    medium = client.submit(gate.big, 77, 3 * MB)
    big = client.submit(gate.big, 78, 40 * MB)
    scattered = client.scatter([b"x" * MB, 2, 3])
    direct = client.scatter("direct", direct=True)
    futures = [before_any_worker, *small, medium, big, *scattered, direct]
    values = ["bird", *range(20), b"M" * 3 * MB, b"N" * 40 * MB, b"x" * MB, 2, 3, "direct"]
    wait_for_kept(pool, results=len(futures))
    lose(pool, section)

    assert {future.status for future in futures} == {"finished"}
    assert client.gather(futures) == values
    assert client.gather(futures, direct=True) == values
    pool.section("two", 1)
    assert client.submit(lambda *inputs: list(inputs), *futures).result(60) == values
    assert len(gate.starts()) == 22

    del before_any_worker, small, medium, big, scattered, direct, futures
    wait_for_kept(pool, results=0)
    wait_until(lambda: on_disk(pool) < 50_000, "the copies to leave the disk")


def test_a_costly_intermediate_is_kept_and_a_small_result_is_safe_from_the_gil(pool, gate):
    def costly():
        time.sleep(0.2)  # its cost
        return gate.note("costly")

    pool.coordinator()
    section = pool.section("one", 1)
    client = pool.client(1)
    graph = {"first": (costly,), "second": (gate.hold_the_gil, "first")}
    future = client.get(graph, "second", sync=False)
    gate.wait_for_starts(2)
    lose(pool, section)
    gate.open()
    pool.section("two", 1)
    assert future.result(60) == "costly"
    assert [start.section for start in gate.starts()] == ["one", "one", "two"]


def test_scattered_data_that_was_dropped_still_serves_after_a_loss(pool, gate):
    pool.coordinator()
    section = pool.section("one", 2)
    client = pool.client(2)
    table = client.scatter({"table": bytes(3 * MB)})["table"]
    wait_for_kept(pool, results=1)
    cheap = delayed(abs)(delayed(len)(table))
    future = client.compute(delayed(gate.hold)(cheap), optimize_graph=False)
    table.release()
    gate.wait_for_starts(1)
    wait_until(lambda: not client.who_has().get("table"), "the data to be released")
    lose(pool, section)
    pool.section("two", 1)
    gate.open()
    assert future.result(60) == 3 * MB
    assert [start.section for start in gate.starts()] == ["one", "two"]


def test_past_the_limit_results_are_recomputed_and_lost_scattered_data_is_named(pool, gate):
    coordinator = pool.coordinator("--keep-limit", "5MB")
    section = pool.section("one", 1)
    client = pool.client(1)
    with pytest.warns(UserWarning, match="--keep-limit"):
        futures = client.map(gate.big, range(8), nbytes=MB)
        wait(futures, 60)
        wait_for_kept(pool, results=4)
        table = client.scatter({"table": b"t" * 6 * MB})["table"]
        user = client.submit(gate.hold, "user", table)
        gate.wait_for_starts(1, "user")
    wait_until(lambda: 4 * MB < on_disk(pool) <= 5 * 10**6, "the disk to fill to the limit")
    lose(pool, section)
    for future in (table, user):
        with pytest.raises(
            CancelledError, match="scattered data 'table' was lost with section one"
        ):
            future.result(60)
    pool.section("two", 1)
    assert client.gather(futures) == [bytes([task]) * MB for task in range(8)]
    assert len([start for start in gate.starts() if start.section == "two"]) == 4
    assert coordinator.output.count("--keep-limit") == 1


def test_a_hung_state_folder_does_not_hold_up_a_stop(pool, gate):
    coordinator, section = pool.coordinator(), pool.section("one", 1)
    client = pool.client(1)
    [kept] = pool.folder.glob("scheduler.json.state/runs/*/kept")
    for name in ("00000001.seg", "00000001.dat"):
        os.mkfifo(kept / name)  # which no writer can open
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        futures = [client.submit(gate.big, 1, size) for size in (1000, MB)]
        assert list(map(len, client.gather(futures))) == [1000, MB]
        coordinator.wait_for_output("The state folder is slow or does not answer")
        assert pool.cli("stop").code == 0
        assert coordinator.wait(20) == section.wait(20) == 0


@pytest.mark.parametrize("trouble", ["no-keep", "full disk", "no folder", "unpicklable"])
def test_without_a_copy_the_result_is_recomputed_with_at_most_one_warning(pool, gate, trouble):
    def work(task):
        gate.note(task)
        return threading.Lock() if trouble == "unpicklable" else bytes(50_000)

    argv = [ELASTIC_MPI, "coordinator", *pool.flags, "--no-dashboard"]
    argv += ["--dashboard-address", "127.0.0.1:0"]
    argv = {
        "no-keep": [*argv, "--no-keep"],
        "full disk": ["sh", "-c", 'ulimit -f 64; exec "$@"', "sh", *argv],
        "no folder": [*argv, "--state-dir", "/proc/none"],
    }.get(trouble, argv)
    words = {"full disk": "Cannot keep", "no folder": "Cannot use", "unpicklable": "be pickled"}
    coordinator = pool.processes.start("coordinator", argv)
    section = pool.section("one", 1)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        client = pool.client(1)
        futures = client.map(work, range(3))
        wait(futures, 60)
        coordinator.wait_for_output(words.get(trouble, "Results are not kept"))
        wait_for_kept(pool, results=0)
        lose(pool, section)
        pool.section("two", 1)
        assert client.gather(client.map(bool, futures)) == [True] * 3
    assert len(gate.starts()) == 6
    assert coordinator.output.count(words.get(trouble, "Results are not kept")) == 1
    assert "Traceback" not in coordinator.output + section.output

"""A section's locks, waits and children when it is really killed, frozen or out of time."""

import signal
from concurrent.futures import ThreadPoolExecutor

from distributed import Future, Lock, MultiLock, Queue, worker_client
from harness.waiting import wait_until

import elastic_mpi

TIMEOUT = 25  # less than Dask takes to let a lease expire


def test_each_attempt_gets_the_locks_and_the_children_of_the_last(pool, gate):
    def parent():
        with worker_client() as client, Lock("file"), MultiLock(["a", "b"]):
            children = client.map(gate.note, ["one", "two"], workers=["safe-0"])
            client.gather(children)
            queue = Queue("items")
            gate.note("locked")
            return queue.get(), client.gather(children)

    def section_of_attempt(number):
        wait_until(lambda: len(gate.starts("locked")) == number, "the locks", TIMEOUT)
        return gate.starts("locked")[-1].section

    pool.coordinator("--lost-after", "4")
    pool.section("safe", 1)
    doomed = {name: pool.section(name, 1, "--grace", "0.5") for name in "abc"}
    client = pool.client(4)
    future = client.submit(parent, workers=["a-0", "b-0", "c-0"], allow_other_workers=True)

    doomed[section_of_attempt(1)].kill_all()
    assert pool.cli("drain", section_of_attempt(2)).code == 0

    frozen = doomed[section_of_attempt(3)]
    client.scatter([1, 2])  # so that the scheduler has a connection to each worker
    frozen.signal_all(signal.SIGSTOP)
    data = [bytes([n]) * 2 * 10**7 for n in range(2)]  # one each, and more than a socket takes
    with ThreadPoolExecutor() as threads:
        try:
            scattered = threads.submit(client.scatter, data, broadcast=True).result(TIMEOUT)
            assert section_of_attempt(4) == "safe"
            Queue("items").put("item")
            assert future.result(TIMEOUT) == ("item", ["one", "two"])
        finally:
            frozen.kill_all()
    assert client.gather(scattered) == data
    assert len(gate.starts("one")) == len(gate.starts("two")) == 1


def add_up(gate, queue, count):
    """It saves its sum after the first item, and waits at the gate when it has two more."""
    done, total = elastic_mpi.restore((0, 0))
    items = []
    for number in range(done, count):
        items.append(item := queue.get())
        total += item.result() if isinstance(item, Future) else item
        if number == 0:
            elastic_mpi.checkpoint((1, total))
        elif number == 2:
            gate.hold("sum")
    return total


def test_items_that_a_lost_attempt_has_taken_go_back_into_their_queue(pool, gate):
    pool.coordinator()
    first = pool.section("first", 1)
    client, queue = pool.client(1), Queue()
    for item in (1, 10, client.submit(abs, -100), 1000, 10_000):
        queue.put(item)
    del item
    total = client.submit(add_up, gate, queue, 4)
    gate.wait_for_starts(1)
    first.kill_all()
    gate.open()
    pool.section("second", 1)
    assert (total.result(TIMEOUT), queue.get(batch=True)) == (1111, [10_000])

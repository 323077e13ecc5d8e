"""The users' scripts of test_multihost.py. They run on one of its hosts, and files cue them."""

import socket
import sys
from pathlib import Path

from distributed import Client, wait
from harness.waiting import TIMEOUT, wait_until


def await_cue(name):
    wait_until(Path(name).exists, f"the cue {name}", 2 * TIMEOUT)


def where(number, cue=None):
    Path(f"started-{number}-{socket.gethostname()}").touch()
    if cue:
        await_cue(cue)
    return socket.gethostname()


def worker_on(client, section):
    def found():
        workers = client.scheduler_info(n_workers=-1)["workers"]
        return [address for address, info in workers.items() if info["name"].startswith(section)]

    return wait_until(found, f"a worker of {section}")


def partition(client):
    before = client.submit(
        where, "before", workers=worker_on(client, "far"), allow_other_workers=True
    )
    assert before.result() == "node1"
    during = [client.submit(where, number, "finish", retries=0) for number in range(2)]
    wait(during)
    assert client.gather(during) == ["node2", "node2"]
    assert client.submit(str.upper, before).result() == "NODE1"  # It was kept, not recomputed.
    print("gathered", flush=True)
    return during


def healed_partition(client):
    during = partition(client)
    await_cue("healed")
    far = worker_on(client, "far")
    assert client.submit(where, "after", workers=far).result() == "node1"
    # Its first incarnation finished one of these while cut off, and must not be believed.
    assert client.submit(list, during, workers=far).result() == ["node2", "node2"]


def exchange(client):
    one, other = worker_on(client, "both"), worker_on(client, "only")
    there = client.submit(bytes, 10**6, workers=one)
    back = client.submit(bytes.hex, there, workers=other)
    assert client.submit(len, back, workers=one).result(timeout=TIMEOUT) == 2 * 10**6
    print(*one)


def main():
    with Client(scheduler_file="scheduler.json", timeout=TIMEOUT) as client:
        client.wait_for_workers(2, timeout=TIMEOUT)
        globals()[sys.argv[1]](client)

"""The user's script: a stock client that runs seeded workloads until the faults are over.

Run again after its own death, it repeats the workload that it was in.
"""

import contextlib
import errno
import os
import random
import signal
import socket
import sys
import threading
from pathlib import Path

import psutil
from distributed import Client

from chaoslib import ledger
from chaoslib.checks import ANSWER_EVERY
from chaoslib.plan import RESET, Kind
from chaoslib.workloads import workloads_for


def break_connections(*_):
    for connection in psutil.Process().net_connections("tcp"):
        with contextlib.suppress(OSError):  # it has just closed
            if connection.raddr:
                with socket.socket(fileno=os.dup(connection.fd)) as duplicate:
                    duplicate.shutdown(socket.SHUT_RDWR)


@contextlib.contextmanager
def noting_answers(client):
    """The checks learn from these when the pool was well, and which workers it had."""
    over = threading.Event()

    def ask():
        while not over.wait(ANSWER_EVERY):
            ledger.write("answer", workers=list(client.nthreads()))

    threading.Thread(target=ask, daemon=True).start()
    try:
        yield
    finally:
        over.set()


def connect(path):
    """Dask itself reads the file here, and gives up if the disk fails or the file goes."""
    while True:
        try:
            return Client(scheduler_file=str(path), timeout=60)
        except OSError as error:
            if error.errno not in (errno.EIO, errno.ENOENT):
                raise


def main(seed, folder):
    signal.signal(RESET, break_connections)
    order = workloads_for(Kind(seed))
    random.Random(seed).shuffle(order)
    number = len(ledger.Reader().read("done"))
    client = connect(folder / "scheduler.json")
    with client, noting_answers(client):
        while True:
            last = (folder / "calm").exists()  # one whole workload runs after the last fault
            workload = order[number % len(order)]
            name = f"{workload.__name__}{number}"
            ledger.write("began", workload=name)
            held = workload(client, name, random.Random(f"{seed} {number}"))
            ledger.write("done", workload=name)
            del held  # only now, as whatever is released may be computed again
            number += 1
            if last:
                return


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))

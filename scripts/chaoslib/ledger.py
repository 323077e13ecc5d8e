"""What really happened, as each process saw it: the witness that does not rely on the pool."""

import json
import os
import time

LEDGER = "CHAOS_LEDGER"
SECTION = "CHAOS_SECTION"
WORKER = "CHAOS_WORKER"


def write(event, **fields):
    who = {"pid": os.getpid(), "section": os.environ.get(SECTION), "worker": os.environ.get(WORKER)}
    line = json.dumps({"at": round(time.time(), 3), "event": event, **who, **fields}) + "\n"
    with open(os.environ[LEDGER], "ab", buffering=0) as file:  # one write, so it is atomic
        file.write(line.encode())


class Reader:
    """It parses each line once, however often it is asked."""

    def __init__(self):
        self._entries, self._offset = [], 0

    def read(self, *events):
        with open(os.environ[LEDGER], "rb") as file:
            file.seek(self._offset)
            lines = [line for line in file if line.endswith(b"\n")]
        self._offset += sum(map(len, lines))
        self._entries += map(json.loads, lines)
        return [entry for entry in self._entries if not events or entry["event"] in events]


def dask_setup(worker):
    """Workers preload this module, so that a fault can find them."""
    os.environ[WORKER] = worker.address
    write("worker")

"""What really happened, as each process saw it: the witness that does not rely on the pool."""

import json
import os
import time

LEDGER = "CHAOS_LEDGER"
SECTION = "CHAOS_SECTION"


def write(event, **fields):
    who = {"pid": os.getpid(), "section": os.environ.get(SECTION)}
    line = json.dumps({"at": round(time.time(), 3), "event": event, **who, **fields}) + "\n"
    with open(os.environ[LEDGER], "ab", buffering=0) as file:  # one write, so it is atomic
        file.write(line.encode())


def read(event=None):
    with open(os.environ[LEDGER]) as file:
        entries = [json.loads(line) for line in file if line.endswith("\n")]
    return [entry for entry in entries if event in (None, entry["event"])]


def dask_setup(worker):
    """Workers preload this module, so that a fault can find them."""
    write("worker")

"""The tasks. They mostly sleep, so that a small machine can host many."""

import ctypes
import hashlib
import subprocess
import time

import elastic_mpi
from chaoslib import ledger


def value_of(name, size=32):
    return hashlib.shake_128(name.encode()).digest(size)


def digest(values):
    return hashlib.sha256(b"".join(values)).digest()


def work(name, seconds, size=32):
    ledger.write("start", task=name)
    time.sleep(seconds)
    return value_of(name, size)


def combine(name, *values):
    ledger.write("start", task=name)
    time.sleep(0.1)
    return digest(values)


def call_program(name, seconds):
    """Careless on purpose: it returns as if all were well when its program is killed."""
    ledger.write("start", task=name)
    script = f"sleep {seconds} && echo {name}"
    return subprocess.run(["sh", "-c", script], capture_output=True, text=True).stdout.strip()


def iterate(name, steps):
    ledger.write("start", task=name)
    done, value = elastic_mpi.restore((0, value_of(name)))
    while done < steps:
        time.sleep(0.25)
        done, value = done + 1, digest([value])
        elastic_mpi.checkpoint((done, value))
    return value


def delay_block(block):
    ledger.write("start", task="block")
    time.sleep(0.15)
    return block


def guilty_of_raising(name):
    raise ValueError(name)


def guilty_of_crashing(name):
    ledger.write("start", task=name)
    ctypes.string_at(0)

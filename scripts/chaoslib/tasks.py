"""The tasks. They mostly sleep, so that a small machine can host many."""

import contextlib
import ctypes
import hashlib
import multiprocessing
import os
import subprocess
import time
from concurrent.futures import ProcessPoolExecutor

import distributed

import elastic_mpi
from chaoslib import ledger
from elastic_mpi.engine.current import current_task

# A task is slow if it takes this long for a result this small. The pool must then keep that.
SLOW, SMALL = 0.1, 10_000


@contextlib.contextmanager
def attempt(name, *, slow=True, **facts):
    began = time.time()
    # When its worker began it, and went on to import what it needs.
    taken_at = began - (time.monotonic() - current_task.get().began_at)
    ledger.write("start", task=name, taken_at=taken_at, **facts)
    yield
    ledger.write("end", task=name, began=began, slow=slow, **facts)


def value_of(name, size=32):
    return hashlib.shake_128(name.encode()).digest(size)


def digest(values):
    return hashlib.sha256(b"".join(values)).digest()


def derived(name, size, values):
    return digest([name.encode(), *values]) * (size // 32)


def work(name, seconds, size=32):
    with attempt(name, slow=seconds >= SLOW and size <= SMALL):
        time.sleep(seconds)
        return value_of(name, size)


def derive(name, seconds, size, *values):
    with attempt(name, slow=seconds >= SLOW and size <= SMALL, has_inputs=bool(values)):
        time.sleep(seconds)
        return derived(name, size, values)


def combine(name, *values):
    with attempt(name, has_inputs=True):
        time.sleep(SLOW)
        return digest(values)


def work_under_lock(name, kind, lock):
    lock = f"{lock}.{kind}"
    naming = {"names": [lock, name]} if kind == "MultiLock" else {"name": lock}
    with attempt(name), getattr(distributed, kind)(**naming):
        began = time.time()
        time.sleep(0.2)
        ledger.write("locked", task=name, lock=lock, began=began)
    return value_of(name)


def call_program(name, seconds):
    """Careless on purpose: it returns as if all were well when its program is killed."""
    with attempt(name):
        script = f"sleep {seconds} && echo {name}"
        return subprocess.run(["sh", "-c", script], capture_output=True, text=True).stdout.strip()


def call_mpi_program(name):
    with attempt(name):
        argv = ["sh", "-c", f"sleep 0.5 && echo {name}"]
        return elastic_mpi.run_program(argv, capture_output=True, text=True).stdout.split()


def fork_a_pool(name):
    with attempt(name), ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
        return pool.submit(_slowly, name).result()


def fork_a_child(name):
    """As careless as `call_program`. The child has all the worker's connections open."""
    with attempt(name):
        hears, tells = os.pipe()
        if (pid := os.fork()) == 0:
            try:
                os.write(tells, _slowly(name))
            finally:
                os._exit(0)
        os.close(tells)
        os.waitpid(pid, 0)
        with open(hears, "rb", buffering=0) as pipe:
            return pipe.read(32)


def _slowly(name):
    time.sleep(0.5)
    return value_of(name)


def iterate(name, steps):
    """Each step is noted as a task, since a checkpoint must keep it from being repeated."""
    ledger.write("start", task=name)
    restored_at = time.time()
    done, value = elastic_mpi.restore((0, value_of(name)))
    while done < steps:
        with attempt(f"{name}.step{done}", decided_at=restored_at):
            time.sleep(0.25)
        done, value = done + 1, digest([value])
        elastic_mpi.checkpoint((done, value))
    return value


def delay_block(block, name, block_id=None):
    with attempt(f"{name}.{block_id}", is_shuffled=True):
        time.sleep(0.3)
        return block


def delay_partition(partition, name, partition_info=None):
    return delay_block(partition, name, partition_info["number"])


def guilty_of_raising(name):
    raise ValueError(name)


def guilty_of_crashing(name):
    ledger.write("start", task=name)
    ctypes.string_at(0)

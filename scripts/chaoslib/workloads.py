"""The user's script: a stock client that runs seeded workloads and checks every result.

Run again after its own death, it repeats the workload that it was in.
"""

import contextlib
import os
import random
import signal
import socket
import sys
from pathlib import Path

import dask
import psutil
from distributed import Client, KilledWorker, as_completed

from chaoslib import ledger, tasks
from chaoslib.plan import RESET


def expect(what, found, wanted):
    if found != wanted:
        raise AssertionError(f"wrong result of {what}: {found!r:.80}, not {wanted!r:.80}")


def hold(futures, wanted):
    """Check each result as it comes, and again at the end. `futures` maps to tasks' names."""
    for future in as_completed(futures):
        ledger.write("held", task=futures[future])
        expect(futures[future], future.result(), wanted[futures[future]])
    for future, name in futures.items():
        expect(name, future.result(), wanted[name])
    return futures


def sweep(client, name, random, sizes=(32,)):
    names = [f"{name}.{index}" for index in range(16)]
    seconds = [round(random.uniform(0.05, 1.0), 2) for _ in names]
    chosen = random.choices(sizes, k=len(names))
    futures = client.map(tasks.work, names, seconds, chosen)
    wanted = {name: tasks.value_of(name, size) for name, size in zip(names, chosen, strict=True)}
    return hold(dict(zip(futures, names, strict=True)), wanted)


def bulky_sweep(client, name, random):
    return sweep(client, name, random, sizes=(100_000, 1_000_000, 3_000_000))


def tiny_tasks(client, name, random):
    names = [f"{name}.{index}" for index in range(300)]
    # A few slow ones, to catch a deep prefetch with tasks in its queue.
    seconds = [1.0 if random.random() < 0.02 else 0.0 for _ in names]
    futures = client.map(tasks.work, names, seconds)
    return hold(dict(zip(futures, names, strict=True)), {n: tasks.value_of(n) for n in names})


def web(client, name, random):
    """Futures that depend on each other and on scattered data."""
    values = [tasks.value_of(f"{name}.input{index}") for index in range(3)]
    inputs = list(zip(client.scatter(values), values, strict=True))
    futures, wanted = {}, {}
    for task in (f"{name}.{index}" for index in range(24)):
        chosen, their_values = zip(*random.sample(inputs, 2), strict=True)
        future = client.submit(tasks.combine, task, *chosen, tasks.value_of(task))
        futures[future], wanted[task] = task, tasks.digest([*their_values, tasks.value_of(task)])
        inputs.append((future, wanted[task]))
    return hold(futures, wanted), inputs


def tree(client, name, random):
    names = [f"{name}.{index}" for index in range(16)]
    nodes = [dask.delayed(tasks.work)(leaf, random.uniform(0.1, 0.6)) for leaf in names]
    values = [tasks.value_of(leaf) for leaf in names]
    while len(nodes) > 1:
        pairs = range(0, len(nodes), 2)
        nodes = [dask.delayed(tasks.combine)(f"{name}.join", *nodes[i : i + 2]) for i in pairs]
        values = [tasks.digest(values[i : i + 2]) for i in pairs]
    expect(name, nodes[0].compute(), values[0])


def programs(client, name, random):
    names = [f"{name}.{index}" for index in range(10)]
    futures = client.map(tasks.call_program, names, [random.choice((0.3, 1)) for _ in names])
    return hold(dict(zip(futures, names, strict=True)), {name: name for name in names})


def checkpoints(client, name, random):
    wanted, steps = {}, random.randint(10, 16)
    for task in (f"{name}.{index}" for index in range(3)):
        wanted[task] = tasks.value_of(task)
        for _ in range(steps):
            wanted[task] = tasks.digest([wanted[task]])
    return hold({client.submit(tasks.iterate, task, steps): task for task in wanted}, wanted)


def real_faults(client, name, random):
    """The guilty fail, each in its own way, among innocents that do not."""
    crashing = client.submit(tasks.guilty_of_crashing, f"{name}.guilty")
    raising = client.submit(tasks.guilty_of_raising, name, retries=1)
    innocents = sweep(client, name, random)
    expect(f"{name}'s exception", repr(raising.exception()), repr(ValueError(name)))
    expect(f"{name}'s crash", isinstance(crashing.exception(), KilledWorker), True)
    return innocents


def rechunk(client, name, random):
    import dask.array
    import numpy

    data = numpy.random.default_rng(random.getrandbits(32)).integers(1000, size=(120, 120))
    rows = dask.array.from_array(data, chunks=(10, -1)).map_blocks(tasks.delay_block, meta=data)
    columns = rows.rechunk((-1, 10), method="p2p").map_blocks(tasks.delay_block, meta=data)
    expect(name, columns.compute().tolist(), data.tolist())


def shuffle(client, name, random):
    import dask.dataframe
    import pandas

    data = pandas.DataFrame({"key": random.choices(range(50), k=2000), "row": range(2000)})
    frame = dask.dataframe.from_pandas(data, 10).map_partitions(tasks.delay_block, meta=data[:0])
    frame = frame.shuffle("key", shuffle_method="p2p")
    found = frame.map_partitions(tasks.delay_block, meta=data[:0]).compute().sort_values("row")
    expect(name, found.values.tolist(), data.values.tolist())


WORKLOADS = (
    *(sweep, bulky_sweep, tiny_tasks, web, tree),
    *(programs, checkpoints, real_faults, rechunk, shuffle),
)


def break_connections(*_):
    for connection in psutil.Process().net_connections("tcp"):
        with contextlib.suppress(OSError):  # it has just closed
            if connection.raddr:
                with socket.socket(fileno=os.dup(connection.fd)) as duplicate:
                    duplicate.shutdown(socket.SHUT_RDWR)


def main(seed, folder):
    signal.signal(RESET, break_connections)
    order = random.Random(seed).sample(WORKLOADS, len(WORKLOADS))
    number = len(ledger.read("done"))
    with Client(scheduler_file=str(folder / "scheduler.json"), timeout=60) as client:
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

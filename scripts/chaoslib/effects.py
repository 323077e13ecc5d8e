"""Work that is not pure: it draws random values, changes its inputs, and writes files.

Each workload checks that its outcome is one that an undisturbed run could have had.
"""

import contextlib
import os
import tempfile
import time
from pathlib import Path

import dask

from chaoslib import ledger, tasks
from chaoslib.checks import HAS_VARIED, expect
from elastic_mpi import ElasticMPIError

LINES = 8


def draw(name, size):
    with tasks.attempt(name, slow=False):
        return os.urandom(size)


def look_at(name, seconds, drawn):
    """It is not noted as slow, since it rightly runs again if its input comes out otherwise."""
    with tasks.attempt(name, slow=False):
        time.sleep(seconds)
        return tasks.digest([drawn])


def random_values(client, name, random):
    groups = []
    for group in (f"{name}.{index}" for index in range(4)):
        size = random.choice((32, 400_000, 8_000_000))
        drawn = dask.delayed(draw)(group, size, dask_key_name=f"draw-{group}")
        look = dask.delayed(look_at, pure=True)
        groups.append([look(f"{group}.{n}", random.choice((0, 0.2, 0.6)), drawn) for n in range(5)])
    futures = [client.compute(group) for group in groups]
    for number, group in enumerate(futures):
        try:
            seen = {future.result() for future in group} | set(client.gather(group))
        except ElasticMPIError as error:
            if HAS_VARIED not in str(error):
                raise
            ledger.write("stopped", task=f"{name}.{number}")
        else:
            expect(f"the values that {name}.{number} has had", len(seen), 1)
    return futures


def add_one(name, counter):
    with tasks.attempt(name, slow=False):
        counter[0] += 1
        time.sleep(0.2)
        return counter


def changes_in_place(client, name, random, scatters=False):
    def start(size):
        if not scatters:
            return dask.delayed(bytearray)(size)
        if random.random() < 0.5:
            # A direct scatter rightly raises if its worker is lost during the call.
            with contextlib.suppress(OSError):
                return client.scatter(bytearray(size), direct=True, hash=False)
        return client.scatter(bytearray(size), hash=False)

    chains = [start(random.choice((8, 400_000, 4_000_000))) for _ in range(4)]
    for step in range(5):
        chains = [dask.delayed(add_one)(f"{name}.{n}.{step}", c) for n, c in enumerate(chains)]
    found = dask.compute(*(chain[0] for chain in chains), optimize_graph=False)
    expect(name, found, (5,) * 4)


def changes_to_scattered_data(client, name, random):
    changes_in_place(client, name, random, scatters=True)


def stage(name):
    """Its section's temporary folder is emptied when that section has ended."""
    with tasks.attempt(name, slow=False):
        time.sleep(0.2)
        (path := Path(tempfile.gettempdir(), name)).write_text(name)
        return path


def read_staged(name, path):
    with tasks.attempt(name, slow=False):
        time.sleep(0.3)
        return path.read_text()


def local_files(client, name, random):
    names = [f"{name}.{index}" for index in range(4)]
    staged = client.map(stage, names)
    for turn in range(3):
        found = client.map(read_staged, [f"{each}.read{turn}" for each in names], staged)
        expect(name, client.gather(found), names)


def write_slowly(name, path):
    with tasks.attempt(name), open(path, "w", buffering=1) as file:
        for _ in range(LINES):
            print(signature := f"{name} {os.getpid()}", file=file)
            time.sleep(0.1)
    return signature


def shared_files(client, name, random):
    """The round's checks read them again at its end, when every frozen job has woken."""
    names = [f"{name}.{index}" for index in range(8)]
    Path(name).mkdir(exist_ok=True)
    paths = [Path(name, each).resolve() for each in names]
    futures = client.map(write_slowly, names, paths, pure=False)
    for path, signature in zip(paths, client.gather(futures), strict=True):
        expect(path, path.read_text(), f"{signature}\n" * LINES)
        ledger.write("wrote", path=str(path), text=path.read_text())

"""A preload that delays a worker's calls below one folder, as a shared file system would.

It delays each `open` by path, each read of shards, and the writing of a worker's file. As on NFS, a
read counts once for each `LARGEST_READ`, and writes are gathered until `WRITE_BUFFER` is full or
the file is closed. Nothing is cached. It does not see what compiled code does for itself.
"""

import math
import os
import sys
import time

from elastic_mpi.store.results import files
from elastic_mpi.store.results.shards import ShardFile

FOLDER_VARIABLE = "BENCHMARK_SLOW_FOLDER"
DELAY = 0.002
LARGEST_READ = 2**20
WRITE_BUFFER = 8 * 2**20


def dask_setup(worker):
    folder = os.path.join(os.environ[FOLDER_VARIABLE], "")
    real_folder = os.path.join(os.path.realpath(folder), "")
    preadv = os.preadv
    write_at = files.write_at

    def delay_open(event, arguments):
        by_path = event == "open" and not isinstance(arguments[0], int)
        if by_path and os.path.abspath(os.fsdecode(arguments[0])).startswith(folder):
            time.sleep(DELAY)

    def slow_read(descriptor, *arguments):
        size = preadv(descriptor, *arguments)
        if os.readlink(f"/proc/self/fd/{descriptor}").startswith(real_folder):
            time.sleep(DELAY * math.ceil(size / LARGEST_READ))
        return size

    def slow_write(path, offset, pieces):
        pieces = list(pieces)
        write_at(path, offset, pieces)
        writes = math.ceil(sum(memoryview(piece).nbytes for piece in pieces) / WRITE_BUFFER)
        time.sleep(DELAY * (writes + 1))  # The last call closes the file.

    sys.addaudithook(delay_open)
    os.preadv = slow_read
    files.write_at = slow_write


def calls_in_a_round_trip(path):
    """Shows whether the delay is in force. A byte's way there and back takes five calls."""
    times = []
    for _ in range(5):
        start = time.monotonic()
        files.write_at(path, 0, [b"x"])
        ShardFile.at(path).read(0, 1)
        times.append(time.monotonic() - start)
    os.remove(path)
    return min(times) / DELAY

"""A preload that delays each `open` below one folder, as a shared file system would.

It sees what Python opens by path, and not what compiled code opens for itself.
"""

import os
import sys
import time

FOLDER_VARIABLE = "BENCHMARK_SLOW_FOLDER"
DELAY = 0.002


def dask_setup(worker):
    folder = os.path.join(os.environ[FOLDER_VARIABLE], "")

    def delay(event, arguments):
        by_path = event == "open" and not isinstance(arguments[0], int)
        if by_path and os.path.abspath(os.fsdecode(arguments[0])).startswith(folder):
            time.sleep(DELAY)

    sys.addaudithook(delay)


def quickest_open(path):
    """Shows whether the delay is in force."""
    times = []
    for _ in range(5):
        start = time.monotonic()
        with open(path, "a"):
            times.append(time.monotonic() - start)
    os.remove(path)
    return min(times)

"""A preload that holds each worker's writes of results to 100 MB a second."""

import io
import time

from elastic_mpi.store.results import files

SPEED = 100e6


class SlowFile(io.BufferedWriter):
    def write(self, data):
        time.sleep(len(data) / SPEED)
        return super().write(data)


def dask_setup(worker):
    files.opened_to_write = lambda path: SlowFile(io.FileIO(files.create(path), "w"))

"""Reads the logs of batch jobs."""

from __future__ import annotations

import os


def last_bytes(log: str, count: int) -> bytes:
    # Without O_NONBLOCK, a log that is a pipe would stop the reader.
    with open(os.open(log, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        file.seek(max(0, os.fstat(file.fileno()).st_size - count))
        return file.read(count)

"""Faults of the state folder that a local disk does not give on demand."""

import contextlib
import errno
import os
import threading

from harness.tasks import LONGEST


@contextlib.contextmanager
def hung(monkeypatch):
    """Each file of results in this process opens only when the block has ended."""
    over = threading.Event()
    _before_open(monkeypatch, lambda _: over.wait(LONGEST))
    try:
        yield
    finally:
        over.set()


def unseen_by_workers(monkeypatch):
    def refuse(path):
        if path.endswith(".dat"):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)

    _before_open(monkeypatch, refuse)


def _before_open(monkeypatch, action):
    def intercept(real):
        def open_file(path, *args, **kwargs):
            if "/kept/" in str(path):
                action(str(path))
            return real(path, *args, **kwargs)

        return open_file

    monkeypatch.setattr("os.open", intercept(os.open))
    monkeypatch.setattr("io.open", intercept(open))

"""What the workers run. This imports nothing heavy, so that it adds nothing to what is timed."""

import os
import signal
import time
from pathlib import Path


def no_op(number):
    return number


def nap(number, seconds, starts):
    with open(starts, "a") as log:
        log.write(f"{number}\n")
    time.sleep(seconds)
    return number


def note_start(number, folder):
    """Write down when and where it began, and run until it is told to end."""
    with open(f"{folder}/starts", "a") as log:
        log.write(f"{number} {os.getpid()} {time.monotonic()}\n")
    deadline = time.monotonic() + 60
    while not os.path.exists(f"{folder}/end") and time.monotonic() < deadline:
        time.sleep(0.02)


def raise_now():
    raise ValueError(time.monotonic())


def crash_once(marker):
    """Kill the worker. The next attempt returns how long ago that was."""
    if os.path.exists(marker):
        return time.monotonic() - float(Path(marker).read_text())
    Path(marker).write_text(repr(time.monotonic()))
    os.kill(os.getpid(), signal.SIGKILL)

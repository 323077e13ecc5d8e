"""Waiting on a condition, with a deadline."""

import time

PATIENCE = 60


def wait_until(condition, what, timeout=PATIENCE):
    """Return the condition's first true value. `what` completes "timed out waiting for"."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"timed out after {timeout} s waiting for {what}")
        time.sleep(0.02)
    return value

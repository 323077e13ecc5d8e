"""Waiting on a condition, with a deadline."""

import time

TIMEOUT = 60


def wait_until(condition, what, timeout=TIMEOUT):
    """Return the condition's first true value. `what` completes "timed out waiting for"."""
    began = time.monotonic()
    while not (value := condition()):
        if (waited := time.monotonic() - began) > timeout:
            raise AssertionError(f"timed out after {timeout} s waiting for {what}")
        time.sleep(min(0.02 + waited / 10, 0.15))  # asking often would slow what is awaited
    return value

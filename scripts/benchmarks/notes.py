"""What slow tasks note about themselves, and the figures that follow from that for any system."""

import collections
import contextlib
import os
import time

SECTION_VARIABLE = "BENCHMARK_SECTION"


@contextlib.contextmanager
def slow(number, seconds, path):
    """Makes its body last `seconds` longer, and notes the start and the end."""
    # All processes share this machine's monotonic clock.
    attempt = f"{number} {os.environ[SECTION_VARIABLE]} {time.monotonic()}"
    _append(path, attempt)
    time.sleep(seconds)
    yield
    _append(path, f"{attempt} {time.monotonic()}")


def _append(path, line):
    with open(path, "a") as file:
        file.write(f"{line}\n")


def tally(text, killed_at):
    """`killed_at` has the time of each killed section. As in `status`, what still runs is left out.

    Goodput is useful / (useful + repeated + lost + failed), and no slow task fails by itself.
    """
    ends = {}
    for number, section, start, *end in map(str.split, text.splitlines()):
        ends[number, section, float(start)] = float(end[0]) if end else None
    runs, useful, wasted = collections.Counter(), 0.0, 0.0
    for (number, section, start), end in ends.items():
        if end is None:
            wasted += max(0.0, killed_at.get(section, start) - start)
        elif runs[number]:
            wasted += end - start
        else:
            useful += end - start
        runs[number] += end is not None
    if not (completed := len(+runs)):
        return {"completed": 0}
    goodput = 100 * useful / (useful + wasted)
    return {"completed": completed, "runs": runs.total() / completed, "goodput": goodput}

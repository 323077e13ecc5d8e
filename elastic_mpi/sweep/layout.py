"""Names the folders in a sweep's output, so that none holds more than some thousands of entries.

A shared file system slows down for all of its users when a folder is much larger.
"""

from __future__ import annotations

import re

LAST_FLAT_ROW = 3999  # Up to this row, a row's folder is directly in the output folder.
GROUP_SIZES = (1_000_000, 1000)
GROUP = re.compile(r"rows-[0-9]+-[0-9]+")

MAX_EARLIER = 2000  # So many outdated results go in earlier/, and so many in each folder in it.
OVERFLOW = "more-"  # This begins the names of those folders.

RUNNING = "running"
BUCKET_ROWS = 250  # A row may leave several attempts, so this is less than a group.
BUCKETS = 2000


def grouped(number: int) -> str:
    """Return the path of a later row, such as rows-4000-4999/4321."""
    firsts = ((number - number % size, size) for size in GROUP_SIZES if number >= size)
    return "".join(f"rows-{first}-{first + size - 1}/" for first, size in firsts) + str(number)


def bucket_of(number: int) -> int:
    """Choose among the folders over which the rows' attempts and checkpoints are spread."""
    return number // BUCKET_ROWS % BUCKETS


def running(number: int) -> str:
    """Name the folder of a row's attempts. These are siblings, so every `{dir}` is equally deep."""
    bucket = bucket_of(number)
    return f"{RUNNING}-{bucket}" if bucket else RUNNING

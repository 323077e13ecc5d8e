"""Finds the stored output of one task or of some sections."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Iterable
from pathlib import Path

from msgspec import Struct

from elastic_mpi.core.supervision.excerpts import label_of
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.store.journal.output_log import OutputEntry, read_output

MAX_CHARACTERS = 2_000_000
KEYS_LISTED = 30


class FoundOutput(Struct):
    """The result of a search. If several keys match, it has those keys and no entries."""

    entries: list[OutputEntry]
    keys: list[str] = []
    more: bool = False  # Older entries or further keys were left out.


def find_output(run: Path, subject: str, sections: Collection[str]) -> FoundOutput:
    """Find the output of the `sections`, or else of the task whose key contains `subject`."""
    try:
        if sections:
            return _newest(entry for entry in read_output(run) if entry.section in sections)
        known = dict.fromkeys(key for e in read_output(run) for _, key in e.excerpt.writers)
        keys = (
            [key for key in known if key == label_of(subject)]
            or [key for key in known if key.startswith(subject)]
            or [key for key in known if subject in key]
        )
        if len(keys) != 1:
            return FoundOutput([], keys[:KEYS_LISTED], len(keys) > KEYS_LISTED)
        found = _newest(e for e in read_output(run) if keys[0] in dict(e.excerpt.writers).values())
    except OSError as error:
        raise ElasticMPIError(f"Cannot read the output in {run}: {error.strerror}.") from None
    found.keys = keys
    return found


def _newest(entries: Iterable[OutputEntry]) -> FoundOutput:
    kept: deque[OutputEntry] = deque()
    size = 0
    more = False
    for entry in entries:
        kept.append(entry)
        size += len(entry.excerpt.text)
        while size > MAX_CHARACTERS:
            size -= len(kept.popleft().excerpt.text)
            more = True
    return FoundOutput(list(kept), more=more)

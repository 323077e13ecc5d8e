"""Writes `results.csv`."""

from __future__ import annotations

import csv
import functools
import re
from collections.abc import Collection, Iterable
from pathlib import Path

from elastic_mpi.sweep.attempt import PENDING
from elastic_mpi.sweep.index import RowEntry

_OUTCOME = ("state", "exit_code", "signal", "seconds", "attempts", "host")
_FORMULA = re.compile(r"[\t\r\n]|\s*[-=+@\uff0d\uff1d\uff0b\uff20]")
_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")


def write_table(path: Path, columns: Collection[str], entries: Iterable[RowEntry]) -> None:
    """A reader sees the last one whole until this one is."""
    draft = path.with_name(f".{path.name}.new")
    with open(draft, "w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["row", *(_inert(_heading(name, columns)) for name in columns), *_OUTCOME])
        for number, cells, _, outcome in entries:
            facts = [getattr(outcome, name, None) for name in _OUTCOME]
            state, host = facts[0] or PENDING, _inert(facts[-1] or "")
            values = (_inert(cells.get(name, "")) for name in columns)
            writer.writerow([number, *values, state, *facts[1:-1], host])
    draft.replace(path)


def _heading(name: str, columns: Collection[str]) -> str:
    heading = name
    while heading in ("row", *_OUTCOME) or (heading != name and heading in columns):
        heading = f"param_{heading}"
    return heading


@functools.lru_cache(4096)
def _inert(text: str) -> str:
    """A spreadsheet takes what follows an apostrophe for text."""
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text

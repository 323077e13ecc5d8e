"""Writes `results.csv`."""

from __future__ import annotations

import csv
import functools
import re
from collections.abc import Collection, Iterable
from pathlib import Path

from elastic_mpi.runtime.atomic import drafted
from elastic_mpi.sweep.attempt import PENDING
from elastic_mpi.sweep.index import RowEntry

_OUTCOME = ("state", "exit_code", "signal", "seconds", "attempts", "host")
_FORMULA = re.compile(r"[\t\r\n]|\s*[-=+@\uff0d\uff1d\uff0b\uff20]")
_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")


def write_table(
    path: Path, columns: Collection[str], entries: Iterable[RowEntry], *, draft_folder: Path
) -> None:
    """Replace the table in one step, so that a reader never sees it half-written.

    The rows are streamed into a draft. A kill leaves that draft behind in `draft_folder`.
    """
    with drafted(draft_folder / path.name, "", 0o666) as draft:
        with open(draft, "w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file)
            headings = (_escape_formula(_heading(name, columns)) for name in columns)
            writer.writerow(["row", *headings, *_OUTCOME])
            writer.writerows(_cells(entry, columns) for entry in entries)
        draft.replace(path)


def _cells(entry: RowEntry, columns: Collection[str]) -> list[object]:
    state, *facts, host = (getattr(entry.outcome, name, None) for name in _OUTCOME)
    values = (_escape_formula(entry.cells.get(name, "")) for name in columns)
    return [entry.number, *values, state or PENDING, *facts, _escape_formula(host or "")]


def _heading(name: str, columns: Collection[str]) -> str:
    """Rename a column whose name the table uses itself."""
    heading = name
    while heading in ("row", *_OUTCOME) or (heading != name and heading in columns):
        heading = f"param_{heading}"
    return heading


@functools.lru_cache(4096)
def _escape_formula(text: str) -> str:
    """Put an apostrophe before a formula, so that a spreadsheet takes it for text."""
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text

"""Writes `results.csv`."""

from __future__ import annotations

import csv
import functools
import re
from collections.abc import Collection

from elastic_mpi.runtime.atomic import drafted
from elastic_mpi.sweep.attempt import PENDING
from elastic_mpi.sweep.folder import OutFolder
from elastic_mpi.sweep.index import Index, RowEntry
from elastic_mpi.sweep.placeholders import DIR
from elastic_mpi.sweep.syncing import sync

_OUTCOME = ("state", "exit_code", "signal", "seconds", "attempts", "host")
_FORMULA = re.compile(r"[\t\r\n]|\s*[-=+@\uff0d\uff1d\uff0b\uff20]")
_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")


def write_table(out: OutFolder, index: Index) -> None:
    """Replace the table in one step, so that no reader and no power cut finds it half-written.

    The rows are streamed into a draft. A kill leaves that draft behind among the attempts.
    """
    # Where the folder of each row is its number, a column for it would say nothing.
    has_groups = index.count > out.last_flat_row
    own = [*_OUTCOME, DIR] if has_groups else _OUTCOME
    columns = index.columns
    with drafted(out.running / out.table.name, "", 0o666, sync=False) as draft:
        with open(draft, "w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file)
            headings = (_escape_formula(_heading(name, columns, own)) for name in columns)
            writer.writerow(["row", *headings, *own])
            for entry in index.entries():
                place = [out.place_of(entry.number)] if has_groups else []
                writer.writerow(_cells(entry, columns) + place)
        sync(draft)
        draft.replace(out.table)
    sync(out.path)


def _cells(entry: RowEntry, columns: Collection[str]) -> list[object]:
    state, *facts, host = (getattr(entry.outcome, name, None) for name in _OUTCOME)
    values = (_escape_formula(entry.cells.get(name, "")) for name in columns)
    return [entry.number, *values, state or PENDING, *facts, _escape_formula(host or "")]


def _heading(name: str, columns: Collection[str], own: Collection[str]) -> str:
    """Rename a column whose name the table uses itself."""
    heading = name
    while heading in ("row", *own) or (heading != name and heading in columns):
        heading = f"param_{heading}"
    return heading


@functools.lru_cache(4096)
def _escape_formula(text: str) -> str:
    """Put an apostrophe before a formula, so that a spreadsheet takes it for text."""
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text

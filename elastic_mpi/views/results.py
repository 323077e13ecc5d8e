"""Lays out kept results for `elastic-mpi results`, as lines or as JSON."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterator, Sequence

from rich.cells import cell_len
from rich.text import Text

from elastic_mpi.config.units import format_duration, format_size
from elastic_mpi.core.text import counted, one_line
from elastic_mpi.views import words
from elastic_mpi.views.kept_results import FoundResults, KeptResult
from elastic_mpi.views.terminal import span

MAX_KEY_WIDTH = 60  # A longer key is shown whole, but does not widen the other rows.


def results_json(found: FoundResults, limit: int) -> str:
    names = [field.name for field in dataclasses.fields(KeptResult)]
    rows = [{name: getattr(record, name) for name in names} for record in found.records(limit)]
    selection = found.selection
    omitted = {
        "older": len(selection.results) - len(rows),
        "inner": selection.inner,
        "superseded": selection.superseded,
    }
    data = {"results": rows, "checkpoints": found.checkpoints, "omitted": omitted}
    return json.dumps(data, default=repr)  # A key may have bytes.


def results_lines(found: FoundResults, limit: int, text: str) -> Iterator[Text]:
    """Yield a table of the newest results, and a summary of all."""
    records = list(found.records(limit))
    if records:
        yield from _table(records)
        yield Text()
    yield span(_summary(found, text))
    selection = found.selection
    for count, noun, flag in (
        (len(selection.results) - len(records), "older result", "--limit 0"),
        (selection.inner, "inner result", "--inner"),
        (selection.superseded, "superseded result", "--all-runs"),
    ):
        if count:
            yield span(f"Not shown: {counted(count, noun)} (add {flag}).", "dim")


def _table(records: Sequence[KeptResult]) -> Iterator[Text]:
    """Align the rows as plain text, since `terminal.table` would take minutes for 500,000."""
    keys = [one_line(str(record.key)) for record in records]
    width = max(len("KEY"), min(MAX_KEY_WIDTH, max(map(cell_len, keys))))

    def row(time: str, took: str, size: str, key: str, call: str) -> str:
        padding = " " * (width - cell_len(key))
        return f"{time:19}  {took:>6}  {size:>7}  {key}{padding}  {call}"

    yield span(row("COMPUTED", "TOOK", "SIZE", "KEY", "CALL"), "bold")
    for record, key in zip(records, keys, strict=True):
        took = "-" if record.seconds is None else format_duration(record.seconds)
        time = words.date(record.time) if record.time else "-"
        yield span(row(time, took, format_size(record.size), key, record.call))


def _summary(found: FoundResults, text: str) -> str:
    results = found.selection.results
    size = format_size(sum(result.value.size for result in results))
    amount = f"{counted(len(results), 'result')} ({size})" if results else "No results"
    matching = f" with {text!r} in the key or call" if text else ""
    more = f", and {counted(found.checkpoints, 'checkpoint')}" if found.checkpoints else ""
    return f"{amount}{matching} in {found.folder}{more}."

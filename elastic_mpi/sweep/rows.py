"""Reads rows, one at a time, from a table, JSON Lines, a list of lines or a grid."""

from __future__ import annotations

import csv
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePath
from typing import NamedTuple

from elastic_mpi.core.text import counted
from elastic_mpi.errors import ElasticMPIError

FORMATS = ("csv", "jsonl", "lines")
LINE = "line"  # A list of lines has this one column.
_BY_SUFFIX = {".csv": "csv", ".tsv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl"}
_DELIMITERS = ",;\t"
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")

Lines = Iterator[tuple[int, str]]


class Row(NamedTuple):
    """A row of the input, with the number of the line on which it begins."""

    line: int
    cells: dict[str, str]


class BadLine(Exception):
    def __init__(self, line: int, cause: str) -> None:
        self.line = line
        self.cause = cause


def read(
    text: Iterable[str], name: str, format: str | None, *, names_columns: bool
) -> Iterator[Row]:
    """Read the rows of `text`, which has been decoded with surrogates for bad bytes.

    Without a `format` or a telling suffix in `name`, the text is a list of lines, unless
    `names_columns` says that the command uses named columns.
    """
    try:
        lines: Lines = itertools.dropwhile(lambda pair: not pair[1].strip(), _numbered_lines(text))
        first = next(lines, None)
        if first is None:
            return
        format = format or _BY_SUFFIX.get(PurePath(name).suffix.lower())
        if not format and not names_columns:
            format = "lines"
        elif not format:
            format = "jsonl" if first[1].lstrip().startswith("{") else "csv"
        reader = {"csv": _read_table, "jsonl": _read_objects, "lines": _read_lines}[format]
        yield from reader(itertools.chain([first], lines))
    except BadLine as error:
        raise ElasticMPIError(f"{name}, line {error.line}: {error.cause}.") from None


def grid(axes: Sequence[str]) -> Iterator[Row]:
    """Yield each combination of axes such as `re=1,2,4`. The last axis varies fastest."""
    values: dict[str, list[str]] = {}
    for axis in axes:
        name, _, listed = (part.strip() for part in axis.partition("="))
        if name in values:
            raise ElasticMPIError(f"--grid has {name} twice. Give all its values in one word.")
        values[name] = [value.strip() for value in listed.split(",")]
        if not (name and all(values[name])) or _NOT_TEXT.search(axis):
            raise ElasticMPIError(
                f"--grid {axis!r} is not a name with values. Write it like re=1,2,4, with no "
                "spaces, and put -- before the command."
            )
    for number, chosen in enumerate(itertools.product(*values.values()), 1):
        yield Row(number, dict(zip(values, chosen, strict=True)))


def _numbered_lines(text: Iterable[str]) -> Lines:
    for number, line in enumerate(text, 1):
        if _NOT_TEXT.search(line):
            raise BadLine(number, 'this is not UTF-8 text. In a spreadsheet, save as "CSV UTF-8"')
        yield number, line


def _read_lines(lines: Lines) -> Iterator[Row]:
    return (Row(number, {LINE: line.rstrip("\n")}) for number, line in lines if line.strip())


def _read_objects(lines: Lines) -> Iterator[Row]:
    advice = 'Each line must be one object, like {"mesh": "a", "re": 100}'
    for number, line in lines:
        if not line.strip():
            continue
        try:
            values = json.loads(line)
            # Numbers stay as they were written, so that 1e3 does not become 1000.0.
            as_written = json.loads(line, parse_float=str, parse_int=str)
        except (ValueError, RecursionError) as error:
            raise BadLine(
                number, f"this is not JSON ({getattr(error, 'msg', error)}). {advice}"
            ) from None
        if not isinstance(values, dict):
            raise BadLine(number, f"this is not an object. {advice}")
        cells = {
            name: text if isinstance(text, str) else json.dumps(values[name], ensure_ascii=False)
            for name, text in as_written.items()
        }
        if _NOT_TEXT.search("".join([*cells, *cells.values()])):
            raise BadLine(number, "a value has a character that no argument can hold")
        yield Row(number, cells)


def _read_table(lines: Lines) -> Iterator[Row]:
    start, header = next(pair for pair in itertools.chain(lines, [(0, "")]) if _has_text(pair))
    if hint := re.fullmatch(r"sep=(.)\n", header):  # Excel names the delimiter this way.
        delimiter = hint[1]
        start, header = next(lines, (start, ""))
    else:
        delimiter = max(_DELIMITERS, key=re.sub(r'"[^"]*"', "", header).count)
    # Whoever types "a, b" in the header does not mean the spaces below it either.
    is_padded = f"{delimiter} " in header or f" {delimiter}" in header
    texts = itertools.chain([header], (line for _, line in lines))
    records = _records(texts, start, delimiter, is_padded=is_padded)
    names = _names(*next(records, (start, [])))
    for line, cells in records:
        if len(cells) < len(names) or any(map(str.strip, cells[len(names) :])):
            raise BadLine(
                line,
                f"it has {counted(len(cells), 'value')}, and the header has {len(names)}. The "
                f"header is line {start}, and a value with {delimiter!r} in it needs double quotes",
            )
        yield Row(line, dict(zip(names, cells, strict=False)))


def _has_text(pair: tuple[int, str]) -> bool:
    """Return whether a line has more than empty cells, or is the "" that marks the end."""
    return not pair[1] or bool(pair[1].strip(f'{_DELIMITERS}" \n'))


def _records(
    texts: Iterable[str], start: int, delimiter: str, *, is_padded: bool
) -> Iterator[tuple[int, list[str]]]:
    """Yield each CSV record that is not empty, with the number of the line on which it begins."""
    taken: list[str] = []

    def remembered() -> Iterator[str]:
        for text in texts:
            taken.append(text)
            yield text

    line = start
    try:
        for cells in csv.reader(
            remembered(), delimiter=delimiter, skipinitialspace=is_padded, strict=True
        ):
            if any(map(str.strip, cells)):
                written = "".join(taken)
                yield line, [_unpadded(cell, written) for cell in cells] if is_padded else cells
            line += len(taken)
            taken.clear()
    except csv.Error as error:
        advice = 'Check that each double quote is closed, and write one inside a value as ""'
        raise BadLine(line, f"the table cannot be read from here ({error}). {advice}") from None


def _unpadded(cell: str, written: str) -> str:
    """Strip the spaces around a cell, unless it is in quotes in the record as it was `written`."""
    is_quoted = '"{}"'.format(cell.replace('"', '""')) in written
    return cell if is_quoted else cell.strip(" ")


def _names(line: int, cells: list[str]) -> list[str]:
    """Make the column names from the header's cells. An unnamed column gets its number."""
    names = [cell.strip() for cell in cells]
    while names and not names[-1]:
        names.pop()
    names = [name or f"column{number}" for number, name in enumerate(names, 1)]
    for name in names:
        if names.count(name) > 1:
            raise BadLine(line, f"the header has {name!r} twice. Rename one")
    return names

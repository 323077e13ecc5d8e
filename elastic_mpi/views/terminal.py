"""Builds and prints lines for a terminal.

All text enters through `span`, so markup and control codes in users' text have no effect.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Collection, Iterable, Sequence

from rich.console import Console
from rich.text import Text

from elastic_mpi.core.text import plain

GAP = 2

STYLES = {
    **dict.fromkeys(("running", "active", "finished", "ok"), "green"),
    **dict.fromkeys(("pending", "starting", "waiting"), "cyan"),
    **dict.fromkeys(("draining", "cancelled", "unreachable", "warning"), "yellow"),
    **dict.fromkeys(("lost", "failed", "crashed", "problem"), "red"),
    "skipped": "dim",
}


def open_console() -> Console:
    # Open MPI gives each rank a terminal, wherever mpirun's own output goes.
    terminal = sys.stdout.isatty() and "OMPI_COMM_WORLD_SIZE" not in os.environ
    return Console(
        force_terminal=terminal,
        color_system="auto" if terminal and not os.environ.get("NO_COLOR") else None,
    )


def show(console: Console, lines: Iterable[Text]) -> None:
    """Print the lines without wrapping them, so that a path or a key can be copied."""
    with console.capture() as captured:
        console.print(Text("\n").join(lines), soft_wrap=True)
    # A batch job's locale may be ASCII or Latin-1, whatever the users' text is.
    encoding = console.encoding
    console.file.write(captured.get().encode(encoding, "backslashreplace").decode(encoding))
    console.file.flush()


def span(text: object, style: str = "") -> Text:
    """Make a piece of one line, without control codes or line breaks."""
    return Text(plain(str(text)).replace("\n", " ").expandtabs(4), style=style)


def line(*parts: Text | str) -> Text:
    return Text.assemble(*(part if isinstance(part, Text) else span(part) for part in parts))


def state(name: str) -> Text:
    return span(name, STYLES.get(name, ""))


def block(text: str, indent: int) -> list[Text]:
    """Split a text into indented lines."""
    return [span((" " * indent + row).rstrip()) for row in plain(text).strip("\n").split("\n")]


def table(rows: Sequence[Sequence[Text | str]], right: Collection[int] = ()) -> list[Text]:
    """Align the cells in columns. The columns whose indices are in `right` align to the right."""
    cells = [[line(cell) for cell in row] for row in rows]
    widths = [max(cell.cell_len for cell in column) for column in zip(*cells, strict=True)]
    lines = []
    for row in cells:
        for index, cell in enumerate(row):
            pad = cell.pad_left if index in right else cell.pad_right
            pad(widths[index] - cell.cell_len)
        lines.append(Text(" " * GAP).join(row))
        lines[-1].rstrip()
    return lines


def headings(*names: str) -> list[Text]:
    return [span(name, "bold") for name in names]

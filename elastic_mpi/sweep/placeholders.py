"""Finds and fills `{column}` in a text. Other braces are the text's own, as in awk or JSON."""

from __future__ import annotations

import difflib
import re
from collections.abc import Collection, Mapping

from elastic_mpi.errors import ElasticMPIError

ROW = "row"
DIR = "dir"
CHECKPOINTS = "checkpoints"
BUILT_IN = (ROW, DIR, CHECKPOINTS)

_BRACES = re.compile(r"\{\{([^{}\n]*)\}\}|\{([^{}\n]*)\}")
_NAME = re.compile(r"[^\W\d][\w.-]*")


def written_in(text: str) -> set[str]:
    """Find the names in braces that may be columns, before the columns are known."""
    found = (
        match for match in _BRACES.finditer(text) if match[2] and not _is_shell_variable(match)
    )
    return {match[2] for match in found if re.fullmatch(r"\w[\w .-]*", match[2])}


def used_in(text: str, names: Collection[str], where: str) -> set[str]:
    """Find which of `names` the text uses. Raise for a placeholder that is misspelt or unknown."""
    used = set()
    for match in _BRACES.finditer(text):
        name = match[2]
        if name in names:
            used.add(name)
        elif name and not _is_shell_variable(match) and _looks_like_column(name, names):
            close = [each for each in names if each.casefold() == name.casefold()]
            close += difflib.get_close_matches(name, names, n=1)
            known = ", ".join(f"{{{each}}}" for each in names if each)
            advice = f"Did you mean {{{close[0]}}}?" if close else f"There are {known}."
            raise ElasticMPIError(
                f"{where} has {match[0]}, which is not a column. {advice} To keep the braces, "
                f"write {{{match[0]}}}."
            )
    return used


def fill(text: str, values: Mapping[str, str], names: Collection[str]) -> str:
    """Fill the placeholders in one pass, so that braces in a value stay as they are.

    `values` must have those of the `names` that the text uses.
    """

    def filled(match: re.Match[str]) -> str:
        escaped = match[1]
        if escaped is not None:
            return (
                f"{{{escaped}}}"
                if escaped in names or _looks_like_column(escaped, names)
                else match[0]
            )
        return values.get(match[2], match[0])

    return _BRACES.sub(filled, text)


def _is_shell_variable(match: re.Match[str]) -> bool:
    return match.string.endswith("$", 0, match.start())


def _looks_like_column(name: str, names: Collection[str]) -> bool:
    """Return whether a text in braces reads like a name, or a column with spaces or a format."""
    is_near = name.partition(":")[0].strip() in names or (
        " " in name.strip() and bool(difflib.get_close_matches(name, names, n=1, cutoff=0.8))
    )
    return bool(name.strip(": ")) and (is_near or bool(_NAME.fullmatch(name)))

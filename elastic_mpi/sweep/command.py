"""Checks the user's command and templates, and computes the fingerprint of each row."""

from __future__ import annotations

import functools
import hashlib
import json
import os
import shutil
import stat
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from elastic_mpi.errors import CRLF_ADVICE, ElasticMPIError
from elastic_mpi.site.inputs.commands import SCRIPT_SUFFIXES, text_of_script
from elastic_mpi.sweep import placeholders
from elastic_mpi.sweep.attempt import STDERR, STDOUT, Template
from elastic_mpi.sweep.placeholders import BUILT_IN, CHECKPOINTS, DIR, ROW
from elastic_mpi.sweep.rows import LINE


class Fingerprint(NamedTuple):
    """Digests of what a row is asked to do. They are stored in the journal."""

    values: str
    command: str
    program: str
    templates: str


class Command:
    """The program, its arguments and its templates, as the user has given them.

    `launch_options` holds whatever else about the program's start may change its result.
    """

    def __init__(
        self,
        words: Sequence[str],
        templates: Sequence[Path],
        launch_options: object,
        *,
        in_row_dir: bool,
    ) -> None:
        self._find = functools.lru_cache(1024)(_find_program)
        self.templates = _read_templates(templates)
        self._typed = _digest([words, launch_options, in_row_dir])
        self._templates = _digest([template[:2] for template in self.templates])
        scripts = list(filter(is_program, words[1:]))
        self._scripts = list(map(_content_digest, scripts))
        self.words = tuple(
            os.path.abspath(word) if in_row_dir and place and word in scripts else word
            for place, word in enumerate(words)
        )
        # The fingerprint has the content of these, so a new date on one is no change.
        programs = filter(is_program, self.words)
        self.binaries = {word for word in programs if text_of_script(word) is None}
        self.digest = _digest([self._typed, self._templates])
        self._texts = [("The command", word) for word in words]
        self._texts += [(f"The template {each.name}", each.text) for each in self.templates]
        self.names: list[str] = []
        self.used: set[str] = set()

    @property
    def names_columns(self) -> bool:
        """Return whether the command seems to name columns, which tells a table from a list."""
        written = (name for _, text in self._texts for name in placeholders.written_in(text))
        return any(name not in (*BUILT_IN, LINE) for name in written)

    def bind_columns(self, columns: Collection[str]) -> None:
        """Find the columns that the command uses, and refuse a placeholder that is not one."""
        self.names = [*columns, *BUILT_IN]
        if list(columns) == [LINE]:  # As in xargs, {} then stands for the line.
            self.words = tuple(word.replace("{}", f"{{{LINE}}}") for word in self.words)
            self._texts += [("The command", word) for word in self.words]
        for where, text in self._texts:
            self.used |= placeholders.used_in(text, self.names, where)
        for name in self.used.intersection(BUILT_IN, columns):
            raise ElasticMPIError(
                f"{{{name}}} has a meaning of its own, and a column is called {name} too. Rename "
                "the column."
            )

    def values_of(self, cells: Mapping[str, str]) -> dict[str, str]:
        """Pick the cells that the command uses. Raise `KeyError` if one is missing."""
        return {name: cells[name] for name in sorted(self.used) if name not in BUILT_IN}

    def program_of(self, number: int, values: Mapping[str, str]) -> str | None:
        """Find the program's absolute path, or return `None` if it is among the row's own files."""
        typed = placeholders.fill(self.words[0], {**values, ROW: str(number)}, self.names)
        return None if f"{{{DIR}}}" in typed or f"{{{CHECKPOINTS}}}" in typed else self._find(typed)

    def fingerprint(self, number: int, values: Mapping[str, str]) -> Fingerprint:
        program = self.program_of(number, values)
        return Fingerprint(
            _digest([values, number if ROW in self.used else None]),
            self._typed,
            _digest([program and _content_digest(program), *self._scripts]),
            self._templates,
        )


def _read_templates(paths: Sequence[Path]) -> tuple[Template, ...]:
    templates: dict[str, Template] = {}
    for path in paths:
        if path.name in (*templates, STDOUT, STDERR):
            raise ElasticMPIError(f"A row's folder has a {path.name} already. Rename {path}.")
        try:
            text = path.read_bytes().decode("utf-8-sig", "surrogateescape")
            mode = 0o777 if path.stat().st_mode & stat.S_IXUSR else 0o666
        except OSError as error:
            raise ElasticMPIError(f"--template {path} cannot be read: {error.strerror}.") from None
        if "\0" in text:
            raise ElasticMPIError(f"--template {path} is not text in UTF-8. Save it as that.")
        templates[path.name] = Template(path.name, text, mode)
    return tuple(templates.values())


def is_program(path: str) -> bool:
    """Return whether a file is a script or an executable. Stored fingerprints depend on this."""
    is_named_so = path.lower().endswith((*SCRIPT_SUFFIXES, ".jar"))
    return os.path.isfile(path) and (is_named_so or _is_executable(path))


def _is_executable(path: str) -> bool:
    """Go by the file's content, because some file systems mark every file as executable."""
    return os.access(path, os.R_OK) and _first_line(path).startswith((b"#!", b"\x7fELF"))


def _first_line(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.readline(256)


def _find_program(program: str) -> str:
    found = shutil.which(program)
    if found is None:
        if os.path.isfile(program):
            advice = (
                f"Write ./{program}" if os.access(program, os.X_OK) else f"Run chmod +x {program}"
            )
        elif " " in program:
            advice = "Give each argument as a word of its own, or use sh -c"
        else:
            advice = "Check its path, or load its module"
        raise ElasticMPIError(f"There is no program {program!r} to run. {advice}.")
    head = _first_line(found) if os.access(found, os.R_OK) else b""
    if head.startswith(b"#!") and head.endswith(b"\r\n"):
        raise ElasticMPIError(f"The first line of {program} {CRLF_ADVICE}.")
    return os.path.abspath(found)


@functools.lru_cache(1024)
def _content_digest(path: str) -> str:
    if not os.access(path, os.R_OK):  # A licensed program may be executable but not readable.
        return f"{os.stat(path).st_size} {os.stat(path).st_mtime_ns}"
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:20]

"""The command and its templates as the user has given them: checked, and fingerprinted by row."""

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
from elastic_mpi.sweep import placeholders
from elastic_mpi.sweep.attempt import STDERR, STDOUT, Template
from elastic_mpi.sweep.placeholders import BUILT_IN, CHECKPOINTS, DIR, ROW
from elastic_mpi.sweep.rows import LINE

_SCRIPTS = (".py", ".sh", ".bash", ".r", ".jl", ".pl", ".rb", ".m", ".js", ".lua", ".tcl", ".jar")


class Fingerprint(NamedTuple):
    """All that a row's result is taken to depend on. Its parts are part of a stored format."""

    values: str
    command: str
    program: str
    templates: str


class Command:
    def __init__(
        self, words: Sequence[str], templates: Sequence[Path], terms: object, *, in_row_dir: bool
    ) -> None:
        """`terms` is whatever else about its start may change its result."""
        self.templates = _read_templates(templates)
        self._typed = _digest([words, terms, in_row_dir])
        self._templates = _digest([template[:2] for template in self.templates])
        scripts = list(filter(_is_a_script, words[1:]))
        self._scripts = list(map(_content_of, scripts))
        self.words = tuple(
            os.path.abspath(word) if in_row_dir and place and word in scripts else word
            for place, word in enumerate(words)
        )
        self._texts = [("The command", word) for word in words]
        self._texts += [(f"The template {each.name}", each.text) for each in self.templates]
        self.names: list[str] = []
        self.used: set[str] = set()

    @property
    def names_columns(self) -> bool:
        written = (name for _, text in self._texts for name in placeholders.written_in(text))
        return any(name not in (*BUILT_IN, LINE) for name in written)

    def learn(self, columns: Collection[str]) -> None:
        self.names = [*columns, *BUILT_IN]
        if list(columns) == [LINE]:  # as in xargs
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
        """Those that are used. Raises `KeyError`."""
        return {name: cells[name] for name in sorted(self.used) if name not in BUILT_IN}

    def program_of(self, number: int, values: Mapping[str, str]) -> str | None:
        """Its absolute path, unless it is one of the row's own files."""
        typed = placeholders.fill(self.words[0], {**values, ROW: str(number)}, self.names)
        return None if f"{{{DIR}}}" in typed or f"{{{CHECKPOINTS}}}" in typed else _find(typed)

    def fingerprint(self, number: int, values: Mapping[str, str]) -> Fingerprint:
        program = self.program_of(number, values)
        return Fingerprint(
            _digest([values, number if ROW in self.used else None]),
            self._typed,
            _digest([program and _content_of(program), *self._scripts]),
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


def _is_a_script(word: str) -> bool:
    """As in `python model.py`. Any other file may be one that the command writes to."""
    return os.path.isfile(word) and (word.lower().endswith(_SCRIPTS) or _is_executable(word))


def _is_executable(path: str) -> bool:
    """Some file systems give every file the permission."""
    return os.access(path, os.R_OK) and _head_of(path).startswith((b"#!", b"\x7fELF"))


def _head_of(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.readline(256)


@functools.lru_cache(1024)
def _find(program: str) -> str:
    if (found := shutil.which(program)) is None:
        if os.path.isfile(program):
            advice = (
                f"Write ./{program}" if os.access(program, os.X_OK) else f"Run chmod +x {program}"
            )
        elif " " in program:
            advice = "Give each argument as a word of its own, or use sh -c"
        else:
            advice = "Check its path, or load its module"
        raise ElasticMPIError(f"There is no program {program!r} to run. {advice}.")
    head = _head_of(found) if os.access(found, os.R_OK) else b""
    if head.startswith(b"#!") and head.endswith(b"\r\n"):
        raise ElasticMPIError(f"The first line of {program} {CRLF_ADVICE}.")
    return os.path.abspath(found)


@functools.lru_cache(1024)
def _content_of(path: str) -> str:
    if not os.access(path, os.R_OK):  # a licensed program may only be run
        return f"{os.stat(path).st_size} {os.stat(path).st_mtime_ns}"
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:20]

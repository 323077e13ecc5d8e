"""Replaces files in one step, so that neither a reader nor a kill finds them half-written."""

from __future__ import annotations

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

_SUFFIX_BYTES = 4


@contextlib.contextmanager
def drafted(path: Path, content: str | bytes, mode: int, *, sync: bool = True) -> Iterator[Path]:
    """Write a complete file beside `path`, for the caller to rename or link into place.

    The draft is removed when the block ends. Its name is random, so two writers never share one.
    """
    draft = path.with_name(f".{path.name}.{secrets.token_hex(_SUFFIX_BYTES)}")
    descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    try:
        with open(descriptor, "wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            if sync:
                file.flush()
                os.fsync(descriptor)
        yield draft
    finally:
        draft.unlink(missing_ok=True)


def file_time_beside(path: Path) -> float:
    """Return the time by the clock of a file system, which only a new file there shows."""
    with drafted(path, b"", mode=0o600, sync=False) as new:
        return new.stat().st_mtime


def replace_bytes(path: Path, data: bytes, *, mode: int = 0o600, sync: bool = True) -> None:
    """Replace the file at `path`. Without `sync`, a crash of the host may leave it damaged."""
    with drafted(path, data, mode, sync=sync) as draft:
        draft.replace(path)


def replace_text(path: Path, text: str) -> None:
    """Replace the file at `path`, or the one that it links to, with one that others can read."""
    # Others must not write it: a scheduler file could send its readers to their scheduler.
    replace_bytes(Path(os.path.realpath(path)), text.encode(), mode=0o644)


def sync_path(path: Path) -> None:
    """Force the content of a file, or the names in a folder, onto the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove_drafts(folder: Path, pattern: str) -> None:
    """Remove the drafts that killed processes left for the files that match a glob pattern."""
    for draft in folder.glob(f".{pattern}.{'[0-9a-f]' * 2 * _SUFFIX_BYTES}"):
        draft.unlink(missing_ok=True)

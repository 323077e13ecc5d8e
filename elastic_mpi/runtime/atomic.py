"""Small files that other hosts read at any moment, and so must never see half-written."""

from __future__ import annotations

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def drafted(path: Path, text: str, mode: int) -> Iterator[Path]:
    """A complete file beside `path`, to rename or link into place. Removed if it is left."""
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    try:
        with open(descriptor, "w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(descriptor)
        yield draft
    finally:
        draft.unlink(missing_ok=True)


def replace_text(path: Path, text: str) -> None:
    """Replace the file at `path`, or the one that it links to, in one step."""
    target = Path(os.path.realpath(path))
    # Whoever can write a scheduler file can send its readers to a scheduler of their own.
    with drafted(target, text, mode=0o644) as draft:
        draft.replace(target)

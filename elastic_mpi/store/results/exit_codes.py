"""Stores which scripts have succeeded, as one file for each. All calls block.

A script's NAME.exit gets the exit code as one byte, in the last moment of its process. A
coordinator renames that to NAME.succeeded or removes it, so that no file is read twice. A script
without a file has failed, or nobody knows how it has ended.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

from elastic_mpi.runtime.atomic import sync_path
from elastic_mpi.store.folder import files_in

_UNREAD = ".exit"
_SUCCEEDED = ".succeeded"
_SUCCESS = b"\0"


def open_for(state: Path, script: str) -> int:
    """Make the file for a script's exit code. What is written to it outlasts a crash at once."""
    folder = _folder_in(state)
    folder.mkdir(mode=0o700, exist_ok=True)
    path = folder / f"{script}{_UNREAD}"
    path.touch(mode=0o600)
    sync_path(folder)
    sync_path(folder.parent)
    return os.open(path, os.O_WRONLY | os.O_SYNC)


def note_success(state: Path, script: str) -> None:
    with open(open_for(state, script), "wb") as file:
        file.write(_SUCCESS)


def read(state: Path) -> dict[str, bool]:
    """Return the scripts that have a file, and whether each is known to have succeeded."""
    paths = files_in(_folder_in(state), "")
    succeeded = {path.stem for path in paths if path.suffix == _SUCCEEDED or _settle(path)}
    return {path.stem: path.stem in succeeded for path in paths}


def forget(state: Path, scripts: Iterable[str]) -> None:
    for script in scripts:
        for suffix in (_UNREAD, _SUCCEEDED):
            (_folder_in(state) / f"{script}{suffix}").unlink(missing_ok=True)


def _folder_in(state: Path) -> Path:
    return state / "runs" / "exit-codes"


def _settle(path: Path) -> bool:
    """Return whether a file shows a success. An empty one is left, as its script is yet to exit."""
    code = b""
    with contextlib.suppress(FileNotFoundError):  # Another reader has just settled it.
        code = path.read_bytes() if path.suffix == _UNREAD else b""
        if code == _SUCCESS:
            path.rename(path.with_suffix(_SUCCEEDED))
        elif code:
            path.unlink()
    return code == _SUCCESS

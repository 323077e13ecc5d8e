"""Forces files and folders onto the disk, so that they survive the death of this host."""

from __future__ import annotations

import contextlib
import errno
import os


def sync(path: str | os.PathLike[str]) -> None:
    """Sync the content of a file, or the names in a folder."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except PermissionError:  # What cannot be opened can only be synced along with all else.
        return os.sync()
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):  # Some disks cannot sync a folder.
            raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        os.close(descriptor)


def sync_tree(top: str) -> None:
    """Sync a folder and all that is in it. A link or a pipe is only a name in its folder."""
    folders = [top]
    for folder in folders:
        files = []
        try:
            with os.scandir(folder) as entries:
                for entry in entries:
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(entry.path)
                    elif entry.is_file(follow_symlinks=False):
                        files.append(entry.path)
        except (FileNotFoundError, PermissionError):
            pass  # Opening the folder, below, meets the same error and deals with it.
        for path in (*files, folder):
            # A child that the program has left behind may still be removing its files.
            with contextlib.suppress(FileNotFoundError):
                sync(path)

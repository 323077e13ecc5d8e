"""Loads a task's inputs from their kept copies, when no worker has them."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from dask.typing import Key
from distributed.comm.utils import from_frames
from distributed.core import PooledRPCCall

from elastic_mpi.engine.compat.logs import dask_log_muted
from elastic_mpi.engine.worker.folder import FolderAccess
from elastic_mpi.store.results.records import Frame


async def restore(
    scheduler: PooledRPCCall, folder: FolderAccess, keys: Collection[Key], nbytes: int
) -> dict[Key, Any]:
    """Return the values that could be loaded. The coordinator computes the others again."""
    reply = await scheduler.read_copies(keys=list(keys), as_files=True)
    copies: dict[Key, Sequence[Frame]] = reply["frames"]
    for key, path in reply["paths"].items():
        frames = await folder.read(path, reply["labels"][key], nbytes)
        if frames is not None:
            copies[key] = frames
    if unread := [key for key in reply["paths"] if key not in copies]:
        copies |= (await scheduler.read_copies(keys=unread, as_files=False))["frames"]
    values = {}
    while copies:
        key, frames = copies.popitem()
        token = dask_log_muted.set(True)
        try:
            values[key] = await from_frames(list(frames))
        except Exception as error:
            await scheduler.copy_is_unusable(key=key, why=repr(error)[:300])
        finally:
            dask_log_muted.reset(token)
    return values

"""Loads a task's inputs from their kept copies, when no worker has them."""

from __future__ import annotations

import functools
import logging
from collections.abc import Collection
from typing import Any

from dask.typing import Key
from distributed.comm.utils import from_frames
from distributed.core import PooledRPCCall

from elastic_mpi.engine.compat.logs import dask_log_muted
from elastic_mpi.engine.packing import frames_in
from elastic_mpi.engine.worker.folder import FolderAccess, read_value

logger = logging.getLogger(__name__)


async def restore(
    scheduler: PooledRPCCall, folder: FolderAccess, keys: Collection[Key]
) -> dict[Key, Any]:
    """Return the values that could be loaded. The coordinator computes the others again."""
    reply = await scheduler.read_copies(keys=list(keys), as_files=True)
    copies = reply["frames"]
    values = {}
    for key, (path, nbytes, label) in reply["files"].items() if not folder.stalled else ():
        try:
            values[key] = await folder.call(functools.partial(read_value, path, label), nbytes)
        except Exception as error:  # The coordinator tries next, and alone judges the file.
            logger.debug("Cannot load %r from %s: %r", key, path, error)
    if unread := [key for key in reply["files"] if key not in values]:
        copies |= (await scheduler.read_copies(keys=unread, as_files=False))["frames"]
    while copies:
        key, frames = copies.popitem()
        token = dask_log_muted.set(True)
        try:
            values[key] = await from_frames(frames_in(*frames))
        except Exception as error:
            await scheduler.copy_is_unusable(key=key, why=repr(error)[:300])
        finally:
            dask_log_muted.reset(token)
    return values

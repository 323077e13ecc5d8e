"""Finds how much this user can still write to a folder, within the disk's size and any quota.

`statvfs` shows the quota of a project or a folder, but not that of a user or a group. Those are
read from the kernel for a local disk, from `lfs quota` on Lustre, and from `quota` on NFS.
"""

from __future__ import annotations

import ctypes
import functools
import logging
import os
import re
import stat
import struct
import subprocess
from pathlib import Path
from typing import NamedTuple

logger = logging.getLogger(__name__)

COMMAND_TIMEOUT = 10.0
MOUNTS = Path("/proc/self/mounts")

_KIB = 1024
_GET_QUOTA = {"uid": 0x80000700, "gid": 0x80000701}  # These are QCMD(Q_GETQUOTA, type).
_DQBLK = struct.Struct(
    "3Q48x"
)  # It begins with the hard and soft limit in KiB, and the bytes used.
# Both commands print such a table for each owner. A long name of a file system ends its line, `*`
# marks a limit that is exceeded, and brackets mark a figure that lacks the share of a server.
_TABLE = re.compile(
    r"\((uid|gid) (\d+)\): *\n *Filesystem.*\n *\S+\s+\[?(\d+)[]*]* +\[?(\d+)]? +\[?(\d+)]?\s"
)

_quotactl = ctypes.CDLL(None).quotactl


class Quota(NamedTuple):
    """One owner's use and limits, in bytes. A limit of 0 is none."""

    used: int
    soft: int
    hard: int


class Mount(NamedTuple):
    device: str
    folder: str
    kind: str


def free_bytes(folder: Path) -> int:
    """Return how many bytes can still be written. This blocks, and may start a command.

    A soft limit counts, since it becomes a hard one after some days.
    """
    disk = os.statvfs(folder)
    free = disk.f_bavail * disk.f_frsize
    try:
        quotas = _quotas(folder)
    except (OSError, subprocess.TimeoutExpired) as error:
        _warn_once(f"The quota of {folder} cannot be read, so only the disk's size counts: {error}")
        return free
    left = [limit - used for used, *limits in quotas for limit in limits if limit]
    return max(0, min([free, *left]))


def _quotas(folder: Path) -> list[Quota]:
    """Read the quotas of the user and the group that a new file in `folder` would belong to."""
    status = folder.stat()
    group = status.st_gid if status.st_mode & stat.S_ISGID else os.getegid()
    owners = {"uid": os.geteuid(), "gid": group}
    mount = _mount_of(folder)
    if mount.kind == "lustre":
        text = _output_of("lfs", "quota", "-u", str(owners["uid"]), mount.folder)
        text += _output_of("lfs", "quota", "-g", str(group), mount.folder)
    elif mount.kind in ("nfs", "nfs4"):
        # Without -v it leaves out an owner who has no files yet. With -f it asks only this server.
        text = _output_of("quota", "-v", "-u", "-g", "-f", mount.folder)
    else:
        return [_kernel_quota(mount.device, kind, owner) for kind, owner in owners.items()]
    return [
        Quota(*(int(figure) * _KIB for figure in figures))
        for kind, owner, *figures in _TABLE.findall(text)
        if owners[kind] == int(owner)
    ]


def _mount_of(folder: Path) -> Mount:
    """Find the innermost mount around a folder, without a call to any other file server."""
    mounts = {}
    for line in os.fsdecode(MOUNTS.read_bytes()).split("\n")[:-1]:
        mount = Mount(*map(_unescape, line.split(" ")[:3]))
        mounts[mount.folder] = mount
    real = Path(os.path.realpath(folder))
    around = (mounts[name] for name in map(str, (real, *real.parents)) if name in mounts)
    return next(around, Mount("", "/", ""))


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), field)


def _kernel_quota(device: str, kind: str, owner: int) -> Quota:
    found = ctypes.create_string_buffer(_DQBLK.size)
    if not device.startswith("/") or _quotactl(_GET_QUOTA[kind], os.fsencode(device), owner, found):
        return Quota(0, 0, 0)  # It has no quotas, or none that this user may see.
    hard, soft, used = _DQBLK.unpack(found.raw)
    return Quota(used, soft * _KIB, hard * _KIB)


def _output_of(*command: str) -> str:
    """Run a command if the site has it. Its exit code is ignored: 1 may mean "over the limit"."""
    try:
        return subprocess.run(
            command,
            env=os.environ | {"LC_ALL": "C"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=COMMAND_TIMEOUT,
            check=False,
        ).stdout
    except FileNotFoundError:
        return ""


@functools.cache
def _warn_once(text: str) -> None:
    logger.warning(text)

"""Recognises paths that belong to this job or node, and so mean nothing to another.

Those are paths below the worker's scratch folder, and below the temporary folders, unless one is on
the network and lacks the job's id in its name. On a cluster they are also those on any other disk
of the node but /. Paths beside the scheduler file or the state folder never count.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from pathlib import Path

import psutil

from elastic_mpi.site.checks.surroundings import NETWORK_FILE_SYSTEMS, file_system_of
from elastic_mpi.site.jobs import batch

_USUAL = ("/tmp", "/var/tmp", "/dev/shm")
_VARIABLES = ("TMPDIR", "TMP", "TEMP", "SLURM_TMPDIR", "FLUX_JOB_TMPDIR", "PBS_JOBFS")
_LOCAL_FILE_SYSTEMS = ("ext4", "xfs", "btrfs", "zfs", "tmpfs")
_MAX_MATCHES = 1000
_MAX_STRAY_BYTES = 32


class LocalFolders:
    """The folders that are local to this node, and a search for their paths in pickles."""

    def __init__(self, scratch: str, shared: Iterable[Path]) -> None:
        """Find the folders. The whole pool is known to see those in `shared`, wherever they are."""
        known = [os.path.abspath(folder) for folder in shared]
        # The longest folder that holds a path decides.
        self._is_local = {
            os.fsencode(os.path.join(spelling, "")): is_local
            for folders, is_local in ((_candidates(known), True), (known, False), ([scratch], True))
            for folder in folders
            for spelling in (folder, os.path.realpath(folder))
        }
        roots = b"|".join(map(re.escape, sorted(self._is_local, key=len, reverse=True)))
        self._pattern = re.compile(b"(%b)([\\w.+@=,-]*)" % roots)
        self._scratch = os.fsencode(scratch)

    def named_in(self, data: bytes) -> bytes | None:
        """Find a file or folder directly below a local one, whose path begins in these bytes."""
        if self._scratch in data:
            return self._scratch
        for _, found in zip(range(_MAX_MATCHES), self._pattern.finditer(data), strict=False):
            if self._is_local[found[1]] and (path := _existing(found[1], found[2])):
                return path
        return None


def _existing(root: bytes, name: bytes) -> bytes | None:
    """Find a path that exists. In a pickle, the bytes after a name may look like a part of it."""
    ends = range(len(name), max(0, len(name) - _MAX_STRAY_BYTES), -1)
    for path in (root + name[:end] for end in ends if name[:end].strip(b".")):
        try:
            if os.lstat(path).st_uid == os.geteuid() or os.path.isdir(path):
                return path
        except OSError:
            continue
    return None


def _candidates(shared: list[str]) -> list[str]:
    """Return the temporary folders and disks that may be this node's or this job's own."""
    mounts = {mount.mountpoint: mount.fstype for mount in psutil.disk_partitions(all=True)}
    job = batch.current_job()

    def is_on_the_network(folder: str) -> bool:
        return file_system_of(Path(folder), mounts) in NETWORK_FILE_SYSTEMS

    def is_temporary(folder: str) -> bool:
        is_the_jobs = job is not None and re.split(r"\D", job.id)[0] in re.findall(r"\d+", folder)
        return is_the_jobs or not is_on_the_network(folder)

    named = [os.path.abspath(os.environ[name]) for name in _VARIABLES if os.environ.get(name)]
    found = list(filter(is_temporary, [*_USUAL, *named]))
    if any(map(is_on_the_network, shared)):  # This is a cluster, so its nodes' disks are their own.
        found += [at for at, kind in mounts.items() if kind in _LOCAL_FILE_SYSTEMS and at != "/"]
    return found

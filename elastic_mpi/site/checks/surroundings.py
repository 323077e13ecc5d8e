"""Makes cheap checks of a rank's surroundings at every start. `doctor` adds slower ones."""

from __future__ import annotations

import os
import platform
import resource
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from importlib import metadata
from pathlib import Path

import psutil

from elastic_mpi.config.settings import Settings
from elastic_mpi.core.text import counted

# Pickles and Dask's messages cross between hosts, so these must agree.
PACKAGES = ("elastic-mpi", "dask", "distributed", "cloudpickle", "numpy", "pandas", "pyarrow")
NETWORK_FILE_SYSTEMS = frozenset(
    {"nfs", "nfs4", "lustre", "gpfs", "beegfs", "panfs", "ceph", "cifs", "smb3", "wekafs", "dvs"}
    | {"afs", "pvfs2", "glusterfs", "sshfs", "ceph-fuse", "daos"}
)
MEMORY_FILE_SYSTEMS = frozenset({"tmpfs", "ramfs", "rootfs"})
MIN_OPEN_FILES = 4096


class Level(StrEnum):
    """The severity of a finding."""

    OK = "ok"
    SKIPPED = "skipped"
    WARNING = "warning"  # The pool works, but worse than it could.
    PROBLEM = "problem"  # A section would not start, or not join.


@dataclass(frozen=True)
class Finding:
    """The outcome of one check, with advice if something is wrong."""

    check: str
    level: Level
    text: str
    fix: str = ""


def startup_warnings(settings: Settings, *, nthreads: int) -> list[str]:
    return _warnings(
        check_binding(nthreads, len(os.sched_getaffinity(0))),
        check_scratch(scratch_folder(settings)),
        check_open_files(resource.getrlimit(resource.RLIMIT_NOFILE)[1]),
    )


def version_warnings(coordinator_versions: Mapping[str, str]) -> list[str]:
    return _warnings(check_versions(package_versions(), coordinator_versions))


def _warnings(*findings: Finding) -> list[str]:
    return [f"{finding.text} {finding.fix}" for finding in findings if finding.fix]


def package_versions() -> dict[str, str]:
    versions = {"python": ".".join(platform.python_version_tuple()[:2])}
    for package in PACKAGES:
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            versions[package] = "none"
    return versions


def check_versions(ours: Mapping[str, str], theirs: Mapping[str, str]) -> Finding:
    differences = [
        f"{package} {ours[package]} here, {version} there"
        for package, version in theirs.items()
        if ours.get(package, version) != version
    ]
    if not differences:
        return Finding("versions", Level.OK, "The packages match the coordinator's.")
    return Finding(
        "versions",
        Level.WARNING,
        f"Packages differ from the coordinator's: {'; '.join(differences)}.",
        "Tasks may fail to unpickle. Activate the same environment in every job script.",
    )


def check_binding(nthreads: int, cores: int) -> Finding:
    text = f"A rank runs {counted(nthreads, 'thread')} on {counted(cores, 'core')}."
    if nthreads <= cores:
        return Finding("binding", Level.OK, text)
    return Finding(
        "binding",
        Level.WARNING,
        text,
        f"Give it more with `mpirun --bind-to none` or `srun --cpus-per-task {nthreads}`, "
        "or lower --nthreads.",
    )


def scratch_folder(settings: Settings) -> Path:
    return Path(settings.local_directory or tempfile.gettempdir())


def file_system_of(path: Path, mounts: Mapping[str, str] | None = None) -> str:
    """Return the type of the file system that holds a path.

    `mounts` gives the type at each mount point. The default is this host's.
    """
    if mounts is None:
        mounts = {mount.mountpoint: mount.fstype for mount in psutil.disk_partitions(all=True)}
    path = path.resolve()
    levels = (path, *path.parents)
    nearest = (mounts[str(level)] for level in levels if str(level) in mounts)
    return next(nearest, "unknown").removeprefix("fuse.")


def check_scratch(folder: Path, mounts: Mapping[str, str] | None = None) -> Finding:
    kind = file_system_of(folder, mounts)
    if kind in MEMORY_FILE_SYSTEMS:
        return Finding(
            "scratch",
            Level.WARNING,
            f"The scratch folder {folder} is in memory ({kind}), so spilling frees nothing, and "
            "its files count towards the job's memory.",
            "Point --local-directory at a disk, on a node without one at a shared file system.",
        )
    if kind not in NETWORK_FILE_SYSTEMS:
        return Finding("scratch", Level.OK, f"{folder} is local ({kind}).")
    return Finding(
        "scratch",
        Level.WARNING,
        f"The scratch folder {folder} is on a network file system ({kind}), where spilling and "
        "shuffles are slow.",
        "Point --local-directory at the node's own disk.",
    )


def check_open_files(hard_limit: int) -> Finding:
    """Check the hard limit on open files. Each process raises its own limit up to that."""
    if hard_limit == resource.RLIM_INFINITY:
        return Finding("open files", Level.OK, "There is no limit.")
    if hard_limit >= MIN_OPEN_FILES:
        return Finding("open files", Level.OK, f"The limit is {hard_limit:,}.")
    return Finding(
        "open files",
        Level.WARNING,
        f"A process may open only {hard_limit:,} files, and the coordinator needs about 4 for "
        "each worker.",
        "Remove any `ulimit -n` from your scripts, or ask the site to raise the hard limit.",
    )

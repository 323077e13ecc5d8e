"""Decides who is in charge of a scheduler file: the maker of the highest number in a folder.

The folder is beside the scheduler file, and each number in it is called an epoch.

Making a name with `link` succeeds for exactly one caller, also on NFS, and needs no lock that a
frozen process could keep. Listing the folder makes NFS look past its caches.

The last two coordinators have two JSON files each: N is an `EpochClaim`, and N.lease a `Lease`.
Unknown fields are ignored. The folder is private, because a claim names the job script that a
successor would submit.
"""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

import msgspec
from msgspec import Struct

from elastic_mpi.core.failover.standby import Lease
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.runtime.atomic import drafted

LEASE_BYTES = 256  # A lease is padded to this size, so that one write replaces it in place.


class EpochClaim(Struct, frozen=True):
    """A coordinator's claim to an epoch. The field names are part of a stored format."""

    epoch: int
    pool: str = ""
    campaign: str = ""  # All coordinators share it, from a pool's start to its stop.
    generation: int = 0  # This many coordinators came before this one in the campaign.
    host: str = ""
    pid: int = 0
    settings: dict[str, str] = {}  # A standby inherits these. Of a list, this has the first value.
    several: dict[str, list[str]] = {}  # This has the whole lists.
    worker_settings: dict[str, str | list[str]] = {}  # These are for the jobs of the fleet.


class Epochs:
    def __init__(self, scheduler_file: Path) -> None:
        self.folder = Path(f"{os.path.realpath(scheduler_file)}.epochs")

    def highest(self) -> int:
        try:
            return max(
                (int(name) for name in os.listdir(self.folder) if _is_number(name)), default=0
            )
        except FileNotFoundError:
            return 0

    def read(self, epoch: int) -> EpochClaim:
        try:
            self._check_owner()
            return msgspec.json.decode((self.folder / str(epoch)).read_bytes(), type=EpochClaim)
        except (OSError, msgspec.DecodeError):
            return EpochClaim(epoch)

    def take(self, claim: EpochClaim) -> bool:
        """Claim an epoch. Return False if another process was quicker."""
        self.folder.mkdir(mode=0o700, exist_ok=True)
        self._check_owner()
        path = self.folder / str(claim.epoch)
        text = msgspec.json.encode(claim).decode() + "\n"
        with drafted(path, text, mode=0o600) as draft, contextlib.suppress(FileExistsError):
            try:
                os.link(draft, path)
            except PermissionError:  # The file system has no hard links.
                with path.open("x") as file:
                    file.write(text)
        # NFS can report a link that it has made as existing, and old numbers are removed.
        return self.read(claim.epoch) == claim and self.highest() == claim.epoch

    def forget_before(self, epoch: int) -> None:
        for name in os.listdir(self.folder):
            number = name.removesuffix(".lease")
            if _is_number(number) and int(number) < epoch:
                (self.folder / name).unlink(missing_ok=True)

    def renew(self, epoch: int, lease: Lease) -> None:
        descriptor = os.open(self._lease(epoch), os.O_WRONLY | os.O_CREAT, 0o600)
        with open(descriptor, "wb") as file:
            file.write(msgspec.json.encode(lease).ljust(LEASE_BYTES - 1) + b"\n")

    def lease(self, epoch: int) -> Lease:
        try:
            return msgspec.json.decode(self._lease(epoch).read_bytes(), type=Lease)
        except (OSError, msgspec.DecodeError):
            return Lease()

    def renewed_at(self, epoch: int) -> float:
        try:
            return self._lease(epoch).stat().st_mtime
        except OSError:
            return 0.0

    def _lease(self, epoch: int) -> Path:
        return self.folder / f"{epoch}.lease"

    def _check_owner(self) -> None:
        if self.folder.stat().st_uid != os.geteuid():
            raise ElasticMPIError(
                f"{self.folder} belongs to another user, and can name a job script to submit. "
                "Give this pool another --scheduler-file."
            )


def _is_number(name: str) -> bool:
    return name.isascii() and name.isdecimal()

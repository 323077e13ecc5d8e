"""Decides who is in charge of a scheduler file: the maker of the highest number in a folder.

The folder is beside the scheduler file, and each number in it is called an epoch.

Making a new name succeeds for exactly one caller, also on NFS, and needs no lock that a frozen
process could keep. Listing the folder makes NFS look past its caches.

The files are JSON: N is an `EpochClaim`, and N.lease a `Lease`. Unknown fields are ignored. A new
coordinator removes the earlier leases, so a predecessor that still runs learns of it at its next
renewal. The folder is private, because a claim names the job script that a successor would submit.

A missing or unfinished file reads as blank. Any other disk error is raised, since it says nothing
about who is in charge.
"""

from __future__ import annotations

import contextlib
import math
import os
from pathlib import Path

import msgspec
from msgspec import Struct

from elastic_mpi.core.failover.standby import Lease
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.runtime.atomic import drafted
from elastic_mpi.runtime.retries import Retries
from elastic_mpi.transport.shared_files import age_of

LEASE_BYTES = 512  # A lease is padded to this size, so that one write replaces it in place.
FINISH_WITHIN = 1.0  # A claim that stays empty costs its epoch, as nobody can tell whose it is.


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
        return max(self._numbers(), default=0)

    def read(self, epoch: int) -> EpochClaim:
        """Return a claim. An unfinished one has the campaign and settings of the one before."""
        try:
            self._check_owner()
            return msgspec.json.decode((self.folder / str(epoch)).read_bytes(), type=EpochClaim)
        except FileNotFoundError:
            return EpochClaim(epoch)
        except msgspec.DecodeError:
            earlier = self.read(epoch - 1)
            return msgspec.structs.replace(earlier, epoch=epoch, pool="", host="", pid=0)

    def take(self, claim: EpochClaim) -> bool:
        """Claim an epoch. Return False if another process was quicker."""
        self.folder.mkdir(mode=0o700, exist_ok=True)
        self._check_owner()
        path = self.folder / str(claim.epoch)
        text = msgspec.json.encode(claim).decode() + "\n"
        with drafted(path, text, mode=0o600) as draft, contextlib.suppress(FileExistsError):
            try:
                os.link(draft, path)
            except OSError:  # Each file system without hard links has its own error for that.
                path.touch(mode=0o600, exist_ok=False)
                Retries(FINISH_WITHIN).call(draft.replace, path)
        # NFS can report a link that it has made as existing, and old numbers are removed.
        return self.read(claim.epoch) == claim and self.highest() == claim.epoch

    def forget_before(self, epoch: int) -> None:
        """Remove the claims before this epoch."""
        for earlier in self._numbers():
            if earlier < epoch:
                (self.folder / str(earlier)).unlink(missing_ok=True)

    def begin_lease(self, epoch: int, lease: Lease) -> None:
        """Write an epoch's first lease, and end those of the earlier epochs."""
        self._write(epoch, lease, os.O_CREAT)
        for earlier in self._numbers(".lease"):
            if earlier < epoch:
                self._lease(earlier).unlink(missing_ok=True)

    def renew(self, epoch: int, lease: Lease) -> None:
        """Overwrite a lease. Raise `FileNotFoundError` if a successor or a user has removed it."""
        self._write(epoch, lease, 0)

    def lease(self, epoch: int) -> Lease:
        try:
            return msgspec.json.decode(self._lease(epoch).read_bytes(), type=Lease)
        except (FileNotFoundError, msgspec.DecodeError):
            return Lease()

    def last_renewal(self) -> tuple[Lease, float]:
        """Return the newest lease that was written whole, and its age in seconds."""
        for epoch in sorted(self._numbers(".lease"), reverse=True):
            lease = self.lease(epoch)
            if lease != Lease():
                with contextlib.suppress(FileNotFoundError):  # A successor has just removed it.
                    return lease, age_of(self._lease(epoch))
        return Lease(), math.inf

    def _write(self, epoch: int, lease: Lease, flags: int) -> None:
        descriptor = os.open(self._lease(epoch), os.O_WRONLY | flags, 0o600)
        try:
            os.write(descriptor, msgspec.json.encode(lease).ljust(LEASE_BYTES - 1) + b"\n")
        finally:
            os.close(descriptor)

    def _numbers(self, suffix: str = "") -> list[int]:
        try:
            names = os.listdir(self.folder)
        except FileNotFoundError:
            return []
        stems = [name.removesuffix(suffix) for name in names if name.endswith(suffix)]
        return [int(stem) for stem in stems if stem.isascii() and stem.isdecimal()]

    def _lease(self, epoch: int) -> Path:
        return self.folder / f"{epoch}.lease"

    def _check_owner(self) -> None:
        if self.folder.stat().st_uid != os.geteuid():
            raise ElasticMPIError(
                f"{self.folder} belongs to another user, and can name a job script to submit. "
                "Give this pool another --scheduler-file."
            )

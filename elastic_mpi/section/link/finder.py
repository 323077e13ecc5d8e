"""Finds a rank's coordinator, or says why it cannot be found yet."""

from __future__ import annotations

import time

from elastic_mpi.config.settings import Settings
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.runtime.retries import DiskFault
from elastic_mpi.site.checks.surroundings import NETWORK_FILE_SYSTEMS, file_system_of
from elastic_mpi.transport.keys import KeyMissing, key_path
from elastic_mpi.transport.scheduler_file import (
    Contact,
    Missing,
    NotReady,
    is_listening,
    key_for,
    read_contact,
)

# The coordinator makes the key before the scheduler file, but a shared file system can lag.
KEY_TIMEOUT = 3.0
# This is NFS's longest cache, for a mount that does not ask again on opening.
REMOTE_KEY_TIMEOUT = 65.0


class Finder:
    """Looks in the contact that it was given, then in the scheduler file or at the address."""

    def __init__(self, settings: Settings, contact: Contact | None) -> None:
        self._settings = settings
        self._given = contact
        self._key_missed_at: float | None = None

    def find(self) -> tuple[Contact, bytes]:
        """Return the coordinator's contact and the pool's key.

        Raise `NotReady` while waiting may help, and `ElasticMPIError` when it cannot.
        """
        contact = self._read()
        try:
            if contact.control is None:
                raise ElasticMPIError(
                    f"The scheduler at {contact.address} is a stock Dask scheduler. A section "
                    "needs a coordinator, which admits it and judges its losses. Start the pool "
                    "with 'elastic-mpi coordinator', or join this scheduler with dask-mpi."
                )
            return contact, key_for(contact)
        except DiskFault as error:
            raise NotReady(str(error), Missing.KEY) from None
        except ElasticMPIError as error:
            if not is_listening(contact):
                raise NotReady(f"nothing answers at {contact.address}", Missing.ANSWER) from None
            if isinstance(error, KeyMissing):
                self._key_missed_at = self._key_missed_at or time.monotonic()
                is_remote = file_system_of(key_path()) in NETWORK_FILE_SYSTEMS
                timeout = REMOTE_KEY_TIMEOUT if is_remote else KEY_TIMEOUT
                if time.monotonic() - self._key_missed_at < timeout:
                    raise NotReady("the key has not appeared yet", Missing.KEY) from None
            raise

    def _read(self) -> Contact:
        settings = self._settings
        if self._given is not None:
            given = self._given
            if settings.scheduler_file:
                self._given = None  # A successor is found through the file.
            return given
        if settings.scheduler_file:
            return read_contact(settings.scheduler_file)
        from elastic_mpi.engine.comm.network import ask_contact

        assert settings.scheduler_address is not None
        return ask_contact(settings.scheduler_address, settings)

"""Manages the user's key, a secret file that all processes of a pool, and no others, can read.

It holds `KEY_BYTES` random bytes in hexadecimal, with mode 0600. The key never appears in the
scheduler file, a log, a report or a command line.
"""

from __future__ import annotations

import hmac
import os
import secrets
import shlex
import stat
from pathlib import Path

from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.runtime.atomic import drafted
from elastic_mpi.runtime.retries import Retries, disk_error
from elastic_mpi.transport.shared_files import open_afresh

KEY_VARIABLE = "ELASTIC_MPI_KEY_FILE"
KEY_BYTES = 32
DISK_TIMEOUT = 2.0


class KeyMissing(ElasticMPIError):
    """There is no key file, or not yet."""


def key_path() -> Path:
    if chosen := os.environ.get(KEY_VARIABLE):
        return Path(os.path.abspath(os.path.expanduser(chosen)))
    folder = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return Path(folder, "elastic-mpi", "key")


def read_key() -> bytes:
    path = key_path()
    try:
        mode, text = Retries(DISK_TIMEOUT).call(_read, path)
    except FileNotFoundError:
        raise KeyMissing(
            f"There is no key at {path}. The coordinator makes it when it first starts. If it "
            f"runs with another home folder, copy its key here or point {KEY_VARIABLE} at it."
        ) from None
    except OSError as error:
        raise disk_error(
            error,
            f"Cannot read the key at {path}: {error.strerror}. "
            f"Point {KEY_VARIABLE} at a key file that you own.",
        ) from None
    try:
        key = bytes.fromhex(text.decode("utf-8-sig"))
    except ValueError:
        key = b""
    if len(key) != KEY_BYTES:
        raise ElasticMPIError(
            f"{path} is not a key: it should hold {2 * KEY_BYTES} hexadecimal digits. Copy the "
            "coordinator's key there, or remove the file and the next coordinator makes a new one."
        )
    if mode & 0o077:
        raise ElasticMPIError(
            f"The key at {path} is open to other users (mode {mode:04o}), who could run code as "
            f"you. Run `chmod 600 {shlex.quote(str(path))}`, or remove it to get a new one."
        )
    return key


def ensure_key() -> bytes:
    """Read the key, making it first if there is none. Only a coordinator calls this."""
    try:
        return read_key()
    except KeyMissing:
        path = key_path()
    try:
        Retries(DISK_TIMEOUT).call(_create, path)
    except OSError as error:
        raise disk_error(
            error,
            f"Cannot make the key at {path}: {error.strerror}. "
            f"Point {KEY_VARIABLE} at a writable place that all your jobs can read.",
        ) from None
    return read_key()


def _read(path: Path) -> tuple[int, bytes]:
    with open_afresh(path) as file:
        return stat.S_IMODE(os.fstat(file.fileno()).st_mode), file.read(1024)


def _create(path: Path) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with drafted(path, secrets.token_hex(KEY_BYTES) + "\n", mode=0o600) as draft:
        try:
            # A link never replaces, so coordinators that start together agree on one key.
            os.link(draft, path)
        except FileExistsError:
            pass
        except OSError:  # Each file system without hard links has its own error for that.
            try:
                open_afresh(path).close()
            except FileNotFoundError:
                draft.rename(path)


def derive(key: bytes, purpose: str) -> bytes:
    """Derive a secret for one purpose. It gives away neither the key nor any other such secret."""
    return hmac.digest(key, f"elastic-mpi {purpose}".encode(), "sha256")


def key_id(key: bytes) -> str:
    """Derive a public tag that tells two keys apart."""
    return derive(key, "key id")[:8].hex()


def wrong_key(holder: str) -> str:
    """Word the error for a user whose key is not the one that `holder` has."""
    return (
        f"The key at {key_path()} is not the one that {holder} uses. If the pool is yours, "
        f"copy its coordinator's key there or point {KEY_VARIABLE} at it."
    )

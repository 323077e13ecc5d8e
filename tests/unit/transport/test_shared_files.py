"""Files are found though NFS is slow to show them. A stand-in plays the part of its cache."""

import errno
import io
import os
from pathlib import Path

import pytest

from elastic_mpi.config.settings import Settings
from elastic_mpi.section.link import finder
from elastic_mpi.transport import keys
from elastic_mpi.transport.scheduler_file import Contact, NotReady, read_contact, write_contact

CONTACT = Contact("tcp://127.0.0.1:1", control="tcp://127.0.0.1:2")


@pytest.fixture
def missing_names_are_cached(monkeypatch):
    missing, open_file, open_descriptor = set(), io.open, os.open

    def cached_open(path, *args, **kwargs):
        if isinstance(path, Path) and (path in missing or not path.exists()) and "r" in args[0]:
            missing.add(path)
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
        return open_file(path, *args, **kwargs)

    def revalidating_open(path, *args, **kwargs):
        missing.difference_update([name for name in missing if name.parent == path])
        return open_descriptor(path, *args, **kwargs)

    monkeypatch.setattr(Path, "open", cached_open)
    monkeypatch.setattr(os, "open", revalidating_open)


def test_a_rank_that_looked_too_early_finds_the_files_at_once(tmp_path, missing_names_are_cached):
    path = tmp_path / "scheduler.json"
    with pytest.raises(NotReady):
        read_contact(path)
    with pytest.raises(keys.KeyMissing):
        keys.read_key()
    write_contact(path, CONTACT, {})
    keys.key_path().parent.mkdir()
    with open(keys.key_path(), "w") as key:
        key.write("ab" * keys.KEY_BYTES)
    keys.key_path().chmod(0o600)
    assert (read_contact(path), keys.read_key()) == (CONTACT, b"\xab" * keys.KEY_BYTES)


@pytest.mark.parametrize(("kind", "error"), [("nfs4", NotReady), ("ext4", keys.KeyMissing)])
def test_a_key_on_nfs_gets_a_minute(monkeypatch, kind, error):
    clock = iter([1, 1, 60])
    monkeypatch.setattr(finder, "time", type("Clock", (), {"monotonic": clock.__next__}))
    monkeypatch.setattr(finder, "is_listening", lambda _: True)
    monkeypatch.setattr(finder, "file_system_of", lambda _: kind)
    looking = finder.Finder(Settings(), CONTACT)
    with pytest.raises(NotReady):
        looking.find()
    with pytest.raises(error):
        looking.find()

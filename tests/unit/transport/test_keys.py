import errno
import os
import stat
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.transport import keys


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_a_new_key_is_private_whatever_the_umask():
    umask = os.umask(0)
    try:
        key = keys.ensure_key()
    finally:
        os.umask(umask)
    path = keys.key_path()
    assert (mode_of(path), mode_of(path.parent)) == (0o600, 0o700)
    assert os.listdir(path.parent) == ["key"]
    assert keys.ensure_key() == keys.read_key() == key


def test_coordinators_that_start_together_agree_on_one_key(monkeypatch):
    together, link = threading.Barrier(8), os.link

    def link_once_all_have_a_draft(draft, path):
        together.wait(30)
        link(draft, path)

    monkeypatch.setattr(os, "link", link_once_all_have_a_draft)
    with ThreadPoolExecutor(8) as threads:
        made = set(threads.map(lambda _: keys.ensure_key(), range(8)))
    assert made == {keys.read_key()}
    assert os.listdir(keys.key_path().parent) == ["key"]


def test_a_file_system_without_hard_links_gets_a_key(monkeypatch):
    def no_links(*paths):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", no_links)
    assert keys.ensure_key() == keys.read_key()
    assert mode_of(keys.key_path()) == 0o600


def test_reading_never_makes_a_key_and_names_the_file():
    with pytest.raises(keys.KeyMissing) as refusal:
        keys.read_key()
    assert str(keys.key_path()) in str(refusal.value)
    assert not keys.key_path().exists()


@pytest.mark.parametrize("mode", [0o640, 0o604, 0o620])
def test_a_key_open_to_others_is_refused_without_being_shown(mode):
    key = keys.ensure_key()
    keys.key_path().chmod(mode)
    with pytest.raises(ElasticMPIError, match="chmod 600") as refusal:
        keys.ensure_key()
    assert key.hex() not in str(refusal.value)


@pytest.mark.parametrize("content", [b"", b"ab" * 31, b"ab" * 33, b"zz" * 32, b"\xff\xfe"])
def test_a_file_that_is_no_key_is_refused_and_left_alone(content):
    keys.ensure_key()
    keys.key_path().write_bytes(content)
    with pytest.raises(ElasticMPIError, match="is not a key"):
        keys.ensure_key()
    assert keys.key_path().read_bytes() == content


def test_a_key_survives_a_windows_editor():
    key = keys.ensure_key()
    keys.key_path().write_bytes(b"\xef\xbb\xbf" + key.hex().upper().encode() + b"\r\n")
    assert keys.read_key() == key


def test_an_impossible_place_names_the_variable(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv(keys.KEY_VARIABLE, str(tmp_path / "file" / "key"))
    with pytest.raises(ElasticMPIError, match=keys.KEY_VARIABLE):
        keys.ensure_key()


def test_where_the_key_lives(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv(keys.KEY_VARIABLE, "~/clé à moi")
    assert keys.key_path() == tmp_path / "clé à moi"
    monkeypatch.delenv(keys.KEY_VARIABLE)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "xdg"))
    assert keys.key_path() == tmp_path / "xdg" / "elastic-mpi" / "key"
    monkeypatch.delenv("XDG_CONFIG_HOME")
    assert keys.key_path() == tmp_path / ".config" / "elastic-mpi" / "key"

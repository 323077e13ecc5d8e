"""What earlier releases wrote still opens. Never regenerate a sample, but add one beside it."""

import asyncio
import secrets
import shutil
from pathlib import Path

import msgspec
import pytest
from distributed import protocol

from elastic_mpi.core.failover.handover import (
    KnownSection,
    Members,
    Past,
    Plugins,
    Process,
    Underway,
)
from elastic_mpi.core.failover.standby import Lease
from elastic_mpi.core.pool.attempts import FailedAttempt, Place, Verdict
from elastic_mpi.engine import pickling
from elastic_mpi.store.folder import StateFolder
from elastic_mpi.store.handover import Handover
from elastic_mpi.store.results import values
from elastic_mpi.store.results.copies import CopyStore
from elastic_mpi.store.results.kept import KeptStore, Label
from elastic_mpi.transport import codec, control, handshake, keys, scheduler_file
from elastic_mpi.transport.epochs import EpochClaim, Epochs

SAMPLES = Path(__file__).parents[2] / "samples"
KEY = bytes(range(32))


def test_kept_results_of_format_1(tmp_path):
    folder = StateFolder.open(shutil.copytree(SAMPLES / "kept-format-1", tmp_path / "state"))
    store = KeptStore(folder, folder.new_run("pool"))
    assert [(entry.label, store.read(entry)) for entry in store.earlier] == [
        (Label("result", "square-1", "f1", {"nbytes": 28}), [b"head", b"one"]),
        (Label("checkpoint", "long-é", None, {}), [b"", b"state"]),
        (Label("result", "square-4", "f4", {}), [b"four"]),
    ]


def test_a_workers_file_of_format_2(tmp_path):
    folder = StateFolder.open(shutil.copytree(SAMPLES / "kept-format-2", tmp_path / "state"))
    store = CopyStore(KeptStore(folder, folder.new_run("pool")), 10**6, pytest.fail)
    [copy] = store.earlier
    assert (copy.label.key, copy.label.fingerprint) == ("'large'", "f1")
    assert asyncio.run(store.read([copy], 10)) == {copy: [b"head", b"body"]}


def test_a_workers_file_of_format_3():
    path = SAMPLES / "value-format-3" / "00000001.dat"
    expected = {"items": [[n] for n in range(200)], "text": "é" * 250, "buffer": b"0123456789" * 4}
    assert values.read(path, "'large'", pickling.load) == expected
    assert protocol.loads(values.read_frames(path, "'large'")) == expected


def test_the_scheduler_file_stop_marker_and_key_of_format_1():
    keys.ensure_key()
    shutil.copyfile(SAMPLES / "key-format-1", keys.key_path())
    path = SAMPLES / "scheduler-format-1.json"
    contact = scheduler_file.read_contact(path)
    assert contact.address == "elastic-mpi://127.0.0.1:40001"
    assert contact.control == "tcp://127.0.0.1:40002"
    assert (contact.pool, contact.host, contact.pid) == ("a1b2c3", "node1", 4242)
    assert (contact.started, contact.state_dir) == (1798000000.5, "/scratch/scheduler.json.state")
    assert contact.key_id is not None
    assert scheduler_file.key_for(contact) == KEY
    assert scheduler_file.read_stop_marker(path) == pytest.approx(1798184905, abs=1)


def test_version_1_of_the_handshake(monkeypatch):
    monkeypatch.setattr(secrets, "token_bytes", bytes)
    greeting = handshake.make_greeting()
    answer = handshake.make_answer(KEY, greeting, ("127.0.0.1", 40001))
    assert greeting == b"elastic-mpi\x01" + bytes(32)
    assert handshake.make_proof(KEY, greeting, answer).hex().startswith("89cca286855433a9")


def test_version_1_of_the_control_plane():
    """Two releases can tell each other their versions only while these secrets stay the same."""
    assert control._secret_key(KEY, "coordinator").hex().startswith("7d786f7b24713136")
    assert control._password(KEY).hex() == "312a4cdf6176341c298cecfbbb565948"
    with pytest.raises(codec.WrongVersion, match="control protocol 1,"):
        codec.decode(b"\x00\x01\x92\xa4Beat\x80")


def test_the_epochs_of_format_1(tmp_path):
    epochs = Epochs(tmp_path / "scheduler.json")
    shutil.copytree(SAMPLES / "takeover-format-1" / "epochs", epochs.folder)
    claim, lease = epochs.read(epochs.highest()), epochs.lease(2)
    assert claim == EpochClaim(2, "a1b2c3", "5d1f0c7e42aa", 1, "node1", 4242, {"resume": "True"})
    assert lease == Lease(9, True, "d4e5f6", "left", (2, 8))


def test_the_notes_for_a_successor_of_format_1(tmp_path):
    folder = shutil.copytree(SAMPLES / "takeover-format-1" / "handover", tmp_path / "handover")
    notes, place = Handover(folder, "5d1f0c7e42aa", pytest.fail), Place("a", 0, "node1")
    notes.load()
    assert notes.take("members", Members, None) == Members(
        {"f0": KnownSection("a", 2)}, {"Client-1": Process("boot", 7, 9)}
    )
    assert notes.take("underway", dict[str, Underway], None) == {
        "'x'": Underway("script/1", "x", place, 1798000000.5)
    }
    assert notes.take("pasts", dict[str, Past], None) == {
        "'x'": Past("script/1", [FailedAttempt(place, 1.5, Verdict.CRASHED, "SIGSEGV")])
    }
    assert notes.take("plugins", Plugins, None) == Plugins(
        {"s": b"1"}, {"w": b"2"}, {"n": (5, b"3")}
    )
    assert notes.take("names", list[tuple[str, str]], None) == [("Queue", "'q'")]


def test_fields_with_other_names_in_the_code_are_stored_under_their_first_ones():
    lease = msgspec.json.decode(b'{"heir": "a", "patience": 90}', type=Lease)
    assert (lease.preferred_standby, lease.least_timeout) == ("a", 90)
    section = msgspec.convert({"id": "a", "ranks": 1, "patience": 90}, KnownSection)
    assert section.longest_lease == 90

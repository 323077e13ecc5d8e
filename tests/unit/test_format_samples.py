"""What earlier releases wrote. Never regenerate these samples: add new ones beside them."""

import asyncio
import secrets
import shutil
from pathlib import Path

import msgpack
import pytest
from msgspec.structs import replace

from elastic_mpi.core.attempts import FailedAttempt, Place, Verdict
from elastic_mpi.core.handover import KnownSection, Members, Past, Plugins, Process, Underway
from elastic_mpi.core.membership import Membership
from elastic_mpi.core.messages import Beat, Hello, SectionSpec, for_first_release
from elastic_mpi.core.standby import Lease
from elastic_mpi.store.copies import CopyStore
from elastic_mpi.store.folder import StateFolder
from elastic_mpi.store.handover import Handover
from elastic_mpi.store.kept import KeptStore, Label
from elastic_mpi.transport import codec, control, handshake, keys, scheduler_file
from elastic_mpi.transport.epochs import Claim, Epochs

SAMPLES = Path(__file__).parents[1] / "samples"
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
    beat = b"\x00\x01\x92\xa4Beat\x83\xa5probe\x03\xa7warning\xa7SIGTERM\xa5swept\xc2"
    assert codec.decode(beat) == Beat(3, "SIGTERM")
    assert codec.encode(Beat(3, "SIGTERM", True)) == beat.replace(b"\xc2", b"\xc3")
    hello = b"\x00\x01\x92\xa5Hello\x83\xa6launch\x83\xa2id\xa1i\xa4name\xa1n\xa4size\x02"
    assert codec.decode(hello + b"\xa4rank\x01\xa4host\xa1h") == Hello(
        SectionSpec("i", "n", 2), 1, "h"
    )


def fields_on_the_wire(message):
    return msgpack.unpackb(codec.encode(message)[2:])[1]


def test_a_coordinator_of_the_first_release_gets_no_field_that_it_would_refuse():
    def filled(cls):
        return cls(*cls.__struct_fields__)

    hello = fields_on_the_wire(for_first_release(replace(filled(Hello), spec=filled(SectionSpec))))
    beat = fields_on_the_wire(for_first_release(filled(Beat)))
    assert " ".join(hello) == "launch rank host ends_in walltime_given idle_exit shares_gil"
    assert " ".join(hello["launch"]) == "id name size job batch_system ticket log"
    assert " ".join(beat) == "probe warning swept"


@pytest.mark.parametrize("is_new", [False, True])
def test_only_a_rank_of_a_later_release_gets_later_fields(is_new):
    pool = Membership(20.0, {"dask": "1"}, worker_ttl=60.0)
    pool.work_waits(True)
    hello = Hello(SectionSpec("i", "n", 1), 0, "h", ends_in=600.0, watches=is_new)
    sent = [fields_on_the_wire(send.message) for send in pool.heard("p", hello, 0)[::2]]
    first = {"section", "name_is_taken", "beat_every", "versions", "ends_in"}
    later = {"worker_ttl", "work_waits", "output_every"}
    assert {name for fields in sent for name in fields} == first | (later if is_new else set())


def test_the_epochs_of_format_1(tmp_path):
    epochs = Epochs(tmp_path / "scheduler.json")
    shutil.copytree(SAMPLES / "takeover-format-1" / "epochs", epochs.folder)
    claim, lease = epochs.read(epochs.highest()), epochs.lease(2)
    assert claim == Claim(2, "a1b2c3", "5d1f0c7e42aa", 1, "node1", 4242, {"resume": "True"})
    assert lease == Lease(9, True, "d4e5f6", "left", (2, 8))


def test_the_notes_for_a_successor_of_format_1(tmp_path):
    folder = shutil.copytree(SAMPLES / "takeover-format-1" / "handover", tmp_path / "handover")
    notes, place = Handover(folder, "5d1f0c7e42aa", pytest.fail), Place("a", 0, "node1")
    notes.load()
    assert notes.take("members", Members, None) == Members(
        {"f0": KnownSection("a", 2, "tcp://127.0.0.1:40003")}, {"Client-1": Process("boot", 7, 9)}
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

import contextlib
import dataclasses
import json
import os
import time

import pytest
from harness.mutations import mutations
from hypothesis import given
from hypothesis import strategies as st

from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.transport import keys
from elastic_mpi.transport import scheduler_file as sf
from elastic_mpi.transport.codec import Malformed

CONTACT = sf.Contact(
    "elastic-mpi://127.0.0.1:1", "tcp://127.0.0.1:2", "pool-a", "nœud", 7, 1.5, "/state", "ab"
)


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "mon équipe.json"
    sf.write_contact(path, CONTACT, {"type": "Scheduler", "address": "replaced"})
    return path


def test_it_is_also_the_file_that_dask_expects(path):
    assert sf.read_contact(path) == CONTACT
    data = json.loads(path.read_text())
    assert (data["type"], data["address"]) == ("Scheduler", CONTACT.address)
    assert os.listdir(path.parent) == [path.name]


def test_others_cannot_write_it_whatever_the_umask(path):
    umask = os.umask(0)
    try:
        sf.write_contact(path, CONTACT, {})
    finally:
        os.umask(umask)
    assert path.stat().st_mode & 0o777 == 0o644


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_bom_and_crlf_are_accepted(path, encoding):
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert sf.read_contact(path) == CONTACT


def test_every_half_written_file_is_worth_reading_again(path):
    whole = path.read_bytes().rstrip()
    for size in range(len(whole)):
        path.write_bytes(whole[:size])
        with pytest.raises(sf.NotReady, match="half-written" if size else "empty"):
            sf.read_contact(path)
    path.unlink()
    with pytest.raises(sf.NotReady, match="does not exist"):
        sf.read_contact(path)


def test_a_reader_keeps_a_whole_file_while_it_is_replaced(path):
    with path.open() as reader:
        sf.write_contact(path, dataclasses.replace(CONTACT, pool="pool-b"), {})
        assert sf.Contact.from_json(json.load(reader)) == CONTACT
    assert sf.read_contact(path).pool == "pool-b"


def test_a_link_to_the_file_stays_a_link(path):
    link = path.with_name("link.json")
    link.symlink_to(path)
    sf.write_contact(link, dataclasses.replace(CONTACT, pid=8), {})
    assert link.is_symlink()
    assert sf.read_contact(path).pid == 8


def test_a_stock_schedulers_file_has_no_control_address(path):
    path.write_text('{"type": "Scheduler", "address": "tcp://127.0.0.1:1"}')
    assert sf.read_contact(path) == sf.Contact("tcp://127.0.0.1:1", host="127.0.0.1")


def test_new_fields_are_ignored_but_a_newer_format_is_refused_for_good(path):
    data = json.loads(path.read_text())
    data[sf.BLOCK]["added_later"] = [1]
    path.write_text(json.dumps(data))
    assert sf.read_contact(path) == CONTACT
    data[sf.BLOCK]["format"] += 1
    path.write_text(json.dumps(data))
    with pytest.raises(ElasticMPIError, match="format 2") as refusal:
        sf.read_contact(path)
    assert not isinstance(refusal.value, sf.NotReady)


def test_only_its_owner_removes_it(path):
    sf.remove_contact(path, "pool-b")
    assert path.exists()
    sf.remove_contact(path, "pool-a")
    assert not path.exists()


def test_an_impossible_place_names_the_flag(path):
    with pytest.raises(ElasticMPIError, match="--scheduler-file"):
        sf.write_contact(path / "below a file.json", CONTACT, {})


def test_another_pools_key_is_noticed_before_connecting():
    key = keys.ensure_key()
    assert sf.key_for(dataclasses.replace(CONTACT, key_id=keys.key_id(key))) == key
    with pytest.raises(ElasticMPIError) as refusal:
        sf.key_for(CONTACT)
    assert str(keys.key_path()) in str(refusal.value)


def test_the_stop_marker_is_dated(path):
    assert sf.read_stop_marker(path) is None
    before = time.time()
    sf.write_stop_marker(path, "done")
    assert before <= sf.read_stop_marker(path) <= time.time()
    sf.clear_stop_marker(path)
    assert sf.read_stop_marker(path) is None


def test_damaged_files_raise_only_our_own_errors(path):
    sf.write_stop_marker(path, "done")
    marker = path.with_name(f"{path.name}.stopped")
    samples = [path.read_bytes(), marker.read_bytes(), b"[" * 5000, b'{"stopped": Infinity}']
    for data in [*samples, *mutations(samples, 1500, seed=1)]:
        path.write_bytes(data)
        marker.write_bytes(data)
        with contextlib.suppress(ElasticMPIError):
            assert sf.host_and_port(sf.read_contact(path).address)
        assert (sf.read_stop_marker(path) or 0) < float("inf")


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(), inner, max_size=2),
    max_leaves=3,
)


@given(st.sampled_from([field.name for field in dataclasses.fields(CONTACT)]), JSON)
def test_any_value_in_any_field_is_checked(name, value):
    data = CONTACT.to_json()
    (data if name == "address" else data[sf.BLOCK])[name] = value
    with contextlib.suppress(Malformed):
        read = getattr(sf.Contact.from_json(data), name)
        assert read is None or type(read) is type(getattr(CONTACT, name))

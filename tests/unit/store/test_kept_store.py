import errno
import os
import shutil
import stat

import numpy as np
import pytest

from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.store.folder import StateFolder
from elastic_mpi.store.results import kept
from elastic_mpi.store.results.kept import Damaged, KeptStore, Label


@pytest.fixture
def state(tmp_path):
    return tmp_path / "state"


def opened(state):
    folder = StateFolder.open(state)
    return KeptStore(folder, folder.new_run("pool"))


def item(key, size=100):
    return Label("result", key, "fingerprint", {}), [key.encode().ljust(size, b".")]


def keys_in(store):
    return [entry.label.key for entry in store.earlier]


def files_in(state):
    return [path for path in (state / "runs").rglob("*") if path.is_file()]


def test_a_successor_reads_labels_and_frames_as_they_were(state):
    label = Label("checkpoint", "clé\udce9", None, {"shape": [2, 3], 4: b"x"})
    array = np.arange(600_000.0).reshape(-1, 3)
    frames = [b"", bytearray(b"head"), memoryview(array), memoryview(array[::2]), array[:0].data]
    opened(state).put([item("small"), (label, frames)])
    store = opened(state)
    small, large = store.earlier
    assert (small.label, store.read(small)) == item("small")
    assert large.label == label
    assert store.read(large) == [b"", b"head", array.tobytes(), array[::2].tobytes(), b""]


def test_many_small_results_make_few_files_all_private(state):
    umask = os.umask(0)
    try:
        store = opened(state)
        entries = [store.put([item(str(number))])[0] for number in range(500)]
        store.delete(entries[:5])
    finally:
        os.umask(umask)
    assert len(files_in(state)) == 2
    assert not [path for path in [state, *state.rglob("*")] if path.stat().st_mode & 0o077]


def test_deleting_gives_the_disk_back(state):
    store = opened(state)
    entries = store.put([item(str(number), 1000) for number in range(1000)])
    full = store.disk_bytes
    store.delete(entries[10:])
    assert store.disk_bytes == sum(path.stat().st_size for path in files_in(state)) < full / 50
    assert store.read(entries[9]) == item("9", 1000)[1]
    with pytest.raises(Damaged, match="no longer kept"):
        store.read(entries[10])
    store.delete(entries)
    assert (store.disk_bytes, files_in(state)) == (0, [])


def test_a_successor_never_changes_an_earlier_runs_files(state):
    opened(state).put([item("a"), item("b")])
    before = {path: path.read_bytes() for path in files_in(state)}
    second = opened(state)
    second.delete(second.earlier[:1])
    second.put([item("c")])
    assert {path: path.read_bytes() for path in before} == before
    assert keys_in(opened(state)) == ["b", "c"]


def test_a_full_disk_stores_none_of_a_batch_and_the_store_goes_on(state, monkeypatch):
    store = opened(state)
    store.put([item("before")])
    pwrite, room = os.pwrite, kept.LARGE_BYTES + 500

    def pwrite_until_full(descriptor, data, offset):
        nonlocal room
        if not room:
            raise OSError(errno.ENOSPC, "No space left on device")
        room -= (written := pwrite(descriptor, data[:room], offset))
        return written

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "pwrite", pwrite_until_full)
        store.put([item("large", kept.LARGE_BYTES), item("fits"), item("torn", 1000)])
    store.put([item("after")])
    assert store.disk_bytes == sum(path.stat().st_size for path in files_in(state))
    assert keys_in(opened(state)) == ["before", "after"]


@pytest.mark.parametrize("what", ["runs/*/kept", "runs"])
def test_state_that_is_discarded_under_a_live_store_is_only_lost(state, what):
    store = opened(state)
    entries = store.put([item("a"), item("b")])
    shutil.rmtree(*state.glob(what))
    with pytest.raises(Damaged, match="is gone"):
        store.read(entries[0])
    store.delete(entries[:1])
    store.close()


def test_a_newer_format_is_refused_and_left_alone(state):
    opened(state).put([item("a")])
    (state / "format-4").touch()
    before = sorted(state.rglob("*"))
    for look in (StateFolder.open, StateFolder.runs):
        with pytest.raises(ElasticMPIError, match=r"has format 4.*Upgrade elastic-mpi"):
            look(state)
    assert sorted(state.rglob("*")) == before


def test_a_folder_of_the_users_keeps_its_mode_and_ours_is_closed(state):
    (state / "runs").mkdir(parents=True)
    for path in (state, state / "runs"):
        path.chmod(0o755)
    StateFolder.open(state)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (state, state / "runs")] == [0o755, 0o700]


def test_another_users_state_is_refused(state, monkeypatch):
    StateFolder.open(state)
    someone_else = os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: someone_else)
    with pytest.raises(ElasticMPIError, match="belongs to another user"):
        StateFolder.open(state)


def test_runs_stay_in_order_when_a_clock_was_ahead(state):
    assert StateFolder.runs(state) == []
    folder = StateFolder.open(state)
    ahead = state / "runs" / "000009-29990101T000000Z-pool"
    ahead.mkdir()
    latest = folder.new_run("../odd/name")
    assert StateFolder.runs(state) == [ahead, latest]

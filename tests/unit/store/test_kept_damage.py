"""Whatever happens to its files, the store opens and never returns a wrong value."""

import contextlib
import io
import itertools
import os
import random
import shutil
import sys
import time
from pathlib import Path
from zlib import crc32

import pytest
from harness.mutations import mutations

from elastic_mpi.store.folder import StateFolder
from elastic_mpi.store.results import kept, records
from elastic_mpi.store.results.kept import Damaged, KeptStore, Label

# With these sizes a short workload starts segments, fills them and compacts them.
SMALL_LIMITS = {"LARGE_BYTES": 500, "SEGMENT_BYTES": 1500, "MIN_WASTE_BYTES": 200}


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    for name, value in SMALL_LIMITS.items():
        monkeypatch.setattr(kept, name, value)


def opened(state):
    folder = StateFolder.open(state)
    return KeptStore(folder, folder.new_run("pool"))


def frames_of(key):
    rng = random.Random(key)
    size = 600 if key == "LARGE" else rng.choice([0, 50, 150, 600])
    return [rng.randbytes(10), rng.randbytes(size)]


def put(store, keys):
    return store.put([(Label("result", key, None, {}), frames_of(key)) for key in keys])


def workload(state, seed, steps, say):
    """Put, delete and restart. `say` hears of each key before and after it changes."""
    rng = random.Random(seed)
    store = opened(state)
    live = store.earlier
    for step in steps:
        if rng.random() < 0.1:
            store = opened(state)
            live = store.earlier
        elif len(live) < rng.randrange(20):
            keys = [f"{seed}.{step}.{number}" for number in range(rng.randint(1, 5))]
            say("unsure", keys)
            live += put(store, keys)
            say("kept", keys)
        else:
            rng.shuffle(live)
            doomed, live = live[:4], live[4:]
            keys = [entry.label.key for entry in doomed]
            say("unsure", keys)
            store.delete(doomed)
            say("deleted", keys)


def assert_keeps_its_promises(state, promises):
    store = opened(state)
    found = [entry.label.key for entry in store.earlier]
    assert len(found) == len(set(found))
    assert {key for key, promise in promises.items() if promise == "kept"} <= set(found)
    for entry in store.earlier:
        assert promises[entry.label.key] != "deleted"
        assert store.read(entry) == frames_of(entry.label.key)


def test_a_kill_before_or_during_any_write_breaks_no_promise(tmp_path, monkeypatch):
    state, promises, moments = tmp_path / "state", {}, []
    pwrite, unlink = os.pwrite, Path.unlink

    def snapshot():
        copy = shutil.copytree(state, tmp_path / str(len(moments)))
        moments.append((copy, dict(promises)))

    def torn_pwrite(descriptor, data, offset):
        snapshot()
        pwrite(descriptor, data[: len(data) * 2 // 3], offset)
        snapshot()
        return pwrite(descriptor, data, offset)

    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", torn_pwrite)
        patch.setattr(Path, "unlink", lambda *args, **kw: (snapshot(), unlink(*args, **kw)))
        workload(state, 1, range(45), lambda word, keys: promises.update(dict.fromkeys(keys, word)))
    assert len(moments) > 100
    for copy, promised in moments:
        assert_keeps_its_promises(copy, promised)


def test_real_kills_at_random_points_break_no_promise(tmp_path, processes):
    state, promises, rng = tmp_path / "state", {}, random.Random(5)
    for seed in range(4):
        writer = processes.start("writer", [sys.executable, __file__, state, seed])
        writer.wait_for_output("deleted")
        time.sleep(rng.uniform(0, 0.05))
        assert writer.running
        writer.kill_all()
        for line in writer.output.split("\n")[:-1]:
            word, *keys = line.split()
            promises.update(dict.fromkeys(keys, word))
        assert_keeps_its_promises(state, promises)


def truncations(data):
    return (data[:size] for size in range(0, len(data), 1 if len(data) < 50 else 13))


def flipped_bits(data):
    for at in range(0, len(data), 1 if len(data) < 50 else 13):
        yield data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :]


@pytest.mark.parametrize("damage", [truncations, flipped_bits])
def test_damage_to_any_file_never_gives_a_wrong_value(tmp_path, damage):
    state, copy = tmp_path / "state", tmp_path / "copy"
    store = opened(state)
    entries = put(store, [*"abcdefgh", "LARGE"])
    store.delete([min(entries, key=lambda entry: entry.size)])
    files = [path.relative_to(state) for path in state.rglob("*.*")]
    assert {path.suffix for path in files} == {".seg", ".dead"}
    for file in files:
        fewest = len(entries)
        for data in damage((state / file).read_bytes()):
            (shutil.copytree(state, copy) / file).write_bytes(data)
            successor, right = opened(copy), 0
            for entry in successor.earlier:
                with contextlib.suppress(Damaged):
                    assert successor.read(entry) == frames_of(entry.label.key)
                    right += 1
            assert right, "damage to one file cost the entries of all"
            fewest = min(fewest, right)
            shutil.rmtree(copy)
        assert fewest < len(entries) - 1 or (file.suffix, damage) == (".dead", truncations)


def test_a_label_with_a_good_checksum_and_any_content_is_read_or_damaged():
    record = b"".join(records.encode(1, Label("result", "key", "print", {"a": [1]}), [b"body"]))
    fixed, label = record[:32], record[32:-4]
    for packed in mutations([label], 10_000, seed=6):
        checked = fixed[8:16] + len(packed).to_bytes(4, "little") + fixed[20:] + packed
        file = io.BytesIO(fixed[:4] + crc32(checked).to_bytes(4, "little") + checked + b"body")
        try:
            assert b"".join(records.read_body(file, records.read_head(file))) == b"body"
        except Damaged as error:
            assert "makes no sense" in str(error)


if __name__ == "__main__":  # This is the writer that is killed.
    vars(kept).update(SMALL_LIMITS)
    workload(
        Path(sys.argv[1]),
        int(sys.argv[2]),
        itertools.count(),
        lambda word, keys: os.write(1, f"{word} {' '.join(keys)}\n".encode()),
    )

"""Kept results are listed and loaded from outside a pool, whatever happens to their files."""

import json
import os
import shutil
import subprocess
import sys
import threading
import tracemalloc
from pathlib import Path

import numpy
import pandas
import pytest
from distributed import protocol
from harness.pool import ELASTIC_MPI

from elastic_mpi import ElasticMPIError, read_results
from elastic_mpi.engine.pickling import frames_or_size
from elastic_mpi.engine.worker.folder import write_value
from elastic_mpi.store.folder import StateFolder
from elastic_mpi.store.results.copies import CopyStore
from elastic_mpi.store.results.kept import KeptStore, Label
from elastic_mpi.store.results.reader import KeptReader

SAMPLES = Path(__file__).parents[2] / "samples"


def new_run(state):
    folder = StateFolder.open(state)
    run = folder.new_run("pool")
    (run / "journal.jsonl").touch()
    return KeptStore(folder, run)


def label(key, **details):
    return Label("result", repr(key), None, {"call": "f()", "at": 1.0, **details})


def put(store, key, value, **details):
    return store.put([(label(key, **details), frames_or_size(value))])[0]


def put_file(store, key, value):
    name = store.files.new_name()
    path = store.files.path_of(name)
    write_value({"path": str(path)}, key, value)
    store.put([(label(key, file=name, size=path.stat().st_size), ())])
    return path


def loaded(state, **options):
    return [(each.key, each.load()) for each in read_results(state_dir=state, **options)]


def flip_byte(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


def results_command(state, *arguments):
    argv = [ELASTIC_MPI, "results", "--state-dir", state, *arguments]
    return subprocess.run(argv, capture_output=True, text=True, timeout=60, check=True).stdout


def test_results_of_release_641fb54():
    sample = SAMPLES / "release-641fb54"
    expected = json.loads((sample / "results.json").read_text())
    expected["large"] *= 5000
    assert dict(loaded(sample / "state")) == expected


def test_results_of_release_de4d360():
    sample = SAMPLES / "release-de4d360"
    stored = json.loads((sample / "results.json").read_text())
    keys = stored["keys"] | {"tuple-key": ("part", 0, 1)}
    expected = {keys[name]: value for name, value in stored["values"].items()}
    assert dict(loaded(sample / "state")) == expected
    calls = {each.key: each.call for each in read_results(state_dir=sample / "state")}
    assert (calls[keys["hashed-key"]], calls["alone"]) == ("draw(...)", "<call not recorded>")
    assert ", and 1 checkpoint." in results_command(sample / "state")


@pytest.mark.parametrize(
    ("sample", "expected"),
    [
        ("kept-format-1", {"square-1": [b"head", b"one"], "square-4": [b"four"]}),
        ("kept-format-2", {"large": [b"head", b"body"]}),
    ],
)
def test_the_frames_of_earlier_formats(sample, expected, tmp_path):
    state = shutil.copytree(SAMPLES / sample, tmp_path / "state")
    assert [each.key for each in read_results(state_dir=state)] == list(expected)
    reader = KeptReader(state)
    frames = [reader.load(each.value, pytest.fail, list) for each in reader.contents().results]
    assert frames == list(expected.values())
    assert not (state / "format-3").exists()


@pytest.mark.parametrize("key", ["plain", "it's \\ é\n", ("x", 0, ("y", 1.5)), 7, b"raw"])
def test_a_key_comes_back_as_it_was(key, tmp_path):
    put(new_run(tmp_path), key, 1)
    assert loaded(tmp_path) == [(key, 1)]


def test_records_make_a_table_of_plain_columns(tmp_path):
    put(new_run(tmp_path), "x", 1)
    columns = list(pandas.DataFrame(read_results(state_dir=tmp_path)))
    assert columns == ["key", "call", "size", "time", "seconds", "run", "inner"]


def test_a_missing_state_folder_is_named_and_not_made(tmp_path):
    with pytest.raises(ElasticMPIError, match=r"No pool has kept anything in .*other.json.state"):
        read_results(tmp_path / "other.json")
    assert not list(tmp_path.glob("other.json*"))


def test_a_listing_needs_neither_distributed_nor_mpi_and_unpickles_nothing():
    state = SAMPLES / "release-de4d360" / "state"
    code = f"""
import sys, elastic_mpi
import dask  # The settings need it, and it unpickles its own operators as it is imported.
sys.addaudithook(lambda event, _: event == "pickle.find_class" and sys.exit(1))
assert len(elastic_mpi.read_results(state_dir={str(state)!r})) == 6
assert not {{"distributed", "mpi4py"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], timeout=60, check=True)


def test_a_long_listing_shows_the_newest_and_counts_the_rest(tmp_path):
    new_run(tmp_path).put([(label(n, call=f"f({n})", at=n + 1.0), [b""]) for n in range(450)])
    listed = results_command(tmp_path)
    assert ("f(349)" in listed, "f(350)" in listed) == (False, True)
    assert "Not shown: 350 older results (add --limit 0)." in listed
    assert results_command(tmp_path, "--limit", "0").count(" f(") == 450
    assert len(json.loads(results_command(tmp_path, "--json"))["results"]) == 450


def test_only_the_same_key_and_call_supersede_a_result(tmp_path):
    first = new_run(tmp_path)
    put(first, "x", "one", call="f(1)", at=1.0)
    put(first, "x", "two", call="f(2)", at=2.0)
    first.put([(Label("result", "'x'", "f1", {}), frames_or_size("of format 2"))])
    put(new_run(tmp_path), "x", "one again", call="f(1)", at=3.0, inner=True)
    assert loaded(tmp_path) == [("x", "two"), ("x", "one again")]
    assert len(loaded(tmp_path, all_runs=True)) == 4


def test_a_reused_result_has_its_last_key_and_its_first_run(tmp_path):
    put(new_run(tmp_path), "first", 1)
    [listed_before] = read_results(state_dir=tmp_path)
    store = new_run(tmp_path)
    copies = CopyStore(store, 10**6, pytest.fail)
    [copy] = copies.earlier
    copies.relabel(copy, **{"for": "'second'"})
    store.put([(copy.label, store.read(copy.entry))])
    assert loaded(tmp_path, all_runs=True) == [("second", 1)]
    store.delete([copy.entry])
    assert loaded(tmp_path, previous=1) == [("second", 1)]
    assert listed_before.load() == 1


def test_no_live_result_is_missed_while_a_pool_compacts(tmp_path):
    store = new_run(tmp_path)
    expected = [(n, n) for n in range(20)]
    for key, value in expected:
        put(store, key, value)
    done = threading.Event()

    def compact_again_and_again():
        while not done.is_set():
            store.delete([put(store, "waste", bytes(50_000), inner=True)])

    writer = threading.Thread(target=compact_again_and_again)
    writer.start()
    try:
        for _ in range(100):
            assert loaded(tmp_path) == expected
    finally:
        done.set()
        writer.join()


def test_a_damaged_value_is_listed_but_never_loaded(tmp_path):
    store = new_run(tmp_path)
    flip_byte(put_file(store, "large", numpy.zeros(100_000)), 400_000)
    put(store, "small", "text")
    flip_byte(next(tmp_path.rglob("*.seg")), -4)
    results = read_results(state_dir=tmp_path)
    assert len(results) == 2
    for result in results:
        with pytest.raises(ElasticMPIError, match=rf"'{result.key}'.* damaged .*checksum"):
            result.load()


def test_a_damaged_label_is_reported_and_a_half_written_one_is_not(tmp_path, caplog):
    store = new_run(tmp_path)
    size = put(store, "first", 1).size
    put(store, "second", 2)
    [segment] = tmp_path.rglob("*.seg")
    whole = segment.read_bytes()
    for end in range(size, len(whole), 7):
        segment.write_bytes(whole[:end])
        assert loaded(tmp_path) == [("first", 1)]
    assert not caplog.text
    segment.write_bytes(whole)
    flip_byte(segment, size + 40)
    assert loaded(tmp_path) == [("first", 1)]
    assert f"{segment} is damaged" in caplog.text


def test_another_users_results_are_listed_but_not_loaded(tmp_path, monkeypatch):
    store = new_run(tmp_path)
    put(store, "small", 1)
    put_file(store, "large", 2)
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    results = read_results(state_dir=tmp_path)
    assert len(results) == 2
    for result in results:
        with pytest.raises(ElasticMPIError, match="belongs to another user"):
            result.load()


def put_in_pieces(store, key, value):
    """Store a value as Dask sends it, which is how format 2 and stock workers have it."""
    store.put([(label(key), protocol.dumps(protocol.to_serialize(value)))])


@pytest.mark.parametrize("store", [put_file, put_in_pieces])
def test_a_large_array_loads_without_a_second_copy(store, tmp_path):
    array = numpy.arange(9_000_000)
    store(new_run(tmp_path), "large", array)
    [result] = read_results(state_dir=tmp_path)
    tracemalloc.start()
    try:
        value = result.load()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert numpy.array_equal(value, array)
    assert array.nbytes <= peak < 1.1 * array.nbytes

"""Tests the output folder through edits of the table and kills at any point, with no pool."""

import contextlib
import csv
import itertools
import json
import os
import shutil
import tempfile
from collections import Counter
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from elastic_mpi.core.placement.batching import MANY_TASKS, MOST_ROWS, TASK_SECONDS, Batching
from elastic_mpi.core.pool.membership import SETTLE
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.sweep import layout
from elastic_mpi.sweep.attempt import FAILED, SUCCEEDED, RowOutcome
from elastic_mpi.sweep.command import Command, Fingerprint
from elastic_mpi.sweep.folder import OutFolder, RowRecord
from elastic_mpi.sweep.index import Index
from elastic_mpi.sweep.rows import Row
from elastic_mpi.sweep.table import write_table

SAMPLES = Path(__file__).parents[2] / "samples"
serials = itertools.count()


class Killed(Exception):
    pass


def indexed(out, values, words=("{dir}/program", "{x}"), templates=()):
    index, command = Index(), Command(words, templates, None, in_row_dir=False)
    index.fill((Row(0, {"x": value}) for value in values), command, "test")
    index.load(out)
    index.match()
    return index


def sweep(path, values, failing="", *command):
    """Pretend to run a sweep, and return the values that have run and the reasons."""
    out, ran = OutFolder(path), []
    out.check()
    with out.opened(), contextlib.closing(indexed(out, values, *command)) as index:
        reasons = index.reasons()
        index.arrange(out)
        for number, cells, fingerprint, earlier in index.entries(only_to_run=True):
            folder = out.running / f"{number}-{next(serials)}"
            state = FAILED if cells["x"] in failing else SUCCEEDED
            folder.mkdir()
            (folder / "stdout").write_text(f"{cells['x']} {state}")
            if earlier:
                out.vacate(number, earlier)
            records = [RowRecord(number, fingerprint, RowOutcome(folder.name, state))]
            out.place([(records[0], out.running)])
            index.record(records)
            ran.append(cells["x"])
        write_table(out, index)
        out.tidy(is_complete=not failing)
    return "".join(ran), dict(reasons)


def results_in(path):
    files = [file for file in path.rglob("stdout") if ".elastic-mpi" not in file.parts]
    return Counter(text[0] for file in files if (text := file.read_text()).endswith(SUCCEEDED))


def table_of(path):
    return list(csv.DictReader((path / "results.csv").read_text().splitlines()))


def small_groups():
    return mock.patch.multiple(layout, LAST_FLAT_ROW=1, GROUP_SIZES=(4, 2), MAX_EARLIER=2)


tables = st.text("abcd", min_size=1, max_size=6)


@pytest.mark.parametrize("sizes", [contextlib.nullcontext, small_groups])
@given(st.lists(st.tuples(tables, st.text("abcd", max_size=2), st.integers(0, 12))), tables)
def test_after_any_edits_and_kills_each_row_has_its_own_folder_and_no_result_is_lost(
    sizes, runs, last
):
    with tempfile.TemporaryDirectory() as folder, sizes(), mock.patch("os.fsync", lambda _: None):
        path, rename = Path(folder), os.rename
        for values, failing, moves in runs:
            before, left = results_in(path), iter(range(moves))

            def mortal(*arguments, left=left):
                if next(left, None) is None:
                    raise Killed
                rename(*arguments)

            with mock.patch("os.rename", mortal), contextlib.suppress(Killed):
                sweep(path, values, failing)
            assert results_in(path) >= before
        missing = Counter(last) - results_in(path)
        assert Counter(sweep(path, last)[0]) == missing
        files = [*path.glob("[0-9]*/stdout"), *path.glob("rows-*/**/stdout")]
        found = {str(file.parent.relative_to(path)): file.read_text() for file in files}
        places = [row.get("dir", row["row"]) for row in table_of(path)]
        assert found == {at: f"{value} succeeded" for at, value in zip(places, last, strict=True)}


@pytest.mark.parametrize(
    ("number", "place"),
    [
        (3999, "3999"),
        (4000, "rows-4000-4999/4000"),
        (999_999, "rows-999000-999999/999999"),
        (1_234_567, "rows-1000000-1999999/rows-1234000-1234999/1234567"),
    ],
)
def test_the_place_of_a_row_follows_from_its_number(tmp_path, number, place):
    assert OutFolder(tmp_path).of_row(number) == str(tmp_path / place)


def test_no_folder_grows_with_the_rows_or_with_the_outdated_results(tmp_path):
    values = [f"v{number}" for number in range(60)]
    with mock.patch.multiple(layout, LAST_FLAT_ROW=9, GROUP_SIZES=(10,), MAX_EARLIER=10):
        sweep(tmp_path, values)
        sweep(tmp_path, ["other"])
        assert max(len(folders) for _, folders, _ in os.walk(tmp_path)) == 15
        assert not list(tmp_path.glob("rows-*"))
        assert sweep(tmp_path, ["other", *values[::-1]])[0] == ""
        assert max(len(folders) for _, folders, _ in os.walk(tmp_path)) == 16
    assert not (tmp_path / "earlier").exists()


def test_rows_that_an_earlier_release_has_stored_stay_in_their_places(tmp_path):
    path = shutil.copytree(SAMPLES / "sweep-format-1", tmp_path / "out")
    with small_groups():
        assert [sweep(path, "abcde")[0] for _ in range(2)] == ["ce", ""]
    places = {row["x"]: row["dir"] for row in table_of(path)}
    in_group = "rows-4-7/rows-4-5"
    assert places == {"a": "1", "b": "2", "c": "3", "d": f"{in_group}/4", "e": f"{in_group}/5"}
    assert all((path / at / "stdout").read_text() == f"{x} succeeded" for x, at in places.items())


def test_checkpoints_are_spread_but_those_of_an_earlier_release_are_found(tmp_path):
    out, fingerprint = OutFolder(tmp_path), Fingerprint(*"abcd")
    (out.checkpoints / "7000-a-b-c-d").mkdir(parents=True)
    names = [out.checkpoints_of(number, fingerprint) for number in range(1, 10_000)]
    assert names.pop(6999) == "7000-a-b-c-d"
    assert max(Counter(map(os.path.dirname, names)).values()) == layout.BUCKET_ROWS


def test_each_step_is_on_the_disk_before_the_next_begins(tmp_path, monkeypatch):
    """Otherwise a power cut could leave the journal's word for one folder beside another one."""
    sweep(tmp_path, "ab", "b")
    [journal] = tmp_path.glob(".elastic-mpi/journal*")
    unsynced, journaled = set(), set()
    rename, fsync = os.rename, os.fsync

    def watched_rename(source, target):
        if Path(target).name.isdecimal():
            assert (int(Path(target).name), Path(source).name) in journaled
        rename(source, target)
        unsynced.update(Path(path).parent for path in (source, target))

    def watched_fsync(descriptor):
        fsync(descriptor)
        path = Path(os.readlink(f"/proc/self/fd/{descriptor}"))
        unsynced.discard(path)
        if path == journal:
            assert not unsynced
            records = map(json.loads, journal.read_text().splitlines())
            journaled.update((record["row"], record["outcome"]["folder"]) for record in records)

    monkeypatch.setattr(os, "rename", watched_rename)
    monkeypatch.setattr(os, "fsync", watched_fsync)
    assert sweep(tmp_path, "cba")[0] == "cb"
    assert not unsynced


def test_it_says_why_rows_run(tmp_path):
    out, script, template = tmp_path / "out", tmp_path / "model.py", tmp_path / "in.cfg"
    script.write_text("one")
    template.write_text("one")

    def again(values, failing="", *words):
        from elastic_mpi.sweep.command import _content_digest

        _content_digest.cache_clear()
        return sweep(out, values, failing, ["sh", str(script), "{x}", *words], [template])

    assert again("abc", "b") == ("abc", {"new or unfinished": 3})
    assert again("abde") == ("bde", {"failed before": 1, "changed": 1, "new or unfinished": 1})
    assert again("cabde") == ("", {})
    shutil.rmtree(out / "2")
    assert again("cabde")[0] == "a"
    script.write_text("two")
    assert again("ab") == ("ab", {"with a changed program": 2})
    template.write_text("two")
    assert again("ab") == ("ab", {"with a changed template": 2})
    assert again("ab", "", "-v") == ("ab", {"with a changed command": 2})


def test_a_torn_journal_costs_only_its_last_row(tmp_path):
    sweep(tmp_path, "abc")
    [journal] = tmp_path.glob(".elastic-mpi/journal*")
    journal.write_bytes(journal.read_bytes()[:-9])
    assert [sweep(tmp_path, "abc")[0] for _ in range(2)] == ["c", ""]


def test_what_is_not_its_own_is_left_alone(tmp_path):
    (tmp_path / "1").mkdir()
    with pytest.raises(ElasticMPIError, match="has not made"):
        sweep(tmp_path, "a")
    with OutFolder(tmp_path / "busy").opened(), pytest.raises(ElasticMPIError, match="Another"):
        sweep(tmp_path / "busy", "a")


def test_no_cell_is_a_formula_and_numbers_stay_numbers(tmp_path):
    formulas, plain = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", " =1"], ["-1.5e-3", "+4", "a=b"]
    command, index = Command(["{dir}/x"], (), None, in_row_dir=False), Index()
    index.fill((Row(0, {"=x": value, "host": "h"}) for value in formulas + plain), command, "")
    out = OutFolder(tmp_path)
    with out.opened():
        write_table(out, index)
    header, *rows = csv.reader(out.table.read_text().splitlines())
    assert header[:4] == ["row", "'=x", "param_host", "state"]
    assert [row[1] for row in rows] == [f"'{formula}" for formula in formulas] + plain


def test_a_table_that_is_cut_short_leaves_the_last_one_and_no_draft(tmp_path):
    def entries():
        raise Killed
        yield

    sweep(tmp_path, "ab")
    out = OutFolder(tmp_path)
    before = (sorted(tmp_path.rglob("*")), out.table.read_bytes())
    with pytest.raises(Killed):
        write_table(out, mock.Mock(columns=["x"], count=2, entries=entries))
    assert (sorted(tmp_path.rglob("*")), out.table.read_bytes()) == before


def test_a_folder_of_format_1(tmp_path):
    path = shutil.copytree(SAMPLES / "sweep-format-1", tmp_path / "out")
    assert sweep(path, "abcd")[0] == "c"
    assert (path / "2" / "stdout").read_text() == "b succeeded"


def test_only_rows_that_are_known_to_be_quick_share_a_task():
    batching = Batching()
    batching.set_threads(2, now=0)
    assert batching.window(TASK_SECONDS + SETTLE) < MANY_TASKS == batching.window(1.1)
    assert batching.rows_per_task(10**6) == 1
    batching.record_duration(0.002)
    assert batching.rows_per_task(10**6) > 10 and batching.rows_per_task(40) == 1
    batching.set_threads(100, now=1)
    work_per_thread = batching.window(1) * batching.rows_per_task(10**6) * 0.002 / 100
    assert work_per_thread > SETTLE  # Otherwise threads would idle while outcomes are held.
    batching.set_threads(5000, now=1)
    assert batching.rows_per_task(10**6) * batching.window(1) <= MOST_ROWS
    batching.record_duration(60)
    assert batching.rows_per_task(10**6) == 1


@pytest.mark.parametrize("edit", [list, reversed, lambda values: [f"{v}!" for v in values]])
def test_the_work_of_a_rerun_grows_with_the_rows_and_no_faster(tmp_path, edit):
    def steps(count):
        out, values = OutFolder(tmp_path / str(count)), list(map(str, range(count)))
        sweep(out.path, values, values[::3])
        index, counter = Index(), []
        command = Command(["{dir}/program", "{x}"], (), None, in_row_dir=False)
        index.fill((Row(0, {"x": value}) for value in edit(values)), command, "test")
        index._db.set_progress_handler(lambda: counter.append(None), 100)
        with out.opened():
            index.load(out)
            index.match()
            index.reasons()
            index.arrange(out)
        return len(counter)

    assert steps(400) < 5 * steps(100)

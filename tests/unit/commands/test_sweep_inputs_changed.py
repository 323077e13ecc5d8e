"""Tests the rules by which `map` tells a row's writes from edits, and the names that it finds."""

import contextlib
import os
import shutil
from pathlib import Path

import pytest

from elastic_mpi.core.sweeps.named_files import MANY_CHANGES, NameVerdict, Sighting, WriteEvidence
from elastic_mpi.core.sweeps.surroundings import (
    Baseline,
    SweepMemory,
    SweepSnapshot,
    changes_in_folders,
    differing,
    record_run,
    renew,
)
from elastic_mpi.site.inputs import stamps
from elastic_mpi.site.processes.environment import is_job_variable
from elastic_mpi.sweep import survey, watching
from elastic_mpi.sweep.command import Command
from elastic_mpi.sweep.folder import OutFolder
from elastic_mpi.sweep.index import Index
from elastic_mpi.sweep.names import RowNames
from elastic_mpi.sweep.review import Review
from elastic_mpi.sweep.rows import Row

SAMPLES = Path(__file__).parents[2] / "samples"
HOLDS, CHANGED, EDITED, IN_DOUBT = NameVerdict


def own(number, before, after=None):
    return Sighting(f"{number}.nc", "{n}.nc", before, after)


def common(before, after=None, name="all"):
    return Sighting(name, name, before, after)


def verdict(file, now, others=(), earlier=(), outputs=(), left=None):
    """Judge a row with one name, beside other rows with one name or none."""
    evidence = WriteEvidence(outputs, {"all", "all.log"}, {"all.log"})
    for each in (file, *others):
        evidence.add([each] if each else [], is_in_place=True, has_succeeded=True)
    for each in earlier:
        evidence.add([each], is_in_place=False, has_succeeded=True)
    return evidence.judge(file, now, left or {})


def test_a_file_must_be_as_the_row_found_or_left_it():
    assert [verdict(own(1, "x"), now) for now in ("x", "y", "")] == [HOLDS, CHANGED, CHANGED]
    assert [verdict(own(1, "", "x"), now) for now in ("x", "y", "")] == [HOLDS, CHANGED, CHANGED]


def test_a_change_during_a_row_is_an_edit_unless_its_slot_is_known_for_outputs():
    file = own(1, "x", "y")
    assert verdict(file, "y") == EDITED
    assert verdict(file, "y", outputs={"{n}.nc"}) == HOLDS
    assert verdict(file, "y", [own(2, "", "z")]) == HOLDS
    assert verdict(file, "y", earlier=[own(1, "", "x")]) == HOLDS
    assert verdict(file, "y", [own(2, "", "z"), own(3, "z")]) == EDITED
    assert verdict(file, "y", earlier=[own(1, "w", "x")]) == IN_DOUBT


def test_inputs_that_are_all_edited_at_once_do_not_pass_for_outputs():
    rows = [own(number, "x", "y") for number in range(MANY_CHANGES)]
    assert verdict(rows[0], "y", rows[1:5]) == EDITED
    assert verdict(rows[0], "y", rows[1:]) == IN_DOUBT


def test_a_file_that_is_saved_a_few_times_does_not_pass_for_a_log():
    rows = [common(str(number), str(number + 1)) for number in range(1, MANY_CHANGES + 1)]
    left = {"all": "last"}
    assert verdict(rows[0], "last", rows[1:4] * 20, left=left) == EDITED
    assert verdict(rows[0], "last", rows[1:], left=left) == HOLDS
    assert verdict(rows[0], "later", rows[1:], left=left) == CHANGED
    assert verdict(rows[0], "last", [*rows[1:], common("last")], left=left) == EDITED


def test_a_common_file_is_no_output_if_a_row_has_finished_without_it():
    assert verdict(common("", "x"), "x", [common("x")]) == HOLDS
    assert verdict(common("", "x"), "x", [None]) == EDITED


def test_a_name_like_a_log_counts_only_if_the_rows_write_it():
    assert verdict(common("x", "y", "all.log"), "z") == HOLDS
    assert verdict(common("x", None, "all.log"), "z") == CHANGED
    assert verdict(common("x", "y", "all.log"), "y", [common("y", None, "all.log")]) == EDITED


def after_run(memory, baseline, now, rows=2, *, was_killed=False):
    tests = {"is_output": lambda path: False, "is_source": lambda path: path.endswith(".py")}
    record_run(memory, baseline, now, rows, was_killed=was_killed, touched={"f"}, **tests)


@pytest.mark.parametrize(
    ("before", "new", "rows", "changes"),
    [("", "a", 9, ""), ("x", "ab", 2, ""), ("x", "a", 1, "a"), ("x", "ab", 9, "ab")],
)
def test_new_files_in_a_folder_of_inputs_are_outputs_only_if_there_are_enough(
    before, new, rows, changes
):
    memory = SweepMemory("")
    baseline = Baseline("", SweepSnapshot(folders={"f": dict.fromkeys(before, "1")}))
    now = SweepSnapshot(folders={"f": dict.fromkeys(before + new, "1")})
    after_run(memory, baseline, now, rows)
    assert changes_in_folders(baseline, now, memory.written) == set(changes)


def test_only_a_file_that_changes_in_consecutive_runs_is_excused_and_never_a_script():
    memory = SweepMemory("")
    baseline = Baseline("", SweepSnapshot({"state": "0", "model.py": "0"}))
    found = []
    for stamp in "1223":
        now = SweepSnapshot({"state": stamp, "model.py": stamp})
        after_run(memory, baseline, now)
        found.append(differing(baseline.seen.files, now.files))
        renew(memory, baseline, now, adds_files=True)
    assert found == [{"state", "model.py"}, {"model.py"}, set(), {"state", "model.py"}]


def test_a_file_that_appeared_during_a_run_is_an_input_once_a_later_run_has_left_it_alone():
    memory, baseline = SweepMemory(""), Baseline("", SweepSnapshot())
    now = SweepSnapshot({"config": "1"})
    after_run(memory, baseline, now)
    assert memory.written == {"config"}
    renew(memory, baseline, now, adds_files=True)
    after_run(memory, baseline, now)
    assert not memory.written and baseline.seen.files == now.files


def test_edits_after_kills_are_never_taken_for_the_rows_own():
    memory, baseline = SweepMemory(""), Baseline("", SweepSnapshot({"config": "0"}))
    for stamp in "123":
        now = SweepSnapshot({"config": stamp})
        after_run(memory, baseline, now, was_killed=True)
        assert differing(baseline.seen.files, now.files) == {"config"}
        renew(memory, baseline, now, adds_files=True)


def test_the_rows_of_the_first_format_are_given_stamps(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    out = OutFolder(shutil.copytree(SAMPLES / "sweep-format-1", tmp_path / "out"))

    def rows_to_run():
        command = Command(["{dir}/program", "{x}"], (), None, in_row_dir=False)
        with contextlib.closing(Index()) as index, out.opened():
            index.fill((Row(0, {"x": value}) for value in "abcd"), command, "test")
            names = RowNames(command, os.getcwd(), str(out.running))
            review = Review(index, out, command, names, survey.Survey(names, [], out, [], []))
            assert not review.judge(None)
            review.begin("run")
            index.arrange(out)
            return "".join(entry.cells["x"] for entry in index.entries(only_to_run=True))

    assert rows_to_run() == "c"
    Path("a").touch()
    Path("d").touch()
    assert rows_to_run() == "acd"


def names_of(*words, folder="/start"):
    command = Command(["{dir}/program", *words], (), None, in_row_dir=folder is None)
    command.bind_columns(["the file"])
    return RowNames(command, folder, "/start/out/.elastic-mpi/running")


@pytest.mark.parametrize(
    ("word", "value", "name"),
    [
        ("{the file}", "my file", "my file"),
        ("{the file}", "--in=a --fast", "a"),
        ("--in={the file}", "my file", "my file"),
        ("--in=run={the file}/x", "1", "run=1/x"),
        ("-i{the file}", "a", "a"),
        ("@{the file}", "a", "a"),
        ("cat 'my {the file}' | wc", "file", "my file"),
        ("{the file}-{row}", "a", "a-7"),
    ],
)
def test_the_names_of_a_row(word, value, name):
    assert names_of(word).of_row(7, {"the file": value})[name].path == f"/start/{name}"


def test_what_belongs_to_an_attempt_or_a_job_is_no_name():
    assert not names_of("{dir}/{the file}", "$TMPDIR/{row}").of_row(1, {"the file": "a"})
    names = names_of("a", "/b", "../../../../c", "/dev/stdout", folder=None)
    assert sorted(each.path for each in names.common.values()) == ["/b", "/start/c"]
    assert all(map(is_job_variable, ["SLURM_JOB_ID", "TMPDIR", "PBS_JOBID", "HOSTNAME"]))
    assert not any(map(is_job_variable, ["SCALE", "PATH", "TEMPERATURE", "AIR_TEMP", "JOB_SIZE"]))


def test_the_look_at_the_start_folder_is_bounded_and_a_large_subfolder_hides_no_other(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(survey, "MAX_ENTRIES", 30)
    monkeypatch.setattr(survey, "MAX_ENTRIES_OF_A_SUBFOLDER", 10)
    for path in ("b/model.c", *(f"{folder}/{n}" for folder in "acdef" for n in range(40))):
        Path(path).parent.mkdir(exist_ok=True)
        Path(path).touch()
    out = OutFolder(tmp_path / "out")
    files = survey.Survey(names_of(folder=os.getcwd()), [], out, [], []).take("", [], []).files
    assert "b/model.c" in files and len(files) < 30


def test_a_worker_stamps_a_large_folder_for_one_row_of_a_run(tmp_path, monkeypatch):
    for number in range(watching.LARGE_FOLDER + 1):
        (tmp_path / str(number)).touch()
    scans, scan = [], stamps.scan
    monkeypatch.setattr(stamps, "scan", lambda *at, **how: scans.append(at) or scan(*at, **how))
    names = [watching.NamedPath("mesh", "{mesh}", str(tmp_path))]
    orders = watching.WatchOrders(str(tmp_path))
    seen = {tuple(watching.Watch(names, orders, set(), row).end()) for row in range(1, 9)}
    assert len(seen) == 1 and len(scans) == 2

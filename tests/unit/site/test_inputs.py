"""Stamps of files and folders, and what a command names."""

import fcntl
import os
import subprocess
import sys

import pytest

from elastic_mpi.site.inputs import commands, stamps


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("size", [1, stamps.SMALL_FILE + 1])
def test_an_edit_that_keeps_size_and_date_changes_the_stamp(tmp_path, size):
    def stamp_after_writing(text):
        (draft := tmp_path / "draft").write_text(text * size)
        os.utime(draft, (1.7e9, 1.7e9))
        while os.path.exists("data") and draft.stat().st_ctime_ns == os.stat("data").st_ctime_ns:
            os.utime(draft, (1.7e9, 1.7e9))  # The kernel's clock has ticks.
        draft.replace("data")
        return stamps.look_at("data").stamp

    assert stamp_after_writing("a") != stamp_after_writing("b")


def test_a_pipe_is_not_opened_and_a_bad_name_is_missing():
    os.mkfifo("pipe")
    found = [stamps.look_at(name).stamp for name in ("pipe", "a\0b", "x" * 5000, "pipe/below")]
    assert found == [stamps.SPECIAL, *[stamps.MISSING] * 3]


def test_a_stamp_leaves_the_locks_of_a_database_alone(tmp_path):
    def is_locked():
        code = "import fcntl; fcntl.lockf(open('db', 'r+b'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
        return subprocess.run([sys.executable, "-c", code], capture_output=True).returncode != 0

    (tmp_path / "db").write_bytes(b"\0data")
    descriptors = len(os.listdir("/proc/self/fd"))
    with open("db", "r+b") as file:
        fcntl.lockf(file, fcntl.LOCK_EX)
        assert len({stamps.look_at("db") for _ in range(3)}) == 1
        assert is_locked()
    stamps.look_at("db")
    assert (is_locked(), len(os.listdir("/proc/self/fd"))) == (False, descriptors)


def test_a_scan_follows_links_once_and_is_bounded(tmp_path, monkeypatch):
    (tmp_path / "data" / "deep").mkdir(parents=True)
    (tmp_path / "data" / "deep" / "file").touch()
    (tmp_path / "data" / "deep" / "back").symlink_to("..")
    (tmp_path / "data" / "broken").symlink_to("nowhere")
    assert stamps.scan("data", fresh=True) == stamps.scan("data", fresh=False)
    assert list(stamps.scan("data", fresh=True)) == ["deep/file"]
    monkeypatch.setattr(stamps, "MAX_FILES", 3)
    with pytest.raises(stamps.TooManyFiles):
        stamps.scan("data", fresh=False)


def test_what_a_command_and_its_scripts_name(tmp_path):
    files = {
        "run.sh": 'source "$(dirname $0)/common.sh"; python model.py "${MODE}"',
        "common.sh": "",
        "model.py": "import os, physics\nopen('my table.csv'); os.getenv('level'); x >> y > z",
        "physics.py": "import os; G = os.environ['GRAVITY']",
        "my table.csv": "",
        "unrelated.txt": "",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    named = commands.named_by(["sh", "-c", "sh run.sh --in=a.dat -o b.dat <'c d' >>e >f"])
    assert {"run.sh", "a.dat", "c d"} <= named.paths
    assert named.in_scripts == files.keys() - {"run.sh", "unrelated.txt"}
    assert {"MODE", "level", "GRAVITY"} <= named.variables
    assert (named.outputs, named.logs, named.programs) == ({"b.dat", "f"}, {"e"}, {"sh"})

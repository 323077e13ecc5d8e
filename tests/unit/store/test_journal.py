import json
import random
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from msgspec.structs import asdict

from elastic_mpi.core.pool.attempts import Verdict
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.store.journal import events as module
from elastic_mpi.store.journal.events import FILE_NAME, Journal, read_journal

SAMPLE = Path(__file__).parents[2] / "samples" / "journal-format-1.jsonl"


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def crash(journal, key, stderr=""):
    journal.record(
        "attempt", key=key, section="a", seconds=1.0, verdict=Verdict.CRASHED, stderr=stderr
    )


def test_the_file_folds_to_the_live_history_and_is_private(tmp_path):
    journal = Journal(tmp_path)
    journal.record("section", section="a", name="a", state="active", hosts={"node"})
    eventually((tmp_path / FILE_NAME).exists)
    crash(journal, "k", stderr="\x1b[31mred \udcff")
    eventually(lambda: read_journal(tmp_path / FILE_NAME).stories)
    journal.close()
    assert read_journal(tmp_path / FILE_NAME).to_dict() == journal.snapshot()
    assert journal.history.stories[0].steps[0]["stderr"] == "red \\udcff"
    assert (tmp_path / FILE_NAME).stat().st_mode & 0o077 == 0


def test_the_size_is_bounded_and_the_totals_are_not(tmp_path):
    journal = Journal(tmp_path)
    for n in range(6000):
        crash(journal, f"k{n}", stderr="x" * 50_000)
    journal.close()
    assert (tmp_path / FILE_NAME).stat().st_size < 3_000_000
    assert read_journal(tmp_path / FILE_NAME).totals.attempts == {"crashed": 6000}


WRITER = """
import itertools, pathlib, sys
from elastic_mpi.store.journal import events as journal
journal.EVENT_BYTES, journal.FLUSH_EVERY = 100_000, 0.001
log = journal.Journal(pathlib.Path(sys.argv[1]))
for n in range(1, 10**6):
    log.record("attempt", key=str(n % 50), section="a", seconds=1.0, verdict="lost", cause=str(n))
"""


@pytest.mark.parametrize("seed", range(4))
def test_a_kill_leaves_a_whole_prefix_of_the_events(tmp_path, seed):
    with subprocess.Popen([sys.executable, "-c", WRITER, tmp_path]) as writer:
        try:
            path = tmp_path / FILE_NAME
            eventually(lambda: path.exists() and read_journal(path).interrupted > 500)
            time.sleep(random.Random(seed).uniform(0, 0.2))
        finally:
            writer.kill()
    history = read_journal(path)
    assert history.totals.damaged_records == 0
    assert history.interrupted == int(history.stories[-1].steps[-1]["cause"])


def test_the_stored_sample_of_format_1_opens():
    history = read_journal(SAMPLE)
    assert history.totals.damaged_records == 0
    assert history.section_counts == {"cancelled": 1, "left": 1}
    assert asdict(history.compute) == {"useful": 90.0, "repeated": 0, "lost": 8.0, "failed": 2.0}
    assert {story.key: story.outcome for story in history.stories} == {
        "simulate-7": "failed",
        "simulate-3": "finished",
    }
    assert (history.jobs["t2"].job, history.pool.reason) == ("4712", "stopped")


def test_a_journal_cut_anywhere_opens(tmp_path):
    data, path = SAMPLE.read_bytes(), tmp_path / FILE_NAME
    useful = []
    for length in range(0, len(data), 7):
        path.write_bytes(data[:length])
        useful.append(read_journal(path).compute.useful)
    assert useful == sorted(useful)
    assert useful[-1] == 90.0


def test_damage_in_the_middle_costs_one_record(tmp_path):
    lines = SAMPLE.read_bytes().splitlines(keepends=True)
    lines[3:3] = [b"\0\xff garbage\n", b'{"t": 1, "kind": "from-a-later-release"}\n']
    (tmp_path / FILE_NAME).write_bytes(b"".join(lines))
    history = read_journal(tmp_path / FILE_NAME)
    assert (history.totals.damaged_records, history.pool.reason) == (1, "stopped")


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / FILE_NAME).write_text(json.dumps({"format": 2}) + "\n")
    with pytest.raises(ElasticMPIError, match=r"format 2.*Upgrade"):
        read_journal(tmp_path / FILE_NAME)


def test_a_failing_disk_warns_once_and_catches_up_later(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(module, "RETRY_EVERY", 0.01)
    run = tmp_path / "missing" / "run"
    journal = Journal(run)
    crash(journal, "k")
    eventually(lambda: caplog.messages)
    run.parent.mkdir()
    eventually((run / FILE_NAME).exists)
    journal.close()
    assert len(caplog.messages) == 1
    assert read_journal(run / FILE_NAME).totals.attempts == {"crashed": 1}


def test_a_hung_disk_holds_up_neither_events_nor_the_end(tmp_path, monkeypatch, caplog):
    answer = threading.Event()
    monkeypatch.setattr(module, "replace_bytes", lambda *args, **kwargs: answer.wait(60))
    monkeypatch.setattr(module, "CLOSE_TIMEOUT", 0.05)
    journal = Journal(tmp_path)
    crash(journal, "k")
    journal.close()
    assert "the disk does not answer" in caplog.text
    answer.set()
    journal.close()


def test_a_malformed_event_is_reported_not_raised(internal_errors):
    Journal(None).record("attempt", key="k")
    assert "malformed 'attempt' event" in internal_errors.expected()[0]


def test_old_journals_go_and_kept_results_stay(tmp_path):
    for n in range(module.JOURNALS_KEPT + 2):
        run = tmp_path / f"{n:03}"
        run.mkdir()
        if n == 0:
            (run / "results").touch()
        Journal(run).close()
    assert len(list(tmp_path.glob(f"*/{FILE_NAME}"))) == module.JOURNALS_KEPT
    assert [path.name for path in (tmp_path / "000").iterdir()] == ["results"]
    assert not (tmp_path / "001").exists()

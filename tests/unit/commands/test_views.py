"""Tests status, explain, report and read_history on journals that are written here."""

import json
import os
import pty
import re
import shutil
import subprocess
import time
from html.parser import HTMLParser
from pathlib import Path

import pytest
from harness.pool import ELASTIC_MPI

import elastic_mpi
from elastic_mpi.cli.main import run
from elastic_mpi.core.history import fold
from elastic_mpi.core.progress.present import TaskList
from elastic_mpi.store.journal.events import JOURNALS_KEPT, Journal
from elastic_mpi.views import model

TESTS = Path(__file__).parents[2]
START = 1_790_000_000.0
NASTY = "<script>alert(1)</script>\"'&[bold red]x[/]\x1b[2J\x1b]0;title\x07\u202e$(id)é"


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def cli(capsys):
    def cli(*arguments, code=0):
        assert run(list(arguments)) == code
        captured = capsys.readouterr()
        return captured.err if code else captured.out

    return cli


def new_journal():
    runs = Path("scheduler.json.state/runs")
    run = runs / f"{len(list(runs.glob('*'))) + 1:06}-run"
    run.mkdir(parents=True)
    return run / "journal.jsonl"


@pytest.fixture
def sample():
    shutil.copy(TESTS / "samples" / "journal-format-1.jsonl", new_journal())


def write(*events, ended=True, start=START):
    """Write a journal with one event a second, unless an event gives its own time."""
    events = [{"kind": "pool-started", "host": "head"}, *events]
    events += [{"kind": "pool-ended", "reason": "stopped"}] * ended
    dated = [{**event, "t": start + event.get("t", second)} for second, event in enumerate(events)]
    new_journal().write_text("".join(json.dumps(line) + "\n" for line in [{"format": 1}, *dated]))


def section(name, state, **fields):
    shape = {"size": 2, "workers": 2, "threads": 2}
    return {"kind": "section", "section": name, "name": name, "state": state} | shape | fields


def job(number, state, reason):
    return {
        "kind": "job",
        "ticket": f"t{number}",
        "job": str(number),
        "state": state,
        "reason": reason,
    }


def attempt(key, name, verdict, **fields):
    place = {"section": name, "rank": 0, "host": "node", "seconds": 1.0, "cause": "why"}
    return {"kind": "attempt", "key": key, "verdict": verdict} | place | fields


def write_nasty():
    texts = dict.fromkeys(("cause", "stack", "stderr", "log", "host", "job"), NASTY)
    write(
        section(NASTY, "active", hosts=[NASTY], job=NASTY, log=NASTY),
        attempt(f"key{NASTY}", NASTY, "crashed", **texts),
        {"kind": "task-failed", "key": f"key{NASTY}", "call": NASTY, "error": NASTY, "text": NASTY},
        section(NASTY, "failed", reason=NASTY),
        job(1, "pending", NASTY),
        {"kind": "fleet", "minimum": 1, "maximum": 1, "wanted": 1, "paused": NASTY},
        {"kind": "note", "level": "warning", "text": NASTY},
    )


def on_terminal(*arguments, **env):
    ours, theirs = pty.openpty()
    environ = {
        **os.environ,
        "TERM": "xterm",
        "COLUMNS": "100",
        "LINES": "24",
        "NO_COLOR": "",
        **env,
    }
    with subprocess.Popen([ELASTIC_MPI, *arguments], stdout=theirs, env=environ) as process:
        os.close(theirs)
        chunks = []
        # Reading a terminal raises at its end.
        with open(ours, "rb", buffering=0) as screen, pytest.raises(OSError):
            while True:
                chunks.append(screen.read(65536))
    assert process.returncode == 0
    return b"".join(chunks).decode()


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_status_shows_sections_totals_and_the_cost_of_churn(sample, cli):
    lines = [" ".join(line.split()) for line in cli("status").splitlines()]
    assert lines[0].startswith("Pool ended at ") and lines[0].endswith("after 1m11s: stopped")
    assert "scavenger cancelled - 4711 33s - 5 8s preempted" in lines
    assert "Kept 9 results, 4.1 kB of 2 GB" in lines
    assert "Churn 8s of compute lost in 1 interrupted attempt; goodput 90.0%" in lines


def test_the_json_form_is_the_one_that_was_released(sample, cli):
    def assert_contains(found, released):
        if isinstance(released, dict):
            for name in released:
                assert_contains(found[name], released[name])
        elif isinstance(released, list):
            for pair in zip(found, released, strict=True):
                assert_contains(*pair)
        else:
            assert found == released

    history = elastic_mpi.read_history()
    released = json.loads((TESTS / "samples" / "history-format-1.json").read_text())
    assert_contains(history, released)
    del history["stories"]
    for entry in history["sections"]:
        del entry["changes"], entry["usage"]
    assert json.loads(cli("status", "--json")) == history


def test_each_struct_of_the_json_explains_its_fields():
    structs = [cls for cls in vars(model).values() if getattr(cls, "__struct_fields__", ())]
    for struct in [*structs, TaskList]:
        names = {*struct.__struct_fields__, *(model.STATES if struct is model.Section else ())}
        assert {name for name in names if f"`{name}`" not in struct.__doc__} == set(), struct


def test_five_hundred_sections_fit_a_screen_and_hide_no_failure(cli):
    write(
        section("broken", "failed", reason="No module named 'solver'"),
        *(section(f"s{n}", "active" if n % 2 else "cancelled") for n in range(399)),
        *(job(n, "pending", "Priority" if n % 10 else f"Reason{n}") for n in range(100)),
    )
    screen = on_terminal("status", NO_COLOR="1")
    assert len(screen.splitlines()) < 24
    assert "No module named 'solver'" in screen
    assert "100 pending, 199 active, 200 cancelled, 1 failed; 398 workers" in screen
    assert re.search(r"90 jobs for \S+ \(1, 2, 3, 4, \.\.\.\): Priority", screen)
    assert "8 jobs for other reasons" in screen
    assert len(re.findall(r"^(s\d+|job \d+|broken) ", cli("status", "--all"), re.M)) == 500


def test_a_job_is_listed_until_a_section_stands_for_it_and_again_when_requeued():
    def listed(*events):
        write(job(7, "pending", "Priority"), *events)
        return [(s["name"], s["state"]) for s in elastic_mpi.read_history()["sections"]]

    joined = section("a", "active", ticket="t7")
    requeued = [job(7, "active", None), section("a", "cancelled"), job(7, "pending", "BeginTime")]
    assert listed() == [("job 7", "pending")]
    assert listed(joined) == [("a", "active")]
    assert listed(joined, *requeued) == [("a", "cancelled"), ("job 7", "pending")]


def test_a_journal_that_just_stops_is_a_crash_once_it_is_stale():
    write(section("a", "active"), ended=False)
    write(section("b", "active"), ended=False, start=time.time() - 5)
    assert elastic_mpi.read_history()["pool"]["state"] == "unreachable"
    earlier = elastic_mpi.read_history(previous=1)
    assert (earlier["pool"]["state"], earlier["sections"][0]["name"]) == ("crashed", "a")


def test_explain_lists_failures_and_tells_stories_in_order(sample, cli):
    assert re.search(r"simulate-7 +simulate\(7\) +KilledWorker: SIGSEGV", cli("explain"))
    assert "2 tasks match" in cli("explain", "simu")
    task = (
        "was cancelled after 8s: preempted",
        "verdict: cancelled (free)",
        "moved",
        "finished after",
    )
    assert re.search(".*".join(map(re.escape, task)), cli("explain", "simulate-3"), re.S)
    crash = cli("explain", "simulate(7")
    assert "line 9 in simulate" in crash and "mesh is degenerate" in crash
    story = "pending: Priority.*active.*cancelled: preempted.*task simulate-3 was cancelled"
    assert re.search(story, cli("explain", "4711"), re.S)


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["explain", "nothing"], "'elastic-mpi explain' lists what failed"),
        (["status", "--scheduler-file", "other.json"], "other.json.state holds no journal"),
        (["status", "--previous", "1"], "holds the journals of 1 run"),
        (["status", "--previous", "-1"], "--previous '-1'"),
        (["report", "-o", "missing/page.html"], "Give --output a file name"),
    ],
)
def test_bad_input_gets_one_line_with_the_fix(sample, cli, arguments, advice):
    (message,) = cli(*arguments, code=2).splitlines()
    assert advice in message


@pytest.mark.parametrize(
    "arguments", [["status"], ["explain"], ["explain", "key"], ["explain", NASTY]]
)
def test_users_text_stays_text_in_the_terminal(cli, arguments):
    write_nasty()
    output = cli(*arguments)
    assert "[bold red]x[/]$(id)é" in output
    assert all(line.isprintable() for line in output.split("\n"))


def test_colour_is_only_for_terminals_that_want_it(sample):
    assert "\x1b[33mcancelled" in on_terminal("status")
    assert "\x1b" not in on_terminal("status", NO_COLOR="1")
    assert "scavenger#2" in on_terminal("status", "--watch")
    forced = {**os.environ, "FORCE_COLOR": "1"}
    assert b"\x1b" not in subprocess.check_output([ELASTIC_MPI, "status"], env=forced)


def test_an_ascii_locale_does_not_break_the_output():
    write_nasty()
    ascii_only = {**os.environ, "PYTHONIOENCODING": "ascii"}
    assert rb"$(id)\xe9" in subprocess.check_output([ELASTIC_MPI, "explain"], env=ascii_only)


def test_the_report_escapes_users_text_and_fetches_nothing(cli):
    write_nasty()
    html = cli("report", "-o", "-")
    page = Page(html)
    assert "<script>alert(1)</script>" in page.text
    assert not {tag for tag, _ in page.tags} & {"script", "link", "img", "iframe", "a"}
    used = {name for _, attributes in page.tags for name in attributes}
    drawing = {"class", "style", "title", "d", "viewbox", "preserveaspectratio", "aria-hidden"}
    assert used <= drawing | {"lang", "charset", "name", "content", "http-equiv"}
    assert not re.search(r"url\(|@import|https?:", html)


def test_a_report_replaces_the_last_one_whole_and_stays_private(sample, cli):
    page = Path("page.html")
    page.write_text("the last one")
    page.chmod(0o600)
    with page.open() as reader:
        cli("report", "-o", "page.html")
        assert reader.read() == "the last one"
    assert page.read_text().endswith("</html>")
    assert page.stat().st_mode & 0o777 == 0o600


def test_a_lane_shows_useful_lost_and_idle_time_where_they_were(cli):
    write(
        section("a", "active", t=10),
        {"kind": "work", "t": 30, "since": START + 10, "sections": {"a": [1, 20.0]}},
        attempt("x", "a", "lost", t=40, seconds=10.0),
        section("a", "lost", t=40),
        {"kind": "pool-ended", "t": 50},
        ended=False,
    )
    cli("report")
    page = Page(Path("elastic-mpi-report.html").read_text())
    # The whole pool's chart comes first, and the lane's paths replace its paths here.
    paths = {found["class"]: found["d"] for tag, found in page.tags if tag == "path"}
    assert paths == {
        "idle": "M20 100H20V0H80V100Z",
        "lost": "M20 100H20V50H80V100Z",
        "useful": "M20 100H20V50H60V100H80V100Z",
    }
    marks = {
        found["class"]: found["style"]
        for _, found in page.tags
        if "title" in found and "style" in found
    }
    assert marks == {"mark joined": "left:20.0%", "mark end lost": "left:80.0%"}
    assert "66.7%" in page.text


def write_repeats():
    """Write 80 thread-seconds: 20 useful, 10 repeated, and an attempt that saved 15 of its 20."""
    work = {"kind": "work", "sections": {}}
    write(
        section("a", "active", t=10),
        work | {"t": 30, "since": START + 10, "sections": {"a": [4, 20.0]}},
        work | {"t": 40, "since": START + 30, "repeated": {"a": [2, 10.0]}},
        {"kind": "totals", "t": 40, "tasks": {"finished": 4, "repeated": 2}},
        attempt("train", "a", "lost", t=50, seconds=20.0, saved=15.0),
        section("a", "lost", t=50),
        {"kind": "pool-ended", "t": 50},
        ended=False,
    )


def test_repeated_and_saved_work_are_in_the_data():
    write_repeats()
    history = elastic_mpi.read_history()
    (only,) = history["sections"]
    compute = {"useful": 35, "repeated": 10, "lost": 5, "failed": 0, "idle": 30, "goodput": 0.7}
    assert history["compute"] == only["compute"] == compute
    assert history["tasks"]["repeated"] == only["tasks_repeated"] == 2
    assert sum(only["usage"]["repeated"]) == 10
    assert history["stories"][0]["steps"][0]["saved"] == 15


def test_repeated_and_saved_work_are_in_status_and_explain(cli):
    write_repeats()
    status = " ".join(cli("status").split())
    assert "DONE LOST REPEATED WHY a lost - - 40s - 4 5s 10s" in status
    assert "4 finished, 2 repeated, 0 running" in status
    assert "1 interrupted attempt; 10s of compute repeated in 2 attempts; goodput 70.0%" in status
    assert "a checkpoint saved the first 15s, so only 5s was wasted" in cli("explain", "train")
    story = cli("explain", "a")
    assert "4 done, 2 repeated" in story and "35s useful, 10s repeated, 5s lost" in story


def test_repeated_and_saved_work_are_in_the_report(cli):
    write_repeats()
    page = Page(cli("report", "-o", "-"))
    paths = {found["class"]: found["d"] for tag, found in page.tags if tag == "path"}
    assert paths["useful"] == "M20 100H20V50H90V100H100V100Z"
    assert paths["repeated"] == "M20 100H20V50H60V0H80V50H90V100H100V100Z"
    assert "Repeated10sfor 2 lost results" in page.text
    # The figures appear for the pool and for its section.
    assert " ".join(page.text.split()).count("4 35s 10s 5s 30s") == 2


def test_a_pool_in_which_nothing_happened_can_be_shown(cli):
    write(ended=False)
    assert "none yet" in cli("status")
    assert "No task or section has failed." in cli("explain")
    assert "No task or section has failed." in cli("report", "-o", "-")


HOUR = 3600


def billed(name, job, start, end, **fields):
    """Make the events of a section in a job of 8 cores, which began an hour before the journal."""
    job = {"allocation": job, "cores": 8, "allocated_at": START - HOUR, **fields}
    return section(name, "active", t=start, **job), section(name, "left", t=end, **job)


def core_hours(**options):
    return elastic_mpi.read_history(**options)["core_hours"]


def test_a_job_is_billed_from_its_start_for_all_its_cores_and_once(cli):
    joined, left = billed("a", "7/0", 1, HOUR, cores_per_thread=4)
    write(
        joined,
        {"kind": "work", "t": HOUR, "since": START, "sections": {"a": [1, HOUR]}},
        attempt("x", "a", "cancelled", seconds=HOUR / 2, t=HOUR),
        attempt("y", "a", "raised", seconds=HOUR / 4, t=HOUR),
        left,
        *billed("b", "7/0", HOUR, 2 * HOUR),
        *billed("requeued", "7/1", 3 * HOUR, 4 * HOUR, allocated_at=START + 3 * HOUR),
    )
    assert core_hours() == {"runs": 1, "allocated": 32, "used": 4, "lost": 2, "failed": 1}
    assert "32 core-hours allocated, 4 used, 2 lost, 1 in failed attempts" in cli("status")


def test_sections_that_the_journal_forgets_stay_on_the_bill(monkeypatch):
    write(*(event for n in range(9) for event in billed(f"s{n}", f"{n // 2}/0", 0, 0)))
    before = core_hours()
    monkeypatch.setattr(fold, "MAX_ENDED", 2)
    assert elastic_mpi.read_history()["omitted"]["sections"] == 7
    assert core_hours() == before and before["allocated"] == 5 * 8


def test_all_runs_add_up_and_a_job_that_outlives_a_coordinator_counts_once(sample, cli):
    released = core_hours()
    assert released["allocated"] > released["used"] > released["lost"] > 0
    write(*billed("a", "7/0", 0, HOUR))
    write(*billed("a", "7/0", 0, HOUR), start=START + HOUR)
    expected = released | {"runs": 3, "allocated": released["allocated"] + 24}
    assert core_hours(all_runs=True) == pytest.approx(expected)
    assert core_hours(all_runs=True, previous=2) == pytest.approx(expected)
    assert json.loads(cli("status", "--json", "--all-runs"))["core_hours"]["runs"] == 3
    assert re.search(r"Cost +24 core-hours allocated.* 3 runs", cli("status", "--all-runs"))
    assert "3 runs" in Page(cli("report", "--all-runs", "-o", "-")).text


def test_runs_whose_journals_were_removed_stay_on_the_bill(cli):
    runs = JOURNALS_KEPT + 5
    for number in range(runs):
        write(*billed("steady", "1/0", 0, number * HOUR), *billed("own", f"{number + 2}/0", 0, 0))
    Journal(new_journal().parent).close()
    assert len(list(Path().glob("*/runs/*/journal.jsonl"))) == JOURNALS_KEPT
    found = core_hours(all_runs=True)
    assert (found["runs"], found["allocated"]) == (runs + 1, 2 * 8 * runs)

    Path("scheduler.json.state/runs/earlier-runs.json").write_text("{")
    assert "Delete it to count without the oldest runs" in cli("status", "--all-runs", code=2)

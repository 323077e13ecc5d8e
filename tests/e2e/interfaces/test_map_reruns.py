"""Tests which rows `elastic-mpi map` runs again after each kind of change.

The sweeps of a test share a pool. To save the start of an interpreter for each, the command is
called as a function.
"""

import contextlib
import io
import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pytest
from harness.pool import ELASTIC_MPI
from harness.waiting import wait_until

from elastic_mpi.cli.main import run
from elastic_mpi.site.inputs import stamps

SAMPLES = Path(__file__).parents[2] / "samples"
STOPS = "stops with 2"
FILES = {
    "rows.csv": "n\na\nb\n",
    "a.txt": "A\n",
    "b.txt": "B\n",
    "params": "1\n",
    "notes.md": "notes\n",
    "old.log": "begun\n",
    "in.cfg": 'input = "{n}.txt"\nparameters = params\nrestart = restart.dat\n',
    "data/x": "x\n",
    "cases/a/mesh": "a\n",
    "cases/b/mesh": "b\n",
    "src/deep/physics.dat": "9.81\n",
    "model.sh": 'echo "$1 $SCALE $SLURM_JOB_ID $TMPDIR"\n',
    "writer.sh": 'date +%N > "$1"\n',
    "appender.sh": 'date +%N >> "$1"\n',
    "waiter.sh": "test $1 = a || { touch began; until test -e go; do sleep 0.02; done; }\n",
    ".git/index": "1",
    "__pycache__/m.pyc": "1",
}


class Sweeps:
    def __init__(self, pool):
        self._folder = pool.folder
        self._flags = ["rows.csv", "--scheduler-file", str(pool.scheduler_file)]
        self.said = ""

    def afresh(self):
        """Go to a new start folder, which is alone in its parent."""
        os.chdir(tempfile.mkdtemp(dir=tempfile.mkdtemp(dir=self._folder)))
        for name, text in FILES.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(text)

    def argv(self, command, *flags):
        words = command if isinstance(command, list) else command.split()
        return ["map", *self._flags, *flags, *([] if "--" in words else ["--"]), *words]

    def __call__(self, command, *flags):
        """Run the sweep, and return the values of the rows that have run, or `STOPS`."""
        before = snapshot("results")
        with contextlib.redirect_stderr(io.StringIO()) as stderr:
            code = run(self.argv(command, *flags))
        self.said = stderr.getvalue()
        if code == 2:
            assert "--keep-finished" in self.said and "--redo" in self.said, self.said
            assert snapshot("results") == before
            return STOPS
        assert code == 0, self.said
        values = Path("rows.csv").read_text().split()[1:]
        old = {None, *before.values()}
        now = snapshot("results")
        return "".join(n for at, n in enumerate(values, 1) if now.get(f"{at}/stdout") not in old)


def snapshot(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(f.relative_to(folder)): (f.stat().st_ino, f.stat().st_mtime_ns) for f in files}


def shell(script):
    subprocess.run(["sh", "-ec", script], check=True)


def sh(script):
    return ["sh", "-c", script]


@pytest.fixture
def sweep(pool, monkeypatch):
    pool.coordinator()
    pool.section("a", 1)
    monkeypatch.chdir(pool.folder)
    monkeypatch.setenv("SCALE", "a-secret-value")
    sweeps = Sweeps(pool)
    sweeps.afresh()
    return sweeps


class Case(NamedTuple):
    command: str | list[str]
    change: str
    expected: str
    setup: str = ":"


TEMPLATE = "--template in.cfg -- cat {dir}/in.cfg"
INTO_FOLDER = [*sh('date +%N > "$0/$1.res"'), "out", "{n}"]
MATRIX = {
    "nothing": Case("cat {n}.txt params", ":", ""),
    "a row's input": Case("cat {n}.txt", "echo 2 > a.txt", "a"),
    "the same with its date kept": Case(
        "wc {n}.txt",
        "touch -r a.txt t; echo 1 | dd of=a.txt conv=notrunc; touch -r t a.txt",
        "a",
        "truncate -s 1M a.txt",
    ),
    "an input saved again": Case("cat {n}.txt", "echo A > a.txt", ""),
    "a common input": Case("cat {n}.txt params", "echo 2 > params", "ab"),
    "after an equals sign": Case("echo --in={n}.txt", "echo 2 > b.txt", "b"),
    "inside sh -c": Case(sh("cat <{n}.txt|wc"), "echo 2 > b.txt", "b"),
    "behind a variable": Case(sh("echo $SCALE/{n}"), "mkdir $SCALE; echo > $SCALE/a", "a"),
    "a pattern": Case(sh("cat data/* {n}.txt"), "echo > data/y", "ab"),
    "a deleted input": Case("echo {n}.txt", "rm a.txt", "a"),
    "a missing file appears": Case("echo {n}.opt", "echo > b.opt", "b"),
    "a moved link": Case("cat link", "ln -sf b.txt link", "ab", "ln -s a.txt link"),
    "a link's target": Case("echo {n}.lnk", "echo 2 > params", "a", "ln -s params a.lnk"),
    "a moved link to a folder": Case("ls link", "ln -sfn src link", "ab", "ln -s data link"),
    "a new file in a common folder": Case("ls data", "echo > data/y", "ab"),
    "an edit in a common folder": Case("ls data", "echo 2 > data/x", "ab"),
    "a new file in a row's folder": Case("ls cases/{n}", "echo > cases/b/new", "b"),
    "an edit in a row's folder": Case("ls cases/{n}", "echo 2 > cases/a/mesh", "a"),
    "a template's input": Case(TEMPLATE, "echo 2 > a.txt", "a"),
    "a template's common input": Case(TEMPLATE, "echo 2 > params", "ab"),
    "a template's missing input": Case(TEMPLATE, "echo > restart.dat", "ab"),
    "a name from the row's folder": Case("--in-row-dir -- echo {n}.txt", ":", ""),
    "the script": Case("sh model.sh {n}", "echo '#' >> model.sh", "ab"),
    "outputs": Case("sh writer.sh {n}.res", ":", ""),
    "a deleted output": Case("sh writer.sh {n}.res", "rm a.res", "a"),
    "an edited output": Case("sh writer.sh {n}.res", "echo > b.res", "b"),
    "an output that is replaced": Case("sh writer.sh {n}.res {n}.txt", "echo > a.txt", "a"),
    "inputs that the rows use up": Case("gzip {n}.txt", ":", ""),
    "a template's output folder": Case(
        "--template in.cfg -- sh model.sh {n}", ":", "",
        "echo folder = new >> in.cfg; echo 'mkdir -p new; date > new/$1' > model.sh",
    ),
    "an example in a script": Case(
        "sh model.sh {n} data", "echo 2 > data/x", "ab", "echo '# >>> data' > model.sh"
    ),
    "a log that a script names": Case(
        "sh model.sh {n}", "rm old.log", "", "echo 'date | tee -a old.log' > model.sh"
    ),
    "outputs that were there": Case(sh("date +%N > {n}.txt"), ":", ""),
    "an output in a named folder": Case(sh("mkdir -p o; date +%N > o/{n}"), "rm o/a", "a"),
    "an output folder": Case(INTO_FOLDER, "echo > out/plot.png", "", "mkdir out"),
    "an emptied output folder": Case(INTO_FOLDER, "rm out/*", "ab", "mkdir out"),
    "outputs beside the inputs": Case(INTO_FOLDER, "echo 2 > out/x", "ab", "mv data out"),
    "outputs in a row's folder": Case(
        [*sh('date +%N > "$0/res"'), "cases/{n}"], "echo 2 > cases/a/mesh", "a"
    ),
    "a shared log": Case(sh("echo {n} >> params"), "echo c >> params", ""),
    "a log by its name": Case("sh appender.sh old.log {n}", "rm old.log", ""),
    "a new shared file": Case("sh appender.sh progress {n}", "echo c >> rows.csv", "c"),
    "a deleted shared file": Case("sh appender.sh progress {n}", "rm progress", "ab"),
    "wide folders": Case("echo {n} . / .. /tmp results /dev/null", "echo > new", ""),
    "a file in the start folder": Case("echo {n}", "echo 2 > params", STOPS),
    "a file below it": Case("echo {n} .", "echo 2 > src/deep/physics.dat", STOPS),
    "a deleted file": Case("echo {n}", "rm notes.md", STOPS),
    "a file that a script names": Case(
        "sh model.sh {n}", "echo 2 > .hidden/x", STOPS,
        "mkdir .hidden; echo > .hidden/x; echo cat .hidden/x > model.sh",
    ),
    "what is no input": Case(
        "echo {n}", "for f in slurm-7.out new old.log .git/index */m.pyc; do echo 2 > $f; done", ""
    ),
    "unnamed outputs": Case(sh("date +%N > $(echo {n})x"), "rm ax; echo > bx", ""),
    "the table": Case("echo {n}", "printf 'n\\nc\\nb\\na\\n' > rows.csv", "c"),
    "a row and its input removed": Case("cat {n}.txt", "rm a.txt; sed -i 2d rows.csv", ""),
    "a name that is not UTF-8": Case(
        "ls data", "echo 2 > data/$(printf '\\377')", "ab", "echo > data/$(printf '\\377')"
    ),
}  # fmt: skip


# The words after `sh waiter.sh {n}`, the file that changes while row b runs, and what follows.
EDITS_MEANWHILE = [
    ("{n}.txt", "b.txt", "b"),
    ("params", "params", "ab"),
    ("override", "override", "ab"),
    ("data", "data/x", "ab"),
    ("data", "data/new", "ab"),
    ("cases/{n}", "cases/b/new", "b"),
    ("", "params", STOPS),
]


def wait_for_row_b():
    wait_until(lambda: Path("began").exists() and Path("results/1").exists(), "both rows")


def try_change(sweep, case):
    sweep.afresh()
    shell(case.setup)
    assert sweep(case.command) == "ab", case
    assert "while the rows ran" not in sweep.said, (case, sweep.said)
    shell(case.change)
    return sweep(case.command), sweep(case.command)


def try_edit_meanwhile(sweep, case):
    words, edited, _ = case

    def edit():
        wait_for_row_b()
        shell(f"echo 2 >> {edited}; touch go")

    sweep.afresh()
    with ThreadPoolExecutor() as threads:
        editing = threads.submit(edit)
        sweep(f"sh waiter.sh {{n}} {words}")
        editing.result()
    assert f"Changed while the rows ran: {edited.removesuffix('/new')}" in sweep.said, case
    return sweep(f"sh waiter.sh {{n}} {words}"), sweep(f"sh waiter.sh {{n}} {words}")


def test_each_change_has_its_outcome_and_the_run_after_that_has_nothing_to_do(sweep, pool):
    pool.section("b", 1, "--nthreads", "4")
    # A sweep spends most of its time waiting for the pool, so several go on at once.
    with ProcessPoolExecutor(4, multiprocessing.get_context("spawn")) as processes:
        after = processes.map(partial(try_change, sweep), MATRIX.values())
        meanwhile = processes.map(partial(try_edit_meanwhile, sweep), EDITS_MEANWHILE)
        found = dict(zip([*MATRIX, *EDITS_MEANWHILE], [*after, *meanwhile], strict=True))
    expected = {name: case.expected for name, case in MATRIX.items()}
    expected |= {case: case[2] for case in EDITS_MEANWHILE}
    assert found == {name: (ran, STOPS if ran == STOPS else "") for name, ran in expected.items()}


def test_it_says_why_rows_run_again_and_a_dry_run_says_the_same(sweep):
    sweep("cat {n}.txt")
    shell("echo 2 > a.txt")
    for flags, ran in (["--dry-run"], ""), ([], "a"):
        assert sweep("cat {n}.txt", *flags) == ran
        assert "1 to run (1 with a changed file)" in sweep.said and "Changed: a.txt." in sweep.said
    shell("echo A > a.txt")
    assert sweep("cat {n}.txt") == "" and Path("results/1/stdout").read_text() == "A\n"


@pytest.mark.parametrize(("flag", "ran"), [("--keep-finished", "a"), ("--redo", "ab")])
def test_either_flag_settles_a_doubt(sweep, monkeypatch, flag, ran):
    command = "sh model.sh {n}.txt"
    sweep(command)
    monkeypatch.setenv("SLURM_JOB_ID", "17")
    monkeypatch.setenv("TMPDIR", "/var/tmp")
    assert sweep(command) == ""
    monkeypatch.setenv("SCALE", "2")
    shell("echo 2 > params; echo 2 > a.txt")
    for flags in ([], ["--dry-run"]):
        assert sweep(command, *flags) == STOPS
        assert ": params\n" in sweep.said and ": SCALE\n" in sweep.said
    assert [sweep(command, flag, "--dry-run"), sweep(command)] == ["", STOPS]
    assert [sweep(command, flag), sweep(command)] == [ran, ""]


def test_no_value_of_a_variable_is_stored(sweep):
    shell("mkdir $SCALE; echo > $SCALE/a")
    sweep(sh("test -n $SCALE/{n}"))
    journal = Path("results/.elastic-mpi/journal-1.jsonl").read_text()
    baselines = json.loads(Path("results/.elastic-mpi/inputs-1.json").read_text())["baselines"]
    [variables] = [each["seen"]["variables"] for each in baselines.values()]
    assert "SCALE" in variables and "secret" not in f"{journal}{variables}"


def test_rows_can_be_kept_after_an_edit_of_a_comment(sweep):
    for command in ("sh model.sh {n}", "./model.sh {n}", sh("sh model.sh {n}")):
        sweep.afresh()
        shell("sed -i '1i#!/bin/sh' model.sh; chmod +x model.sh")
        sweep(command)
        shell("echo '# more' >> model.sh; printf 'n\\nb\\nc\\na\\n' > rows.csv")
        assert [sweep(command, "--keep-finished"), sweep(command)] == ["c", ""], command


def test_results_that_were_put_aside_do_not_come_back_after_other_changes(sweep):
    sweep("sh model.sh {n}")
    shell("cp model.sh saved; echo '#' >> model.sh; echo 2 > params")
    assert sweep("sh model.sh {n}") == "ab"
    shell("cp saved model.sh")
    assert sweep("sh model.sh {n}") == "ab"


def test_mending_the_input_of_a_failed_row_raises_no_doubt(sweep):
    assert run(sweep.argv("grep A {n}.txt")) == 1
    shell("echo A > b.txt")
    assert sweep("grep A {n}.txt") == "b"


def test_after_a_kill_outputs_are_no_change_but_an_edit_is(sweep, pool):
    shell("mkdir out")
    script = 'date +%N | tee "$0/$1.res" | tee -a "$2" > "$1.unnamed"; sh waiter.sh "$1"'
    command = [*sh(script), "out", "{n}", "progress"]
    killed = pool.processes.start("map", [ELASTIC_MPI, *sweep.argv(command)], cwd=Path.cwd())
    wait_for_row_b()
    killed.signal(signal.SIGKILL)
    killed.wait()
    assert sweep(command, "--dry-run") == "" and "1 done already" in sweep.said
    shell("echo 2 > params")
    assert sweep(command) == STOPS
    Path("go").touch()


def test_a_file_that_changes_whenever_its_row_runs_is_asked_about_once(sweep):
    shell("sed -i 3d rows.csv")
    command = "sh writer.sh {n}.txt"
    assert [sweep(command) for _ in range(3)] == ["a", "a", STOPS]
    assert sweep(command, "--keep-finished") == ""
    assert [sweep(command, "--redo"), sweep(command)] == ["a", ""]


def test_outputs_that_were_there_before_are_known_after_one_rerun(sweep):
    for command in ("sh writer.sh {n}.txt", "sh appender.sh params {n}"):
        sweep.afresh()
        assert [sweep(command) for _ in range(3)] == ["ab", "ab", ""], command


def test_an_old_file_that_the_program_rewrites_by_itself_is_asked_about_once(sweep):
    command = sh("date +%N | tee $(echo par)ams {dir}/{n}")
    assert [sweep(command), sweep(command)] == ["ab", STOPS]
    assert [sweep(command, "--redo"), sweep(command)] == ["ab", ""]


def test_a_folder_with_too_many_files_is_asked_about_once(sweep, monkeypatch):
    monkeypatch.setattr(stamps, "MAX_FILES", 3)
    assert [sweep("ls cases"), sweep("ls cases")] == ["ab", STOPS]
    assert [sweep("ls cases", "--keep-finished"), sweep("ls cases")] == ["", ""]
    assert "Not compared, as they have too many files: cases." in sweep.said


@pytest.mark.parametrize(("change", "printed"), [(":", "A\n"), ("echo 2 > a.txt", "2\n")])
def test_a_checkpoint_is_used_only_with_the_inputs_that_it_came_from(sweep, change, printed):
    script = "test -e $0/saved || { cp $1 $0/saved; echo fresh >&2; }; cat $0/saved; test -e mended"
    command = [*sh(script), "{checkpoints}", "{n}.txt"]
    assert run(sweep.argv(command)) == 1
    shell(f"touch mended; {change}")
    assert [sweep(command), sweep(command)] == ["ab", ""]
    assert Path("results/1/stdout").read_text() == printed
    assert Path("results/2/stderr").read_text() == ""


def test_rows_without_stamps_are_reused_and_compared_from_then_on(sweep):
    """Release de4d360 has made the sample with this command."""
    shutil.copytree(SAMPLES / "sweep-de4d360", ".", dirs_exist_ok=True)
    Path("model").chmod(0o755)
    command = "--template in.cfg -- ./model helper.py {n}.txt {dir}/in.cfg"
    assert sweep(command) == ""
    shell("echo 2 > a.txt")
    assert [sweep(command), sweep(command)] == ["a", ""]
    shell("echo 2 > notes.md")
    assert sweep(command) == STOPS


def test_without_the_stamps_all_rows_run_again(sweep):
    sweep("echo {n}")
    os.truncate("results/.elastic-mpi/inputs-1.json", 9)
    assert sweep("echo {n}") == "ab"

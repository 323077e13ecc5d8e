"""The state folders of real runs of two releases, which wrote formats 1 and 2.

Each had kept the results of its `stored_tasks.submit`, and a checkpoint of `train`. The first had
also seen `crash` fail, and lost a section. Beside each are the values that it gave.
"""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

import elastic_mpi

SAMPLE = Path(__file__).parents[1] / "samples" / "release-641fb54"
FORMAT_2 = SAMPLE.with_name("release-de4d360")

pytestmark = pytest.mark.core


def only_as_much_as(expected, actual):
    """`actual`, less the fields that a later release has added."""
    if isinstance(expected, dict):
        return {name: only_as_much_as(value, actual[name]) for name, value in expected.items()}
    if isinstance(expected, list):
        return [only_as_much_as(*pair) for pair in zip(expected, actual, strict=True)]
    return actual


def test_the_journal_tells_the_same_history(tmp_path):
    expected = json.loads((SAMPLE / "history.json").read_text())
    history = elastic_mpi.read_history(tmp_path / "scheduler.json", state_dir=SAMPLE / "state")
    assert only_as_much_as(expected, history) == expected


RERUN = """
import json, stored_tasks
from distributed import Client
with Client(scheduler_file="scheduler.json") as client:
    values = client.gather(stored_tasks.submit(client))
    if values["alone"] == {alone!r}:
        values["train"] = client.submit(stored_tasks.train, key="train").result(60)
    print("values", json.dumps(values))
"""


@pytest.mark.parametrize(
    "edited", ["nothing", "the input", "the script's module", "the workers' module"]
)
def test_results_of_format_2_are_reused_where_their_records_match(pool, edited):
    stored = json.loads((FORMAT_2 / "results.json").read_text())
    (data := pool.folder / "input.txt").write_text(stored["input"]["content"])
    if edited != "the input":
        os.utime(data, ns=(stored["input"]["mtime_ns"],) * 2)
    (other := pool.folder / "other").mkdir()
    (other / "stored_tasks.py").write_text((FORMAT_2 / "stored_tasks.py").read_text() + "# edit\n")
    # The stored results are tied to the Python that computed them.
    (python := pool.folder / "python").mkdir()
    pretence = f"import platform; platform.python_version = lambda: {stored['python']!r}"
    (python / "sitecustomize.py").write_text(pretence)

    def path_of(whose):
        folder = other if edited == f"the {whose} module" else FORMAT_2
        return {"PYTHONPATH": f"{folder}{os.pathsep}{python}"}

    shutil.copytree(FORMAT_2 / "state", f"{pool.scheduler_file}.state")
    pool.coordinator("--resume", env=path_of("coordinator's"))
    pool.section("next", 1, env=path_of("workers'"))
    rerun = [sys.executable, "-c", RERUN.format(alone=stored["values"]["alone"])]
    script = pool.processes.run("script", rerun, path_of("script's"))
    values = json.loads(script.output.partition("values ")[2].splitlines()[0])

    expected = stored["values"] | {"train": {"epoch": 7}}
    differing = {name for name, value in expected.items() if values.get(name) != value}
    stale = {"the input": {"from-file"}, "the script's module": set(expected)}
    assert differing == stale.get(edited, set())


def test_they_can_be_discarded(pool):
    shutil.copytree(SAMPLE / "state", state := Path(f"{pool.scheduler_file}.state"))
    assert "Discarded 4 results and 1 checkpoint" in pool.cli("discard").output
    assert [path.name for path in state.glob("runs/*/*")] == ["journal.jsonl"]

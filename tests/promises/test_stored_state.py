"""The state folder of a real run of release 641fb54, whose coordinator was killed.

It had kept the results of `stored_tasks.submit` and a checkpoint of `train`, seen `crash` fail, and
lost a section. Beside it are the values that it gave, and what its `read_history` made of it.
"""

import json
import shutil
import sys
from pathlib import Path

import pytest

import elastic_mpi

SAMPLE = Path(__file__).parents[1] / "samples" / "release-641fb54"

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


def test_results_and_the_checkpoint_are_reused(pool, monkeypatch):
    monkeypatch.syspath_prepend(SAMPLE)
    monkeypatch.setenv("PYTHONPATH", str(SAMPLE))
    import stored_tasks

    shutil.copytree(SAMPLE / "state", f"{pool.scheduler_file}.state")
    pool.coordinator("--resume")
    pool.section("next", 1)
    client = pool.client(1)

    expected = json.loads((SAMPLE / "results.json").read_text())
    expected["large"] *= 5000
    assert client.gather(stored_tasks.submit(client)) == expected
    assert client.submit(stored_tasks.train, key="train").result(60) == {"epoch": 7}
    assert pool.history().totals.kept["reused"] == len(expected)


DRAW = """
import stored_tasks
from distributed import Client
with Client(scheduler_file="scheduler.json") as client:
    print("drew", client.submit(stored_tasks.draw, key="alone").result())
"""


@pytest.mark.parametrize("edited_for", ["script", "workers"])
def test_their_reuse_goes_by_the_scripts_version_of_their_module(pool, edited_for):
    (edited := pool.folder / "edited").mkdir()
    (edited / "stored_tasks.py").write_text((SAMPLE / "stored_tasks.py").read_text() + "# edited\n")

    def path_of(whom):
        return {"PYTHONPATH": str(edited if whom == edited_for else SAMPLE)}

    shutil.copytree(SAMPLE / "state", f"{pool.scheduler_file}.state")
    coordinator = pool.coordinator("--resume", env=path_of("coordinator"))
    pool.section("next", 1, env=path_of("workers"))
    script = pool.processes.run("script", [sys.executable, "-c", DRAW], path_of("script"))
    assert script.code == 0
    stored = json.loads((SAMPLE / "results.json").read_text())
    assert (f"drew {stored['alone']}" in script.output) == (edited_for == "workers")
    if edited_for == "script":
        coordinator.wait_for_output("/scratch/sweep/stored_tasks.py has changed since")


def test_they_can_be_discarded(pool):
    shutil.copytree(SAMPLE / "state", state := Path(f"{pool.scheduler_file}.state"))
    assert "Discarded 4 results and 1 checkpoint" in pool.cli("discard").output
    assert [path.name for path in state.glob("runs/*/*")] == ["journal.jsonl"]

"""A result that names a file on its job's own disk goes with that job."""

import shutil
import tempfile
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from distributed import get_worker

pytestmark = [pytest.mark.core, pytest.mark.filterwarnings("ignore:elastic-mpi")]

FORMS = {
    "text": (str, Path),
    "path": (Path, Path),
    "among others": (lambda path: [[[str(path), None, 65]]], lambda value: Path(value[0][0][0])),
    "url": (lambda path: f"file://{path}", lambda url: Path(url.removeprefix("file://"))),
    "nested": (
        lambda path: {"rows": [*range(5000), SimpleNamespace(file=path)]},
        lambda value: value["rows"][-1].file,
    ),
    "array": (lambda path: np.array([str(path)]), lambda array: Path(array[0])),
    "frame": (lambda path: pd.DataFrame({"at": [str(path)]}), lambda df: Path(df["at"][0])),
}


@pytest.fixture
def disk(monkeypatch):
    """The jobs' own disk. Emptying it does what a site does when a job has ended."""
    folder = Path(tempfile.mkdtemp())
    monkeypatch.setenv("TMPDIR", str(folder))
    yield folder
    shutil.rmtree(folder)


def stage(gate, folder):
    path = Path(folder or get_worker().local_directory, f"staged-{get_worker().name}")
    path.write_text("rows")
    return gate.slow("stage", path)


async def preempt(pool, ranks, disk):
    for path in disk.glob(f"*-{ranks[0].worker.name}"):
        path.unlink()
    await pool.kill(*ranks)


def runs(gate):
    return Counter(start.task for start in gate.starts())


@pytest.mark.parametrize("form", FORMS)
async def test_it_is_computed_again_in_any_form(pool, gate, disk, form):
    wrap, unwrap = FORMS[form]
    ranks = await pool.section("first")
    staged = pool.client.submit(lambda: wrap(stage(gate, disk)))
    await pool.until(staged.done, "the result")
    await preempt(pool, ranks, disk)
    await pool.section("second")
    is_there = pool.client.submit(lambda value: unwrap(value).exists(), staged)
    assert await pool.result(is_there)
    assert runs(gate) == {"stage": 2} and not pool.attempts


async def test_the_workers_own_folder_counts_wherever_it_is(pool, gate):
    ranks = await pool.section("first")
    staged = pool.client.submit(stage, gate, None)
    await pool.until(staged.done, "the result")
    await pool.replace(ranks, "second")
    assert await pool.result(pool.client.submit(Path.read_text, staged)) == "rows"


async def test_a_replica_and_a_path_that_was_passed_on_go_too(pool, gate, disk):
    first, _ = await pool.section("first"), await pool.section("second")
    client = pool.client
    staged = client.submit(stage, gate, disk, workers="first-0", allow_other_workers=True)
    passed_on = client.submit(lambda path: [path], staged, workers="second-0")
    await pool.until(passed_on.done, "the result")
    await preempt(pool, first, disk)
    texts = client.submit(lambda a, b: (a.read_text(), b[0].read_text()), staged, passed_on)
    assert await pool.result(texts) == ("rows", "rows")
    assert runs(gate) == {"stage": 2}


async def test_a_task_that_is_reading_it_elsewhere_runs_again(pool, gate, disk):
    def look(path):
        gate.hold_by_attempt("look")
        return path.exists()

    first, _ = await pool.section("first"), await pool.section("second", 2)
    client = pool.client
    staged = client.submit(stage, gate, disk, workers="first-0", allow_other_workers=True)
    is_there = client.submit(look, staged, workers=["second-0", "second-1"])
    await pool.started(gate, 1, "look")
    await preempt(pool, first, disk)
    gate.open()
    assert await pool.result(is_there)


async def test_a_path_that_all_jobs_see_is_kept(pool, gate, tmp_path):
    ranks = await pool.section("first")
    written = pool.client.submit(stage, gate, tmp_path)  # beside the state folder
    await pool.kept(results=1)
    await pool.replace(ranks, "second")
    assert await pool.result(pool.client.submit(Path.read_text, written)) == "rows"
    assert runs(gate) == {"stage": 1}


async def test_an_oserror_earns_no_retry(pool, gate):
    def read(name):
        gate.note("read")
        return Path(name).read_text()

    ranks = await pool.section("first")
    name = pool.client.submit(gate.note, "/proc/none")
    await pool.kept(results=1)
    await pool.replace(ranks, "second")
    with pytest.raises(FileNotFoundError):
        await pool.result(pool.client.submit(read, name))
    assert runs(gate) == {"/proc/none": 1, "read": 1}

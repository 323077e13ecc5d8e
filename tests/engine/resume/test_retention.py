"""Which copies stay when their tasks have gone, in what order they give way, and at what cost."""

import asyncio
import contextlib
import os
import secrets

import pytest
from dask import delayed
from distributed import Client

from elastic_mpi.core.resume import misses
from elastic_mpi.engine import wire
from elastic_mpi.engine.comm.script_end import process_name
from elastic_mpi.engine.scheduler.resume import matching, script_ends
from elastic_mpi.store.results import exit_codes, spares
from elastic_mpi.store.results.spares import Tier

pytestmark = pytest.mark.core
MB = 10**6


def connect(pool):
    return Client(pool.scheduler.address, asynchronous=True, set_as_default=False)


@contextlib.asynccontextmanager
async def another_script(pool):
    """Connect a client that the pool takes for one of another process."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("elastic_mpi.engine.comm.script_end._TOKEN", secrets.token_hex(8))
        async with connect(pool) as client:
            yield client
        await pool.until(lambda: client.id not in pool.scheduler.clients, "the client to go")


def spare_results(pool):
    """Return the key and the tier of each."""
    tier_of = pool.store.spares.tier_of
    results = (copy for copy in pool.store.copies if copy.label.kind == "result")
    return sorted((c.label.key.strip("'"), tier_of(c)) for c in results if pool.store.is_spare(c))


async def once(pool, *call, **options):
    """Compute a value and drop its future, as a cell of a notebook does."""
    future = pool.client.submit(*call, **options)
    value = await pool.result(future)
    future.release()
    await pool.until(lambda: not pool.scheduler.tasks, "its release")
    return value


def read(gate, name):
    gate.note("read")
    with open(name) as file:
        return file.read()


async def test_a_default_pool_keeps_what_was_held_to_the_end_or_is_small(pool):
    await pool.section("one")
    await once(pool, abs, -1, key="small")
    await once(pool, bytes, MB, key="large")
    async with connect(pool) as client:
        held = [client.submit(bytes, MB, key="held"), await client.scatter(b"data")]
        await pool.result(client.gather(held))
    await pool.emptied()
    assert spare_results(pool) == [("held", Tier.WANTED), ("small", Tier.DROPPED)]


async def test_an_inner_result_stays_once_a_client_has_asked_for_it(pool, gate):
    await pool.section("one")
    shared = delayed(abs)(-1, dask_key_name="shared")
    async with connect(pool) as client:
        users = client.compute([delayed(gate.hold)(n, shared) for n in range(2)])
        await pool.kept(results=1)
        asked = client.compute(shared)
        await pool.result(asked)
        await client.cancel(users)
    gate.open()
    await pool.emptied()
    assert spare_results(pool) == [("shared", Tier.WANTED)]


async def leave_a_copy_on_its_way(pool, call):
    """Close a client whose result is yet to be saved. Return the event that lets it be."""
    [rank] = await pool.section("one")
    may_save = asyncio.Event()
    save = rank.worker.handlers[wire.SAVE_RESULTS]

    async def save_later(**arguments):
        await may_save.wait()
        return await save(**arguments)

    rank.worker.handlers[wire.SAVE_RESULTS] = save_later
    async with connect(pool) as client:
        future = client.submit(*call, key="quick")
        await pool.until(future.done, "the task")
        assert pool.task(future).copy is None
    await pool.until(lambda: client.id not in pool.scheduler.clients, "the client to go")
    return may_save


async def test_a_copy_that_is_on_its_way_as_its_client_leaves_arrives(pool):
    may_save = await leave_a_copy_on_its_way(pool, (bytes, 40 * MB))
    may_save.set()
    await pool.emptied()
    assert spare_results(pool) == [("quick", Tier.WANTED)]


async def test_the_next_script_does_not_get_a_value_that_stays_only_for_its_copy(pool):
    may_save = await leave_a_copy_on_its_way(pool, (bytes, 40 * MB))
    future = pool.client.submit(bytes, 1, key="quick")
    await pool.until(future.done, "the new task")
    may_save.set()
    assert await pool.result(future) == bytes(1)


@pytest.mark.filterwarnings("ignore:elastic-mpi")
@pytest.mark.pool(cache=True)
async def test_a_cache_finds_an_earlier_input_behind_many_later_ones(pool, gate, tmp_path):
    async def read_version(number):
        link.unlink(missing_ok=True)
        link.symlink_to(tmp_path / f"{number}.txt")
        async with another_script(pool) as client:
            return await pool.result(client.submit(read, gate, str(link), key="read"))

    link = tmp_path / "input.txt"
    for number in range(5):
        (tmp_path / f"{number}.txt").write_text("x" * number)
    await pool.section("one")
    versions = [0, 1, 2, 0, 3, 0, 2]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(matching, "COMPARED_IN_CACHE", 3)  # Each reuse brings its copy forward.
        assert [len(await read_version(number)) for number in versions] == versions
    assert len(gate.starts()) == 4
    assert spare_results(pool) == [*[("read", Tier.OUTDATED)] * 3, ("read", Tier.WANTED)]


@pytest.mark.pool(resume=True)
async def test_the_older_results_of_a_success_give_way_first(pool):
    await pool.section("one")
    for key in ("again", "again", "single"):
        await once(pool, secrets.token_hex, key=key)
    pool.scheduler.parts.resume.retention.on_scripts_succeeded({process_name()})
    expected = [("again", Tier.OUTDATED), ("again", Tier.WANTED), ("single", Tier.WANTED)]
    assert spare_results(pool) == expected


@pytest.mark.pool(cache=True)
async def test_a_cache_gives_a_running_script_back_what_it_has_dropped(pool):
    await pool.section("one")
    assert await once(pool, secrets.token_hex) == await once(pool, secrets.token_hex)


@pytest.mark.pool(cache=True)
async def test_the_log_of_a_cache_tells_only_of_the_last_tasks_of_the_same_name(pool):
    await pool.section("one")
    for calls in ([(abs, 1), (max, 1, 2)], [(abs, 2)], [(abs, 3), (max, 1, 2)], [(min, 1, 2)]):
        async with another_script(pool) as client:
            await pool.result(client.gather([client.submit(*call) for call in calls]))
    why = "'abs' has not been submitted with the same arguments yet (1)."
    assert [note["text"] for note in pool.history.notes] == [
        f"No kept result was reused: {why}",
        f"Reused 1 kept result. Not reused: {why}",
    ]


@pytest.mark.filterwarnings("ignore:elastic-mpi")
@pytest.mark.parametrize("pool", [{"cache": True}, {"resume": True}], indirect=True, ids=str)
async def test_the_records_of_a_script_that_lives_long_are_bounded(pool, monkeypatch):
    monkeypatch.setattr(spares, "MAX_SPARES", 10)
    monkeypatch.setattr(misses, "MAX_REMEMBERED", 20)
    resume = pool.scheduler.parts.resume
    await pool.section("one")
    for number in range(40):
        await once(pool, abs, number, key=f"name{chr(97 + number // 2)}-{secrets.token_hex(16)}")
        if number % 10 == 0:
            resume.retention.on_script_failed(process_name())  # This offers what it has dropped.
    [script] = resume.scripts.open
    assert script.asked.size <= 22
    tables = [script.retained, resume.retention._retainers, *vars(resume.index).values()]
    assert max(len(table) for table in tables if table is not pool.store) <= 10


@pytest.mark.pool(resume=True)
async def test_a_script_that_never_tells_its_end_is_forgotten_with_its_client(pool):
    scripts = pool.scheduler.parts.resume.scripts
    async with another_script(pool):
        assert len(scripts.open) == 2
    assert len(scripts.open) == 1


@pytest.fixture
def with_exit_codes(pool, tmp_path, monkeypatch):
    monkeypatch.setattr(type(pool._settings), "state_folder", tmp_path / "state")
    monkeypatch.setattr("elastic_mpi.engine.comm.script_end._pools", {})


@pytest.mark.pool(resume=True)
async def test_a_client_that_was_there_all_along_gets_nothing_of_a_success(
    pool, gate, tmp_path, with_exit_codes
):
    await pool.section("one")
    async with another_script(pool) as client:
        await pool.result(client.submit(gate.note, 1))
        name = process_name()
    assert pool.scheduler.parts.resume.index.has_offers
    exit_codes.note_success(tmp_path / "state", name)
    await once(pool, gate.note, 1)
    assert len(gate.starts()) == 2


@pytest.mark.pool(resume=True)
async def test_the_exit_codes_of_scripts_without_copies_are_removed(
    pool, tmp_path, with_exit_codes
):
    await pool.section("one")
    await once(pool, abs, 1)
    for name in (process_name(), *map(str, range(script_ends.FIRST_TIDY_AT))):
        exit_codes.note_success(tmp_path / "state", name)
    await pool.scheduler.parts.resume.script_ends.catch_up()
    assert os.listdir(tmp_path / "state/runs/exit-codes") == [f"{process_name()}.succeeded"]
    assert pool.scheduler.parts.resume.scripts.succeeded == {process_name()}

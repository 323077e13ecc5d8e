"""A new process has imported nothing yet, and its threads may all ask for one package at once."""

import asyncio
import importlib
import sys

import pytest
from distributed.utils import offload
from harness.waiting import TIMEOUT, wait_until

pytestmark = pytest.mark.core

# It goes on once another thread waits for it. That thread must not have begun `core` by then.
INIT = f"""
import importlib._bootstrap, pathlib, time

pathlib.Path(__file__).with_name("begun").touch()
deadline = time.monotonic() + {TIMEOUT}
while not importlib._bootstrap._get_module_lock("tangled").waiters:
    assert time.monotonic() < deadline, "no other thread came"
    time.sleep(0.01)
FACTOR = 21
from tangled.core import answer
"""
CORE = """
from tangled import FACTOR

def answer():
    return 2 * FACTOR
"""
WITH_A_THREAD = """
import concurrent.futures, importlib

with concurrent.futures.ThreadPoolExecutor() as threads:
    ANSWER = threads.submit(importlib.import_module, "tangled.core").result().ANSWER
"""


@pytest.fixture
def package(tmp_path):
    folder = tmp_path / "packages" / "tangled"
    folder.mkdir(parents=True)
    (folder / "__init__.py").write_text(INIT)
    (folder / "core.py").write_text(CORE)
    (folder / "other.py").touch()
    return folder


@pytest.fixture
def client(pool, package):
    env = {"PYTHONPATH": str(package.parent)}
    pool.coordinator(env=env)
    pool.section("new", 1, "--nthreads", "2", env=env)
    return pool.client(1)


@pytest.mark.parametrize("second", ["a task", "the event loop"])
def test_a_worker_imports_two_modules_of_one_package_at_once(client, package, second):
    def ask():
        return importlib.import_module("tangled.core").answer()

    first = client.submit(exec, "import tangled.other", {})
    wait_until((package / "begun").exists, "the first import")
    if second == "a task":
        assert client.submit(ask).result(TIMEOUT) == 42
    else:
        assert list(client.run(ask).values()) == [42]
    assert first.exception(TIMEOUT) is None


def test_so_does_the_coordinator(client):
    async def ask():
        first = asyncio.ensure_future(offload(importlib.import_module, "tangled.other"))
        while "tangled" not in sys.modules and not first.done():
            await asyncio.sleep(0.01)
        answer = importlib.import_module("tangled.core").answer()
        await first
        return answer

    assert client.run_on_scheduler(ask) == 42


@pytest.mark.skipif(sys.version_info >= (3, 15), reason="Python itself hangs on such a package")
def test_a_package_may_have_its_own_thread_import_its_modules(client, package):
    (package / "__init__.py").write_text(WITH_A_THREAD)
    (package / "core.py").write_text("ANSWER = 42\n")
    assert client.submit(lambda: importlib.import_module("tangled").ANSWER).result(TIMEOUT) == 42

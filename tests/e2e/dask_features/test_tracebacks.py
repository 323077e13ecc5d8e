"""A traceback shows the user's frames and none of the pool's, as in stock Dask."""

import subprocess
import sys
import traceback

import cloudpickle
import pytest
from distributed import NannyPlugin
from harness.waiting import TIMEOUT

cloudpickle.register_pickle_by_value(sys.modules[__name__])

pytestmark = pytest.mark.core


def divide():
    return 1 / 0


async def divide_async():
    return divide()


def import_broken_module():
    import broken_module  # noqa: F401


def start_missing_program():
    subprocess.Popen(["/no/such/program"])


class BrokenActor:
    def __init__(self):
        divide()


class UnloadableArgument:
    def __reduce__(self):
        return load_unless_on_a_worker, ()


def load_unless_on_a_worker():
    from distributed import Worker

    return divide() if Worker._instances else UnloadableArgument()


class BrokenPlugin(NannyPlugin):
    def setup(self, nanny):
        divide()


def names(entry):
    return [frame.name for frame in traceback.extract_tb(entry)]


def files(entry):
    return [frame.filename for frame in traceback.extract_tb(entry)]


def test_a_traceback_has_only_the_users_frames(pool):
    (pool.folder / "broken_module.py").write_text("1 / 0\n")
    pool.coordinator()
    pool.section("one", 1)
    client = pool.client(1)

    def failure(*call, **options):
        return names(client.submit(*call, **options).traceback(TIMEOUT))

    assert failure(divide) == ["divide"]
    assert failure(divide_async) == ["divide_async", "divide"]
    assert failure(int, "x") == []
    assert failure(BrokenActor, actor=True) == ["__init__", "divide"]
    assert failure(import_broken_module) == ["import_broken_module", "<module>"]
    assert failure(id, UnloadableArgument()) == ["load_unless_on_a_worker", "divide"]
    assert failure(start_missing_program) == ["start_missing_program", "__init__", "_execute_child"]

    for call, argument in (
        (client.run, divide),
        (client.run, start_missing_program),
        (client.register_plugin, BrokenPlugin()),
    ):
        with pytest.raises((ZeroDivisionError, FileNotFoundError)) as raised:
            call(argument)
        assert not [file for file in files(raised.tb) if "/elastic_mpi/" in file], argument

"""engine/compat/uses.py lists all that the engine uses of Dask, and the probe reads it rightly."""

import ast
import asyncio
import importlib
import inspect
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest
from distributed import versions, worker_state_machine
from distributed.comm import connect, listen

import elastic_mpi
from elastic_mpi.engine.comm.network import has_unread
from elastic_mpi.engine.compat import probe
from elastic_mpi.engine.compat.fit import Call, misfits
from elastic_mpi.engine.compat.uses import ESSENTIAL, FOR_CLUSTER, PATCHES, Used

pytestmark = pytest.mark.core

PACKAGE = Path(elastic_mpi.__file__).parent
ENGINE = [ast.parse(path.read_text()) for path in sorted((PACKAGE / "engine").rglob("*.py"))]
TABLES = [ESSENTIAL, FOR_CLUSTER, *PATCHES.values()]
ENTRIES = [entry for table in TABLES for entry in table.items()]
# The names in these modules are Dask's documented interface.
PUBLIC = {
    *("dask.config", "dask.dataframe.dispatch", "dask.sizeof", "dask.typing"),
    *("distributed", "distributed.comm", "distributed.diagnostics.plugin", "distributed.security"),
}


def nodes(kind):
    return [node for tree in ENGINE for node in ast.walk(tree) if isinstance(node, kind)]


def listed_names():
    for path, used in ENTRIES:
        yield path.rpartition(":")[2]
        yield from used.attributes.split()
        yield from (Call.parse(text).name for text in (*used.overrides, *used.calls))


def our_subclasses():
    for module in pkgutil.walk_packages([str(PACKAGE / "engine")], "elastic_mpi.engine."):
        for cls in vars(importlib.import_module(module.name)).values():
            is_here = inspect.isclass(cls) and cls.__module__ == module.name
            if is_here and cls.__base__.__module__ not in PUBLIC:
                yield from [cls] * cls.__base__.__module__.startswith("distributed")


def test_a_tested_dask_has_it_all():
    assert [found for table in TABLES for found in misfits(table)] == []
    assert (probe.dask_warning() is None) == probe.is_tested()


def test_every_import_of_dasks_internals_is_listed():
    imports = [n for n in nodes(ast.ImportFrom) if n.module.startswith(("dask", "distributed"))]
    names = {alias.name for n in imports if n.module not in PUBLIC for alias in n.names}
    assert len(names) > 30
    assert names - set(listed_names()) == set()


def test_every_private_attribute_that_is_not_ours_is_listed():
    attributes = nodes(ast.Attribute)
    ours = {node.name for node in nodes(ast.FunctionDef | ast.AsyncFunctionDef)}
    ours |= {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    ours |= {node.target.id for node in nodes(ast.AnnAssign) if isinstance(node.target, ast.Name)}
    private = {node.attr for node in attributes if node.attr[0] == "_" and node.attr[1] != "_"}
    of_python = {"_register_atexit", "_DeadlockError", "_getframe"}
    of_xarray = {"_manager", "_manager_id"}
    assert private - ours - set(listed_names()) == of_python | of_xarray


@pytest.mark.parametrize("cls", list(our_subclasses()), ids=lambda cls: cls.__name__)
def test_every_override_is_listed_with_what_it_reads_and_passes_on_the_rest(cls):
    listed = {
        call.name: call
        for path, used in ENTRIES
        if pkgutil.resolve_name(path) is cls.__base__
        for call in map(Call.parse, used.overrides)
    }
    overrides = {
        name: method
        for name, method in vars(cls).items()
        if inspect.isfunction(method) and hasattr(cls.__base__, name) and name != "__init__"
    }
    assert overrides.keys() == listed.keys()
    for name, method in overrides.items():
        _, *parameters = inspect.signature(method).parameters.values()
        positional = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        keywords = {p.name for p in parameters if p.kind is p.KEYWORD_ONLY}
        assert positional == listed[name].positional[: len(positional)], name
        assert keywords <= set(listed[name].keywords), name
        # `close` is public, and keeps Dask's signature.
        if name[:2] != "__" and (cls.__name__, name) != ("ClusterBase", "close"):
            kinds = {p.kind for p in parameters}
            assert {inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD} <= kinds, name


def test_only_the_engine_imports_dasks_internals():
    for path in set(PACKAGE.rglob("*.py")) - set((PACKAGE / "engine").rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith(("dask.", "distrib")):
                assert node.module in PUBLIC, path


class Server:
    def __init__(self):
        self._comms = {}

    def place(self, ts, ws, *, why, hurry=False): ...

    async def close(self): ...


@pytest.mark.parametrize(
    ("used", "complaint"),
    [
        (Used(["place(ts, why=)", "async close()"], ["place(a, b, why=)"], "_comms close"), None),
        (Used(attributes="_streams"), "Server._streams is missing"),
        (Used(overrides=["move(ts)"]), "Server.move is missing"),
        (Used(overrides=["place(ws, ts)"]), "Server.place has another signature"),
        (Used(overrides=["place(ts, reason=)"]), "Server.place has another signature"),
        (Used(overrides=["close()"]), "Server.close has another signature"),
        (Used(calls=["place(a, b)"]), "Server.place has another signature"),
        (Used(calls=["place(a, b, c, why=)"]), "Server.place has another signature"),
    ],
)
def test_what_fits(used, complaint):
    assert misfits({f"{__name__}:Server": used}) == [complaint] * bool(complaint)


def test_a_missing_module_or_class_is_named():
    assert misfits({"distributed.gone:Thing": Used(), "distributed:Gone": Used()}) == [
        "distributed.gone.Thing is missing",
        "distributed.Gone is missing",
    ]


@pytest.mark.parametrize(
    ("version", "tested"),
    [
        ("2025.9.0", False),
        ("2025.10.0", True),
        (probe.NEWEST, True),
        (f"{probe.NEWEST}+12.g3f2a", False),
        ("2031.1.0", False),
    ],
)
def test_only_an_untested_release_is_warned_of(monkeypatch, version, tested):
    monkeypatch.setattr("distributed.__version__", version)
    assert (probe.dask_warning() is None) == tested


def test_a_task_that_was_taken_back_before_it_began_can_be_dropped():
    table = worker_state_machine.WorkerState._TRANSITIONS_TABLE
    assert {("cancelled", "rescheduled"), ("resumed", "rescheduled")} <= table.keys()


def test_unread_bytes_on_a_comm_can_be_seen():
    async def exchange():
        async def greet(comm):
            await comm.read()
            await comm.write("hello")
            await comm.close()

        async with listen("tcp://127.0.0.1:0", greet) as listener:
            comm = await connect(listener.contact_address)
            assert not has_unread(comm)
            await comm.write("go")
            while not has_unread(comm):
                await asyncio.sleep(0)
            assert await comm.read() == "hello"
            await comm.close()

    asyncio.run(asyncio.wait_for(exchange(), 30))


def test_dask_imports_without_numpy_and_takes_it_up_for_large_buffers():
    program = """
import sys
from elastic_mpi.engine.compat.imports import import_dask
import_dask()
import elastic_mpi.section.supervisor, distributed.comm.tcp as tcp, threading
assert not {"numpy", "pandas", "mpi4py"} & sys.modules.keys() and threading.active_count() == 1
assert type(tcp.host_array(2**24).obj).__name__ == "ndarray"
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)


def test_a_version_mismatch_is_still_reported_from_distinct_workers():
    from elastic_mpi.engine.compat.versions import compare_distinct_versions, shared

    compare_distinct_versions()
    same, other = ({"packages": {"dask": version}} for version in ("1", "2"))
    workers = {str(n): shared(dict(same)) for n in range(3)}
    assert not versions.error_message(same, workers, same)["warning"]
    assert (
        "dask" in versions.error_message(same, {**workers, "odd": shared(other)}, same)["warning"]
    )

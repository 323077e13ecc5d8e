"""What import-linter cannot check: decisions stay pure, and light things stay light."""

import ast
import subprocess
import sys
from collections import Counter, defaultdict
from pathlib import Path

import pytest

import elastic_mpi

PACKAGE = Path(elastic_mpi.__file__).parent

HEAVY = {"dask", "distributed", "mpi4py", "numpy", "pandas", "rich", "zmq"}


def imports(layer):
    """Every (file, imported name) in a subpackage, late imports included."""
    for path in sorted((PACKAGE / layer).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((path.name, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{path} has a relative import"
                yield from ((path.name, f"{node.module}.{alias.name}") for alias in node.names)


def test_decisions_import_nothing_that_does_io():
    io = {"asyncio", "os", "signal", "socket", "subprocess", "threading"}
    allowed = (sys.stdlib_module_names - io) | {"elastic_mpi", "msgspec"}
    assert [pair for pair in imports("core") if pair[1].split(".")[0] not in allowed] == []


def run(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    "arguments", [["--help"], ["-h"], ["--version"], ["coordinator", "--help"], ["run", "-h"]]
)
def test_help_needs_neither_mpi_nor_dask(arguments):
    loaded = run(
        f"import sys, elastic_mpi.cli.main as cli; assert cli.run({arguments}) == 0;"
        "print(*sys.modules)"
    )
    assert HEAVY & set(loaded.splitlines()[-1].split()) == set()


def test_no_public_name_starts_mpi_or_takes_a_signal():
    run(
        "import signal, sys\n"
        "handlers = lambda: [signal.getsignal(number) for number in signal.valid_signals()]\n"
        "before = handlers()\n"
        "import elastic_mpi\n"
        "assert 'dask' not in sys.modules\n"
        "from elastic_mpi import *\n"
        "assert 'mpi4py.MPI' not in sys.modules\n"
        "assert handlers() == before\n"
    )


def trees(folder=""):
    return {path: ast.parse(path.read_text()) for path in sorted((PACKAGE / folder).rglob("*.py"))}


def classes(tree):
    return [node for node in tree.body if isinstance(node, ast.ClassDef)]


def test_no_two_classes_have_one_name():
    names = Counter(node.name for tree in trees().values() for node in classes(tree))
    assert [name for name, count in names.items() if count > 1] == []


def test_every_package_says_how_it_works():
    packages = {path: tree for path, tree in trees().items() if path.name == "__init__.py"}
    assert [path for path, tree in packages.items() if not ast.get_docstring(tree)] == []


def test_each_field_of_a_record_is_written_by_one_subject():
    scheduler = PACKAGE / "engine" / "scheduler"
    sources = trees("engine/scheduler")
    fields = {
        field.target.id
        for record in classes(sources[scheduler / "state" / "records.py"])
        for field in record.body
        if isinstance(field, ast.AnnAssign) and field.value
    }
    writers = defaultdict(set)
    for path, tree in sources.items():
        for node in ast.walk(tree):
            is_write = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
            if is_write and ast.unparse(node.value).rpartition(".")[2] not in ("self", "ts"):
                writers[node.attr].add(path.relative_to(scheduler).parts[0])
    assert len(fields & writers.keys()) > 40
    assert {field: writers[field] for field in fields if len(writers[field]) > 1} == {}

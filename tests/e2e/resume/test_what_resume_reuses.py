"""A script fails, something changes, and it runs again: which results may it be given?"""

import json
import os
import sys
import textwrap
import zipfile
from typing import NamedTuple

import pytest

PRELUDE = """
import dataclasses, functools, json, operator, os, pathlib, sys, uuid
import dask, numpy
from distributed import Client
from harness.tasks import Gate

SECOND = sys.argv[1] == "2"
client, gate, futures = Client(scheduler_file="scheduler.json"), Gate("gate"), {}

def either(first, second):
    return second if SECOND else first

def read(name, path):
    gate.note(name)
    return pathlib.Path(path).read_text()
"""
EPILOGUE = """
print("answers", json.dumps(client.gather(futures)))
raise SystemError("so that its results stay")
"""


class Row(NamedTuple):
    """`code` sets `future`, and its tasks call `gate.note(NAME)`."""

    code: str
    answer: object  # of the second run
    is_reused: bool
    edit: tuple[str, str] | None = None  # to the code, between the runs


TASKS = {
    # The same
    "unchanged": Row("future = client.submit(lambda x: gate.note(NAME) and x, 1)", 1, True),
    "lines-added-above": Row(
        """
        def task(): return gate.note(NAME) and 1
        future = client.submit(task)
        """,
        1,
        True,
        ("def task", "# a comment\n\ndef task"),
    ),
    "set-in-the-function": Row(
        """
        def task(mode): return gate.note(NAME) and mode in {"a", "b", "c", "d", "e", "f"}
        future = client.submit(task, "c")
        """,
        True,
        True,
    ),
    "set-as-an-argument": Row(
        """
        def task(words): return gate.note(NAME) and len(words)
        future = client.submit(task, frozenset(f"word {n}" for n in range(50)))
        """,
        50,
        True,
    ),
    "class-in-the-script": Row(
        """
        @dataclasses.dataclass
        class Case:
            size: int
            def area(self): return self.size**2
        future = client.submit(lambda case: gate.note(NAME) and case.area(), Case(3))
        """,
        9,
        True,
    ),
    "same-array": Row(
        "future = client.submit(lambda x: gate.note(NAME) and len(x), numpy.ones(9))", 9, True
    ),
    "later-stages": Row(
        """
        def step(x): return gate.note(NAME) and x + 1
        stage = client.map(step, client.map(step, range(3)), key="named")
        future = client.submit(lambda xs: gate.note(NAME) and sum(xs), stage)
        """,
        9,
        True,
    ),
    "scattered-argument": Row(
        "future = client.submit(lambda x: gate.note(NAME) and x, client.scatter('text'))",
        "text",
        True,
    ),
    "scattered-set": Row(
        """
        [words] = client.scatter([{f"word {n}" for n in range(50)}])
        future = client.submit(lambda words: gate.note(NAME) and len(words), words)
        """,
        50,
        True,
    ),
    "scattered-data-changed": Row(
        """
        data = client.scatter(either({"data": [1]}, {"data": [2]}))["data"]
        future = client.submit(lambda data: gate.note(NAME) and data, data)
        """,
        [2],
        False,
    ),
    "scattered-directly": Row(
        "future = client.submit(lambda x: gate.note(NAME) and x, client.scatter(7, direct=True))",
        7,
        True,
    ),
    "large-result-under-another-key": Row(
        """
        def large(n): return gate.note(NAME) and bytes(n)
        kept = client.submit(large, client.scatter(10**6))
        future = client.submit(len, kept, pure=False)
        """,
        10**6,
        True,
    ),
    "pure-delayed": Row(
        """
        @dask.delayed(pure=True)
        def add(*xs): return gate.note(NAME) and sum(xs)
        future = client.compute(add(add(1, 2), add(3, 4)))
        """,
        10,
        True,
    ),
    "collection-with-a-set-and-scattered-data": Row(
        """
        import dask.bag
        def scale(x, by): return gate.note(NAME) and x * by * ("a" in {"a", "b", "c", "d", "e"})
        bag = dask.bag.from_sequence(range(4), npartitions=2)
        future = client.compute(bag.map(scale, dask.delayed(client.scatter(2))).sum())
        """,
        12,
        True,
    ),
    "same-input-file": Row("future = client.submit(read, NAME, 'same.txt')", "old", True),
    "shared-log": Row(
        """
        def task(n, log):
            with open(log, "a") as file: print(gate.note(NAME), file=file)
            return n
        future = client.submit(sum, client.map(task, range(3), log="shared.log"))
        """,
        3,
        True,
    ),
    "log-that-only-the-script-writes": Row(
        """
        def task(n, log): return gate.note(NAME) and n
        for n in range(2):
            with open("own.log", "a") as file: print(n, file=file)
            future = client.submit(task, n, "own.log")
            future.result()
        """,
        1,
        True,
    ),
    "output-file": Row(
        """
        def write(path): return gate.note(NAME) and pathlib.Path(path).write_text("done")
        future = client.submit(write, "output.txt")
        """,
        4,
        True,
    ),
    # Not the same
    "function-edited": Row(
        "future = client.submit(lambda: gate.note(NAME) and 1, key='edited')", 2, False, ("1", "2")
    ),
    "global-changed": Row(
        """
        FACTOR = either(1, 2)
        def helper(): return FACTOR
        future = client.submit(lambda: gate.note(NAME) and helper(), key="global")
        """,
        2,
        False,
    ),
    "default-changed": Row(
        "future = client.submit(lambda x=either(1, 2): gate.note(NAME) and x, key='default')",
        2,
        False,
    ),
    "method-edited": Row(
        """
        class Model:
            def run(self): return gate.note(NAME) and 1
        future = client.submit(Model().run, key="method")
        """,
        2,
        False,
        ("and 1", "and 2"),
    ),
    "argument-changed": Row(
        "future = client.submit(lambda x: gate.note(NAME) and repr(x), either(1, 1.0), key='arg')",
        "1.0",
        False,
    ),
    "array-changed": Row(
        """
        table = numpy.full(10**5, either(1, 2))
        future = client.submit(lambda x: gate.note(NAME) and int(x[-1]), table, key="array")
        """,
        2,
        False,
    ),
    "global-array-changed": Row(
        """
        TABLE = numpy.full(10**5, either(1, 2))
        future = client.submit(lambda: gate.note(NAME) and int(TABLE[-1]), key="global-array")
        """,
        2,
        False,
    ),
    "scattered-inputs-swapped": Row(
        """
        data = client.scatter(either({"a": 10, "b": 3}, {"a": 3, "b": 10}))
        future = client.submit(lambda a, b: gate.note(NAME) and a - b, data["a"], data["b"])
        """,
        -7,
        False,
    ),
    "computed-inputs-swapped": Row(
        """
        inputs = either(list, reversed)(client.map(operator.pos, [10, 3]))
        future = client.submit(lambda a, b: gate.note(NAME) and a - b, *inputs)
        """,
        -7,
        False,
    ),
    "earlier-stage-changed": Row(
        """
        first = client.submit(operator.neg, either(1, 2), key="first")
        future = client.submit(lambda x: gate.note(NAME) and x, first, key="second")
        """,
        -2,
        False,
    ),
    "not-pure": Row("future = client.submit(gate.note, NAME, pure=False)", "not-pure", False),
    "not-pure-in-a-map": Row(
        "[future] = client.map(gate.note, [NAME], pure=False)", "not-pure-in-a-map", False
    ),
    "after-what-is-not-pure": Row(
        """
        first = client.submit(abs, -1, pure=False)
        future = client.submit(lambda x: gate.note(NAME) and x, first)
        """,
        1,
        False,
    ),
    "random-key-of-its-own": Row(
        """
        def draw(): return gate.note(NAME) and 1
        future = client.submit(draw, key=f"draw-{uuid.uuid4().hex}")
        """,
        1,
        False,
    ),
    "input-file-edited": Row("future = client.submit(read, NAME, 'edited.txt')", "new", False),
    "input-file-in-a-structure": Row(
        """
        @dataclasses.dataclass
        class Job:
            files: dict
        job = Job({"in": [pathlib.Path("edited.txt")]})
        future = client.submit(lambda job: read(NAME, job.files["in"][0]), job)
        """,
        "new",
        False,
    ),
    "input-file-named-by-an-input": Row(
        "future = client.submit(read, NAME, client.submit(operator.add, 'edited', '.txt'))",
        "new",
        False,
    ),
    "input-file-of-an-earlier-stage": Row(
        """
        text = client.submit(read, "the earlier stage".replace(" ", "-"), "edited.txt")
        future = client.submit(lambda text: gate.note(NAME) and text, text)
        """,
        "new",
        False,
    ),
    "input-file-of-a-task-that-it-submits": Row(
        """
        def parent():
            from distributed import worker_client
            with worker_client() as own:
                return gate.note(NAME) and own.submit(read, "child", "edited.txt").result()
        future = client.submit(parent)
        """,
        "new",
        False,
    ),
    "input-file-that-an-earlier-task-rewrites": Row(
        """
        def rewrite(path, text): pathlib.Path(path).write_text(text)
        client.submit(rewrite, "between.txt", either("first", "second")).result()
        future = client.submit(read, NAME, "between.txt")
        """,
        "second",
        False,
    ),
    "link-to-another-input-file": Row("future = client.submit(read, NAME, 'link')", "other", False),
}


def run_script(pool, number, code, env=None):
    (pool.folder / "sweep.py").write_text(PRELUDE + code + EPILOGUE)
    env = {"PYTHONHASHSEED": str(number), **(env or {})}
    script = pool.processes.run("sweep", [sys.executable, "sweep.py", number], env)
    assert "SystemError: so that" in script.output
    return json.loads(script.output.partition("answers ")[2].splitlines()[0])


def script_of_all_rows(*, edited):
    for name, row in TASKS.items():
        code = textwrap.dedent(row.code).replace("NAME", repr(name))
        yield f"{code.replace(*row.edit) if edited and row.edit else code}\n"
        yield f"futures[{name!r}] = future; future.result()\n"


@pytest.mark.core
@pytest.mark.parametrize("coordinator", ["the same", pytest.param("a new", marks=pytest.mark.slow)])
def test_changes_to_tasks_and_their_files(pool, gate, coordinator):
    for name in ("same", "edited", "between", "other"):
        (pool.folder / f"{name}.txt").write_text("other" if name == "other" else "old")
    (link := pool.folder / "link").symlink_to("same.txt")
    first = pool.coordinator("--resume")
    pool.section("lasting", 1)
    run_script(pool, 1, "".join(script_of_all_rows(edited=False)))

    (pool.folder / "edited.txt").write_text("new")
    link.unlink()
    link.symlink_to("other.txt")
    if coordinator == "a new":
        first.kill_all()
        first = pool.coordinator("--resume")
    before = len(gate.starts())
    answers = run_script(pool, 2, "".join(script_of_all_rows(edited=True)))

    computed = {start.task for start in gate.starts()[before:]}
    assert {name: (answers[name], name not in computed) for name in TASKS} == {
        name: (row.answer, row.is_reused) for name, row in TASKS.items()
    }
    assert "the input edited.txt has changed since" in first.output


IMPORTS_INSIDE = """
def task():
    gate.note("task")
    import model
    return model.value()
futures["task"] = client.submit(task)
"""
PLAIN = {"model.py": "def value(): return 1"}
EDITED = {"model.py": "def value(): return 2"}
PACKAGE = {
    "model/__init__.py": "from model.inner import value",
    "model/inner.py": "def value(): return 1",
}
WITH_DATA = {
    "model/__init__.py": "def value(): return int(open(__path__[0] + '/table').read())",
    "model/table": "1",
}
LARGE = {**PACKAGE, "model/weights": "0" * 2**21}
INNER = {"model/inner.py": "def value(): return 1 + 1"}
SITE, OTHER_SITE = "env/site-packages", "other/site-packages"
slow = pytest.mark.slow

# Where the first run's workers find which files, and the same for the second's. Then its answer.
CODE = [
    pytest.param("v1", PLAIN, "v1", {}, 1, id="unchanged", marks=slow),
    pytest.param("v1", PLAIN, "v1", PLAIN, 1, id="saved again", marks=slow),
    pytest.param("v1", PLAIN, "v2", PLAIN, 1, id="another checkout of the same"),
    pytest.param(SITE, LARGE, SITE, {}, 1, id="the same package", marks=slow),
    pytest.param(SITE, PACKAGE, OTHER_SITE, PACKAGE, 1, id="a copy of the package", marks=slow),
    pytest.param("v1.zip", PLAIN, "v1.zip", {}, 1, id="the same zip file", marks=slow),
    pytest.param("v1", PLAIN, "v1", EDITED, 2, id="edited", marks=slow),
    pytest.param("v1", PLAIN, "v2", EDITED, 2, id="another checkout"),
    pytest.param("v1", PACKAGE, "v1", INNER, 2, id="a submodule edited", marks=slow),
    pytest.param("v1", PLAIN, ".", EDITED, 2, id="now in the start folder", marks=slow),
    pytest.param(SITE, LARGE, SITE, INNER, 2, id="a package upgraded in place"),
    pytest.param(SITE, WITH_DATA, SITE, {"model/table": "2"}, 2, id="its data", marks=slow),
    pytest.param(SITE, PACKAGE, OTHER_SITE, PACKAGE | INNER, 2, id="another env", marks=slow),
    pytest.param("v1.zip", PLAIN, "v1.zip", EDITED, 2, id="another zip file", marks=slow),
]


def install(place, files):
    if place.suffix == ".zip" and files:
        with zipfile.ZipFile(place, "w") as archive:
            for name, text in files.items():
                archive.writestr(name, text)
        return
    for name, text in files.items():
        (place / name).parent.mkdir(parents=True, exist_ok=True)
        (place / name).write_text(text)


@pytest.mark.parametrize(("first", "files", "second", "new_files", "answer"), CODE)
def test_changes_to_what_workers_import(pool, gate, first, files, second, new_files, answer):
    """Only the sections can import it: neither the coordinator nor the script."""
    coordinator = pool.coordinator("--resume")
    for number, (place, written) in enumerate([(first, files), (second, new_files)], 1):
        install(pool.folder / place, written)
        path = [os.environ["PYTHONPATH"], *([str(pool.folder / place)] if place != "." else [])]
        env = {"PYTHONPATH": os.pathsep.join(path), "PYTHONDONTWRITEBYTECODE": "1"}
        section = pool.section(f"run{number}", 1, env=env)
        got = run_script(pool, number, IMPORTS_INSIDE)
        section.kill_all()
    assert (got["task"], len(gate.starts())) == (answer, answer)
    assert ("Reused 1 kept result." if answer == 1 else "/model") in coordinator.output


def test_a_worker_that_still_has_the_old_module_vouches_for_nothing(pool, gate):
    install(pool.folder, PLAIN)
    coordinator = pool.coordinator("--resume")
    pool.section("lasting", 1, env={"PYTHONDONTWRITEBYTECODE": "1"})
    run_script(pool, 1, IMPORTS_INSIDE)
    install(pool.folder, EDITED)
    run_script(pool, 2, IMPORTS_INSIDE)
    assert len(gate.starts()) == 2
    assert "model.py has changed since" in coordinator.output
    assert run_script(pool, 3, "client.restart()\n" + IMPORTS_INSIDE) == {"task": 2}

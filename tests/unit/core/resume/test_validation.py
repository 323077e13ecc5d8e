"""What can be vouched for: files, modules, fingerprints, and the results of earlier releases."""

import functools
import operator
import os
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from dask._task_spec import DataNode, List, Task, TaskRef

from elastic_mpi.code.sources import SourceWatcher
from elastic_mpi.core.resume.validation import (
    File,
    FileNow,
    Freshness,
    Module,
    judge_file,
    objection,
)
from elastic_mpi.engine import named_files
from elastic_mpi.engine.scheduler.resume.canonical import bytes_of
from elastic_mpi.engine.scheduler.resume.fingerprints import Fingerprints
from elastic_mpi.engine.scheduler.resume.old_fingerprints import OldPrint, old_print

SEEN = File(b"data", size=5, time=100, place=1, script="one")


@pytest.mark.parametrize(
    ("now", "busy", "finding"),
    [
        (FileNow(5, 100, 900, 2), (), Freshness.SAME),  # copied with its date
        (FileNow(5, 300, 300, 1), (), Freshness.CHANGED),
        (FileNow(6, 100, 300, 1), (), Freshness.CHANGED),
        (FileNow(5, 50, 300, 1), (), Freshness.CHANGED),  # an older one was moved there
        (FileNow(9, 150, 150, 1), (), Freshness.BUSY),
        (FileNow(9, 150, 150, 2), (), Freshness.CHANGED),  # another file has that name here
        (FileNow(9, 300, 300, 1), (b"data",), Freshness.BUSY),
        (None, (b"data",), Freshness.BUSY),
        (None, (), Freshness.ABSENT),
    ],
)
def test_a_file_is_an_input_unless_it_changed_while_its_script_ran(now, busy, finding):
    assert judge_file(SEEN, now, busy=busy, ran_until=200) is finding


def test_for_an_earlier_release_a_file_must_be_older_than_the_run():
    judge = functools.partial(judge_file, File(b"data", -1, 100, 0, ""), busy=(), ran_until=0)
    findings = [judge(now) for now in (FileNow(5, 50, 50, 1), None, FileNow(5, 50, 150, 1))]
    assert findings == [Freshness.SAME, Freshness.SAME, Freshness.CHANGED]


def test_a_worker_that_lacks_a_module_abstains_and_one_that_has_another_objects():
    model = Module("model", "/a/model.py", "stamp")
    same, absent = (Freshness.SAME, "/a/model.py"), (Freshness.ABSENT, "the module model")
    assert objection(model, [absent, same]) is None
    assert objection(model, [absent]) == "the workers do not find the module model"
    other = (Freshness.CHANGED, "/b/model.py")
    assert objection(model, [same, other]) == "/b/model.py differs from /a/model.py"


def test_for_an_earlier_release_all_of_a_package_must_be_older_than_the_run(tmp_path, monkeypatch):
    (package := tmp_path / "site-packages" / "stamped").mkdir(parents=True)
    (top := package / "__init__.py").touch()
    (inner := package / "inner.py").touch()
    monkeypatch.syspath_prepend(package.parent)
    stamp, watcher = f"0 {int(top.stat().st_mtime)}", SourceWatcher(time.time())
    watcher.close()
    changed_at = inner.stat().st_ctime
    old = [Module("stamped", str(top), stamp, changed_at + after) for after in (1, -1)]
    assert [found for found, _ in watcher.compare(old, "", {})] == [
        Freshness.SAME,
        Freshness.CHANGED,
    ]


class State(SimpleNamespace):
    """As much of Dask's `TaskState` as a fingerprint reads."""

    __hash__, __eq__ = object.__hash__, object.__eq__

    def __init__(self, key, run_spec=None, *dependencies):
        super().__init__(key=key, run_spec=run_spec, dependencies=dependencies, actor=False)
        self.prefix = SimpleNamespace(name=key)


def test_an_earlier_release_did_not_know_which_scattered_input_was_which():
    a, b = State("a"), State("b")
    both = State("both", Task("both", operator.sub, TaskRef("a"), TaskRef("b")), a, b)
    one = State("one", Task("one", open, TaskRef("a"), "table.csv"), a)
    prints = {a: OldPrint("1"), b: OldPrint("2")}
    prints |= {ts: old_print(ts, prints.get) for ts in (both, one)}
    after = old_print(State("next", Task("next", max), both, one), prints.get)
    assert [p.is_ambiguous for p in (prints[one], prints[both], after)] == [False, True, True]
    assert b"table.csv" in after.names


def test_a_fused_task_is_known_by_its_steps_and_not_by_their_keys():
    def fingerprint(prefix, *inputs):
        first = Task(f"{prefix}1", operator.sub, *map(TaskRef, inputs))
        last = Task(f"{prefix}2", sum, List(first.ref(), DataNode(None, 1)))
        ts = State("fused", Task.fuse(first, last, key="fused"), *map(State, inputs))
        return Fingerprints().of(ts, lambda dts: dts.key[0])

    assert fingerprint("x", "a1", "b1") == fingerprint("y", "a2", "b2") is not None
    assert fingerprint("x", "a1", "b1") != fingerprint("x", "b1", "a1")


@pytest.mark.parametrize(
    ("argument", "has_input", "is_same"),
    [
        (1, True, True),
        ({"a", "b"}, False, True),
        (1, False, False),  # nothing explains the other token
        ("s3://bucket/table.csv", True, False),  # it may have the file's checksum
    ],
)
def test_the_token_of_a_collection_counts_where_it_may_say_more(argument, has_input, is_same):
    def fingerprint(token):
        key, inputs = (f"chunk-{token * 32}", 0), ["input"] * has_input
        ts = State(key, Task(key, max, argument, *map(TaskRef, inputs)), *map(State, inputs))
        return Fingerprints().of(ts, lambda dts: dts.key)

    assert (fingerprint("a") == fingerprint("b")) == is_same


def test_it_does_not_matter_which_equal_strings_are_one_object():
    word, copy = "a word", " ".join(["a", "word"])
    assert bytes_of([word, word]) == bytes_of([word, copy]) != bytes_of([word, word.encode()])


DIGESTS = """
import abc, collections, dataclasses, enum, functools, typing
from elastic_mpi.engine.scheduler.resume.canonical import bytes_of
class Mode(enum.Enum): FAST = {0}
class Base(abc.ABC):
    @abc.abstractmethod
    def run(self): ...
    @property
    def size(self): return {0}
class Point(typing.NamedTuple): x: int = {0}
@dataclasses.dataclass(frozen=True)
class Case: tags: frozenset = frozenset("abcdef{0}")
def recursive(n): return n and recursive(n - 1) + {0}
def closing(value): return lambda: value
for value in Mode.FAST, Base, Point(), Case, recursive, closing({0}), functools.partial(recursive):
    print(bytes_of(value).hex())
"""


def test_what_a_script_defines_has_the_same_digest_in_each_run_until_it_is_edited():
    def digests(seed, number):
        argv = [sys.executable, "-c", "\n" * seed + DIGESTS.format(number)]
        env = os.environ | {"PYTHONHASHSEED": str(seed)}
        return subprocess.check_output(argv, env=env, text=True, timeout=60).split()

    first = digests(1, 1)
    assert digests(2, 1) == first and len(first) == 7
    assert set(digests(1, 2)).isdisjoint(first)


def test_many_file_names_are_all_found_and_much_text_is_soon_given_up():
    asked = []
    names, words = [Path(f"{n}.csv") for n in range(2000)], ["word"] * 100_000
    task = Task("key", functools.partial(max, "a.csv"), words, {"files": names})
    named_files.search([task], lambda name: asked.append(name) or name.endswith(b".csv"))
    assert len(asked) == 2001 + named_files.MAX_MISSES_IN_A_ROW

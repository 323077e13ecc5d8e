"""What may be reused: the judging of facts and modules, and fingerprints."""

import operator
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
from dask._task_spec import DataNode, List, Task, TaskRef

from elastic_mpi.core.resume.validation import (
    Fact,
    Freshness,
    Module,
    Subject,
    judge,
    objection,
    unknown,
)
from elastic_mpi.engine.scheduler.resume.canonical import bytes_of
from elastic_mpi.engine.scheduler.resume.fingerprints import Fingerprints

READ = Fact(Subject.INPUT, b"data", "one")
MISSED = Fact(Subject.INPUT, b"data")


@pytest.mark.parametrize(
    ("fact", "stamps", "why"),
    [
        (READ, ["one"], None),
        (READ, ["one", ""], None),  # another section has other disks
        (READ, [""], "the workers do not find the input data"),
        (READ, ["one", "two"], "the input data has changed since"),
        (MISSED, [""], None),
        (MISSED, ["", "one"], "the input data was missing, and is there now"),
        (unknown("used the network"), [""], "a task used the network"),
    ],
)
def test_a_fact_holds_if_some_worker_finds_it_so_and_none_otherwise(fact, stamps, why):
    assert objection(fact, [(judge(fact, stamp), "") for stamp in stamps]) == why


def test_a_worker_that_lacks_a_module_abstains_and_one_that_has_another_objects():
    model = Module("model", "/a/model.py", "stamp")
    same, absent = (Freshness.SAME, "/a/model.py"), (Freshness.ABSENT, "the module model")
    assert objection(model, [absent, same]) is None
    assert objection(model, [absent]) == "the workers do not find the module model"
    other = (Freshness.CHANGED, "/b/model.py")
    assert objection(model, [same, other]) == "/b/model.py differs from /a/model.py"


class State(SimpleNamespace):
    """As much of Dask's `TaskState` as a fingerprint reads."""

    __hash__, __eq__ = object.__hash__, object.__eq__

    def __init__(self, key, run_spec=None, *dependencies):
        super().__init__(key=key, run_spec=run_spec, dependencies=dependencies, actor=False)
        self.prefix = SimpleNamespace(name=key)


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
        (lambda: 1, False, True),  # it follows the script's line numbers
        ("/data/table.csv", False, True),  # workers compare the file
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

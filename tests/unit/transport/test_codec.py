import contextlib
import math
import typing
from pathlib import Path

import msgpack
import pytest
from harness.mutations import mutations

from elastic_mpi.core.pool import messages as m
from elastic_mpi.transport import codec
from elastic_mpi.transport.codec import Malformed

MESSAGES = [
    m.Hello(m.SectionSpec("id", "séction", 56, "17", "slurm"), 3, "node1", ends_in=60.0),
    m.Welcome("a#2", True, 5.0, {"dask": "1"}),
    m.Beat(4, "SIGTERM", worker_signalled=True),
    m.Orders(drain="why", replace_worker=2),
    m.WorkerEnded(1, "faulted", "SIGSEGV", (m.Running(9, 0.5),), "stack", "stderr"),
    m.InspectRequest(1, 9),
    m.InspectReply(
        1, 10**8, (m.Running(9, 0.5),), "stack", "", (m.Subprocess(7, "running", 1.0, 0, "ls"),)
    ),
    m.Printed((m.Excerpt(((9, "key"),), "é\n", 3),)),
    m.Goodbye("done"),
    m.Stale(),
    m.Request("drain", {"section": "a"}),
    m.Reply({"nested": [1, {"x": None}]}),
]


def framed(body):
    return codec.VERSION.to_bytes(2, "big") + msgpack.packb(body)


def test_every_kind_of_message_comes_back_equal():
    assert {type(message) for message in MESSAGES} == set(typing.get_args(m.Message))
    for message in MESSAGES:
        assert codec.decode(codec.encode(message)) == message


def test_text_that_is_not_utf8_is_escaped_and_objects_are_never_pickled():
    assert codec.decode(codec.encode(m.Goodbye("caf\udce9"))).reason == "caf\\udce9"
    assert codec.decode(codec.encode(m.Reply({"log": Path("/a")}))).result == {"log": "/a"}
    with pytest.raises(TypeError):
        codec.encode(m.Reply({"function": print}))


@pytest.mark.parametrize(
    "body",
    [
        ["Unknown", {}],
        ["Beat", []],
        ["Beat", {"probe": "1"}],
        ["Beat", {"probe": True}],
        ["Goodbye", {}],
        ["Orders", {"ends_in": math.nan}],
        ["WorkerEnded", {"serial": 1, "how": "", "cause": "", "running": [{"run_id": 1}]}],
        [["Beat"], {}],
        None,
    ],
)
def test_a_message_of_the_wrong_shape_is_malformed(body):
    with pytest.raises(Malformed):
        codec.decode(framed(body))


@pytest.mark.parametrize(
    "body",
    [b"\x91" * 100_000, b"\xdd\xff\xff\xff\xff", b"\xdf\xff\xff\xff\xff", b"\xc6\xff\xff\xff\xff"],
    ids=["deep", "long array", "long map", "long bytes"],
)
def test_a_few_bytes_cannot_ask_for_much_memory(body):
    with pytest.raises(Malformed):
        codec.decode(codec.VERSION.to_bytes(2, "big") + body)


def test_an_unknown_field_is_ignored():
    assert codec.decode(framed(["Beat", {"probe": 2, "epoch": 7}])) == m.Beat(2)


def test_another_version_is_named_whatever_follows():
    with pytest.raises(codec.WrongVersion, match="protocol 258, where this release has 3"):
        codec.decode(b"\x01\x02anything")


def test_damaged_bytes_are_a_message_or_malformed():
    decoded = 0
    for data in mutations([codec.encode(message) for message in MESSAGES], 30_000, seed=2):
        with contextlib.suppress(Malformed):
            assert isinstance(codec.decode(data), m.Message)
            decoded += 1
    assert decoded > 100, "the mutations no longer get past the framing"

"""The search for texts in a value, and for a local path near the top of a result."""

import pytest

from elastic_mpi.engine.texts import texts_in
from elastic_mpi.engine.worker.inspecting import inspect_shallowly

PATH = "/scratch/job/out.nc"


@pytest.mark.parametrize(
    "value",
    [
        [list(range(100_000)), {"out": PATH}],
        {f"column {n}": n for n in range(250)} | {"out": PATH},
        [{"values": list(range(30)), "more": {"out": PATH if n == 29 else n}} for n in range(30)],
    ],
)
def test_other_data_does_not_hide_a_path_near_the_top(value):
    def find_local(data):
        return PATH.encode() if PATH.encode() in data else None

    assert inspect_shallowly(value, find_local) == {"local": PATH.encode()}


def test_a_long_chain_is_given_up_at_the_limit():
    single = ["the end"]
    for _ in range(1000):
        single = [single]
    found = texts_in([single], 100)
    assert (found.texts, found.is_complete) == (set(), False)

"""Which files of a folder count as the inputs and the outputs of one task."""

import re
from types import SimpleNamespace

import pytest

from elastic_mpi.core.resume.folders import Exemption, inputs_among, own_outputs, shape_of


@pytest.mark.parametrize(
    ("name", "arguments", "sibling", "other"),
    [
        ("run_0003.csv", {"3"}, "run_12.csv", "run_all.csv"),
        ("wing/re=1.5.h5", {"wing", "in"}, "flap/re=-1e-05.h5", "flap/mesh.h5"),
        ("wing.csv", {"wing.csv"}, "flap.csv", "mesh.nc"),
        ("table[1].nc", set(), "table[2].nc", "table1.nc"),
        ("c/0/12", set(), "c/7/0", "c/zarr.json"),
    ],
)
def test_a_siblings_file_differs_only_in_numbers_and_arguments(name, arguments, sibling, other):
    shape = re.compile(shape_of(name, arguments))
    assert list(filter(shape.fullmatch, [name, sibling, other])) == [name, sibling]


@pytest.mark.parametrize(
    ("arguments", "own"),
    [({"3"}, ["003.nc", "all.nc"]), ({"other"}, ["003.nc", "004.nc", "all.nc"])],
)
def test_an_output_is_a_siblings_only_if_the_task_has_its_own_of_that_shape(arguments, own):
    assert own_outputs(["003.nc", "004.nc", "all.nc"], arguments) == own


def test_an_exemption_with_a_date_spares_only_later_files():
    dates = {"0.nc": 5, "1.nc": 6, "1.csv": 1, "grid": 9}
    files = {name: SimpleNamespace(changed=date) for name, date in dates.items()}
    assert list(inputs_among(files, [Exemption(".*nc", 5), Exemption(".*csv")])) == ["0.nc", "grid"]

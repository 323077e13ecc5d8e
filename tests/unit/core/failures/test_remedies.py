"""When a worker that still answers is replaced."""

import pytest

from elastic_mpi.core.failures.healing import Remedy, remedy_for_pause, remedy_for_task

HOUR = 3600


@pytest.mark.parametrize(
    ("waited", "is_saved", "spares", "remedy"),
    [
        (1, True, False, Remedy.WAIT),
        (2, True, False, Remedy.REPLACE),
        (2, False, False, Remedy.WAIT),
        (3, False, False, Remedy.REPLACE),
        (HOUR, True, True, Remedy.WAIT),
    ],
)
def test_a_task_is_ended_with_its_worker_last(waited, is_saved, spares, remedy):
    assert remedy_for_task(waited, is_saved=is_saved, spares_a_neighbour=spares) is remedy


@pytest.mark.parametrize(
    ("unsaved", "irreplaceable", "others_work", "remedy"),
    [
        (0, 0, True, Remedy.REPLACE),
        (2, 0, True, Remedy.NONE),
        (2, 0, False, Remedy.REPLACE),
        (2, 1, False, Remedy.NONE),
    ],
)
def test_a_pause_costs_results_only_if_nothing_else_goes_on(
    unsaved, irreplaceable, others_work, remedy
):
    found = remedy_for_pause(unsaved=unsaved, irreplaceable=irreplaceable, others_work=others_work)
    assert found is remedy

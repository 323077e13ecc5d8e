"""When a worker counts as frozen, and when one that answers is replaced."""

import dask
import pytest

from elastic_mpi.core.clock import AwakeClock
from elastic_mpi.core.failures.healing import Remedy, to_end_a_pause, to_end_a_task
from elastic_mpi.core.supervision.vitals import Signs, Vitals
from elastic_mpi.engine.scheduler.start import chosen_worker_ttl

HOUR = 3600


def first_objection(*, ttl=None, work_waits=True, **signs):
    """The second of it and its text, for a worker that is silent. A sign may depend on the time."""
    vitals = Vitals(ttl)
    signs = {"stopped": False, "progress": 1, "has_task": False, "in_call": False} | signs
    for now in range(HOUR):
        seen = Signs(**{name: at(now) if callable(at) else at for name, at in signs.items()})
        if objection := vitals.objection(seen, work_waits, now):
            return now, objection
    return None, ""


@pytest.mark.parametrize(
    ("case", "second", "said"),
    [
        ({}, 40, "with no task running"),
        ({"progress": lambda now: now}, None, ""),
        ({"progress": None}, None, ""),
        ({"has_task": True}, None, ""),
        ({"has_task": lambda now: now <= 500}, 540, "with no task running"),
        ({"has_task": True, "stopped": True}, 10, "was stopped"),
        ({"has_task": True, "stopped": lambda now: now % 9 > 0}, None, ""),
        ({"has_task": True, "ttl": 60}, 60, "worker-ttl"),
        ({"has_task": True, "ttl": 0.5}, 5, "worker-ttl"),
        ({"in_call": True}, 40, "silent"),
        ({"in_call": True, "work_waits": False}, 300, "silent"),
        ({"in_call": True, "work_waits": False, "ttl": 900}, 900, "worker-ttl"),
    ],
)
def test_what_counts_as_frozen(case, second, said):
    at, objection = first_objection(**case)
    assert at == second and said in objection


def test_the_awake_clock_leaves_out_a_suspension():
    clock = AwakeClock()
    times = [100, 100.25, 100.5, HOUR, HOUR + 0.25]
    assert [clock.read(now) for now in times] == [0, 0.25, 0.5, 0.5, 0.75]


@pytest.mark.parametrize(
    ("configured", "variable", "ttl"),
    [("5 minutes", False, None), ("5 minutes", True, 300), ("20s", False, 20), (None, False, None)],
)
def test_worker_ttl_applies_only_if_the_user_has_set_it(monkeypatch, configured, variable, ttl):
    if variable:
        monkeypatch.setenv("DASK_DISTRIBUTED__SCHEDULER__WORKER_TTL", configured)
    with dask.config.set({"distributed.scheduler.worker-ttl": configured}):
        assert chosen_worker_ttl() == ttl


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
    assert to_end_a_task(waited, is_saved=is_saved, spares_a_neighbour=spares) is remedy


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
    found = to_end_a_pause(unsaved=unsaved, irreplaceable=irreplaceable, others_work=others_work)
    assert found is remedy

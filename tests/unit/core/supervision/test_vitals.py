"""When a worker counts as frozen."""

import dask
import pytest

from elastic_mpi.core.pool.reasons import EndReason
from elastic_mpi.core.supervision.vitals import Signs, Vitals
from elastic_mpi.engine.scheduler.start import chosen_worker_ttl

HOUR = 3600


def first_death(*, ttl=None, work_waits=True, **signs):
    """Return when and why a silent worker is killed. A sign may be a function of the time."""
    vitals = Vitals(ttl)
    signs = {"stopped": False, "progress": 1, "has_task": False, "in_call": False} | signs
    for now in range(HOUR):
        seen = Signs(**{name: at(now) if callable(at) else at for name, at in signs.items()})
        if death := vitals.diagnose(seen, work_waits, now):
            return now, death.cause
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
    at, cause = first_death(**case)
    assert at == second and said in cause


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
    ("stopped", "ttl", "how"),
    [
        (True, None, EndReason.STOPPED),
        (False, 60, EndReason.TTL_EXCEEDED),
        (False, None, EndReason.FROZEN),
    ],
)
def test_each_way_of_freezing_has_its_own_ending(stopped, ttl, how):
    vitals = Vitals(ttl)
    signs = Signs(stopped, progress=1, has_task=False, in_call=False)
    assert vitals.diagnose(signs, True, 0) is None
    assert vitals.diagnose(signs, True, HOUR).how is how

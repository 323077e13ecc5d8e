"""Which signals count as a preemption."""

import signal

import pytest

from elastic_mpi.core.pool.reasons import Preemption
from elastic_mpi.site.processes import signals


@pytest.mark.parametrize("number", sorted({*signals.ENDINGS, signal.SIGALRM}))
def test_every_warning_but_ctrl_c_is_a_preemption(number):
    noted = signals.Signals()
    noted.received.append(number)
    assert noted.reason == f"it got {number.name}"
    assert isinstance(noted.reason, Preemption) == (number != signal.SIGINT)


def test_sigint_is_one_under_lsf(monkeypatch):
    monkeypatch.setattr(signals, "_IN_LSF", True)
    noted = signals.Signals()
    noted.received.append(signal.SIGINT)
    assert noted.reason is Preemption.SIGINT

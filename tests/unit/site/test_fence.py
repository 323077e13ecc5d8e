"""The kernel kills a fence's targets on time, whatever becomes of the process that has set it."""

import itertools
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from elastic_mpi.site.processes.fence import Fence


@pytest.mark.core
def test_a_fence_kills_a_stopped_group_by_its_deadline_unless_it_is_closed():
    with (
        subprocess.Popen(["sleep", "60"], process_group=0) as doomed,
        subprocess.Popen(["sleep", "60"], process_group=0) as spared,
    ):
        began = time.monotonic()
        fence, closed = Fence(began + 1), Fence(began + 1)
        fence.set_targets({-doomed.pid})
        closed.set_targets({-spared.pid})
        closed.close()
        fence.postpone(began + 3)
        doomed.send_signal(signal.SIGSTOP)
        assert not fence.has_fired
        assert doomed.wait(30) == -signal.SIGKILL
        assert 2 < time.monotonic() - began < 3.5
        assert fence.has_fired and spared.poll() is None
        fence.close()
        spared.kill()


def renew(fence, deadline, before_each_line):
    def trace(frame, event, argument):
        if event == "line":
            before_each_line()
        return trace

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        fence.postpone(deadline)
    finally:
        sys.settrace(earlier)


def suspend_while_renewing(line):
    """Stand still before that line until well after the deadline. Return whether it was reached."""
    with subprocess.Popen(["sleep", "60"], process_group=0) as target:
        lines = itertools.count()
        fence = Fence(time.monotonic() + 1)
        fence.set_targets({-target.pid})
        try:
            renew(fence, time.monotonic() + 1, lambda: next(lines) == line and time.sleep(2))
            assert target.wait(30) == -signal.SIGKILL
            assert fence.has_fired
        finally:
            fence.close()
            target.kill()
    return next(lines) > line


def test_a_suspension_at_any_line_of_a_renewal_kills_the_target_and_spares_the_guardian():
    with ThreadPoolExecutor(80) as threads:
        reached = list(threads.map(suspend_while_renewing, range(80)))
    assert reached[0] and not reached[-1]

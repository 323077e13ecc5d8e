"""The quicker forms of Dask's helpers give what Dask's own give."""

import copy
import functools
import itertools

import pytest
from distributed import core
from distributed.metrics import ContextMeter, context_meter
from distributed.worker_state_machine import ComputeTaskEvent, ExecuteSuccessEvent

from elastic_mpi.engine.compat.helpers import quicken_worker

pytestmark = pytest.mark.core


@pytest.fixture(autouse=True)
def quickened():
    quicken_worker()


def test_nested_timings_are_reported_alike():
    def reports_of(meter):
        reports, clock = [], itertools.count().__next__

        @meter("call", func=clock)
        def call(depth):
            if depth:
                call(depth - 1)
            context_meter.digest_metric("read", 100, "bytes")

        with context_meter.add_callback(lambda *report: reports.append(report)):
            with pytest.raises(KeyError), meter("outer", func=clock) as outer:
                call(2)
                with meter("steps", "count", func=clock), meter("overdrawn", func=clock):
                    context_meter.digest_metric("waited", 1.5, "seconds")
                raise KeyError
            context_meter.digest_metric("after", 1, "seconds")
        return reports, outer

    dasks = functools.partial(ContextMeter.meter, context_meter)
    assert type(context_meter.meter("ours")) is not type(dasks("theirs"))
    assert reports_of(context_meter.meter) == reports_of(dasks)


@pytest.mark.parametrize("kind", [ComputeTaskEvent, ExecuteSuccessEvent])
def test_an_event_is_copied_whole(kind):
    event = kind.dummy("key", stimulus_id="why")
    event.handled = 5.0
    twin = copy.copy(event)
    assert twin is not event and twin == event and twin.handled == 5.0


def test_handlers_are_told_apart():
    class Server:
        def plain(self): ...

        async def waiting(self): ...

    server = Server()
    handlers = [server.plain, server.waiting, functools.partial(server.waiting), print] * 2
    assert list(map(core.iscoroutinefunction, handlers)) == [False, True, True, False] * 2

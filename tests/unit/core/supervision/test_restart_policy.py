"""When a rank starts another worker, and when it gives up."""

from elastic_mpi.core.supervision.restarts import MAX_IDLE_DEATHS, RestartPolicy


def test_a_rank_gives_up_on_workers_that_die_by_themselves_but_not_on_those_that_tasks_kill():
    def delays(count, **end):
        restarts = RestartPolicy()
        return [restarts.delay(closed=False, lived=1, **end) for _ in range(count)]

    assert delays(100, joined=True, worked=True) == [0] * 100
    assert delays(3, joined=False, worked=False)[-1] is None
    *waits, last = delays(MAX_IDLE_DEATHS, joined=True, worked=False)
    assert last is None and waits == sorted(waits) and waits[0] < 0.1 < waits[-1]


def test_a_full_disk_is_waited_out_only_where_a_worker_has_run_before():
    restarts, failed = (
        RestartPolicy(),
        {"closed": False, "joined": False, "worked": False, "lived": 1},
    )
    assert [restarts.delay(**failed, disk_full=True) for _ in range(3)][-1] is None
    restarts.delay(closed=False, joined=True, worked=True, lived=1)
    assert all(restarts.delay(**failed, disk_full=True) for _ in range(100))

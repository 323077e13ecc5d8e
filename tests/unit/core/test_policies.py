"""The small pure decisions: pacing, restarting and the workers' environment."""

from elastic_mpi.core.placement.pacing import (
    free_slots,
    prefetch_depth,
    sections_for,
    tasks_per_move,
    worth_moving,
)
from elastic_mpi.core.supervision.restarts import MAX_IDLE_DEATHS, RestartPolicy
from elastic_mpi.site.processes import environment

GB = 10**9


def test_prefetch_is_deep_only_for_tasks_measured_as_quick_and_small():
    assert prefetch_depth(1e-5, 28) > 32
    assert prefetch_depth(-1, 28) == prefetch_depth(0.5, 28) == prefetch_depth(1e-5, GB) == 0


def test_resources_limit_free_slots_as_threads_do():
    assert free_slots(8, {"GPU": 1}, {"GPU": 2}) == free_slots(2, {}, {}) == 2
    assert free_slots(8, {"GPU": 1}, {}) == 0


def test_a_wrong_estimate_holds_a_task_only_for_a_few_transfers():
    assert not worth_moving(waited=0.1, still_to_wait=0.001, transfer=1)
    assert worth_moving(waited=3, still_to_wait=0.001, transfer=1)


def test_a_long_task_waits_only_if_a_better_section_is_expected():
    left = {"short": 10, "longer": 100}
    assert sections_for(50, left, False) == {"longer"}
    assert sections_for(500, left, True) == set()
    assert sections_for(500, left, False) == {"longer"}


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


def test_tasks_see_the_job_but_not_the_launcher():
    names = ["PMI_FD", "PMIX_RANK", "OMPI_COMM_WORLD_SIZE", "SLURM_PROCID", "SLURM_JOB_ID", "PATH"]
    assert environment.of_the_launcher(dict.fromkeys(names, "")) == names[:4]


def test_blas_threads_share_the_ranks_cpus_unless_the_user_has_chosen():
    assert set(environment.blas_threads({}, cpus=8, nthreads=2).values()) == {"4"}
    assert set(environment.blas_threads({"OMP_NUM_THREADS": "3"}, cpus=8, nthreads=8).values()) == {
        "3"
    }


def test_large_tasks_are_moved_one_at_a_time_however_quick():
    assert tasks_per_move(0.001, 100) > 100
    assert tasks_per_move(0.001, 10 * 2**20) == 1

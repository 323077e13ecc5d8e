import psutil
import pytest

from elastic_mpi.config.settings import Settings
from elastic_mpi.site.jobs.node_grants import Grant
from elastic_mpi.site.jobs.shares import (
    Allowance,
    Share,
    job_memory_in_use,
    read_allowance,
    share_of,
    within,
)

GIB = 2**30
NODE = Allowance(memory=64 * GIB)


def share(affinities, allowance=NODE, **settings):
    sets = [frozenset(cpus) for cpus in affinities]
    return share_of(Settings(**settings), local_affinities=sets, own=sets[0], allowance=allowance)


@pytest.mark.parametrize(
    ("affinities", "allowance", "nthreads"),
    [
        pytest.param([range(56)] * 56, NODE, 1, id="a rank for each core, unbound"),
        pytest.param([range(56)] * 7, NODE, 8, id="unbound"),
        pytest.param([range(4), range(4, 6)], NODE, 4, id="bound"),
        pytest.param([range(6)] * 3 + [range(6, 12)], NODE, 2, id="bound to sockets"),
        pytest.param([range(2)] * 8, NODE, 1, id="oversubscribed"),
        pytest.param([range(56)] * 2, Allowance(GIB, cpus=8), 4, id="a quota"),
        pytest.param([range(56)] * 2, Allowance(GIB, 8, cpus_per_rank=3), 3, id="cpus-per-task"),
    ],
)
def test_threads_are_the_ranks_share_of_the_cpus(affinities, allowance, nthreads):
    assert share(affinities, allowance).nthreads == nthreads


def test_only_a_limit_that_the_user_gave_is_hard():
    ranks = [range(4)] * 4
    assert share(ranks) == Share(1, 16 * GIB, 64 * GIB, None)
    assert share(ranks, memory_limit=GIB, nthreads=9) == Share(9, GIB, 64 * GIB, GIB)
    assert share(ranks, memory_limit=0.5) == Share(1, 32 * GIB, 64 * GIB, 32 * GIB)
    assert share(ranks, memory_limit=0) == Share(1, 0, 64 * GIB, None)


@pytest.mark.parametrize(
    ("allowance", "grant", "expected"),
    [
        pytest.param(NODE, Grant(4), Share(2, 2 * GIB, 64 * GIB, None), id="only slots are known"),
        pytest.param(NODE, Grant(4, 20 * GIB), Share(2, 10 * GIB, 20 * GIB, None), id="memory too"),
        pytest.param(Allowance(8 * GIB), Grant(4), Share(2, 4 * GIB, 8 * GIB, None), id="a cgroup"),
        pytest.param(NODE, Grant(), Share(32, 32 * GIB, 64 * GIB, None), id="no job"),
    ],
)
def test_a_small_job_does_not_split_the_whole_node(allowance, grant, expected):
    assert share([range(64)] * 2, within(allowance, grant, 64 * GIB, 64)) == expected


def lay_out(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


def test_cgroup_v2_limits_are_found_on_the_job_above_the_task(tmp_path):
    lay_out(
        tmp_path,
        {
            "cgroup": "0::/slurm/job_7/step_0/task_0",
            "mountinfo": f"35 24 0:30 / {tmp_path}/fs rw shared:9 - cgroup2 cgroup2 rw",
            "fs/slurm/job_7/step_0/task_0/memory.max": "max",
            "fs/slurm/job_7/step_0/task_0/cpu.max": "max 100000",
            "fs/slurm/job_7/memory.max": 5000,
            "fs/slurm/job_7/cpu.max": "250000 100000",
            "fs/slurm/job_7/memory.stat": "anon 300\nfile 900\nshmem 40",
            "fs/slurm/job_8/memory.max": 10,
        },
    )
    assert read_allowance({}, tmp_path) == Allowance(5000, 2.5)
    assert (job_memory_in_use(5000, tmp_path), job_memory_in_use(6000, tmp_path)) == (340, 0)


def test_cgroup_v1_limits_are_found_in_a_container(tmp_path):
    lay_out(
        tmp_path,
        {
            "cgroup": "5:memory:/box/1\n4:cpu,cpuacct:/box/1",
            "mountinfo": f"1 0 0:1 /box/1 {tmp_path}/memory rw - cgroup cgroup rw,memory\n"
            f"2 0 0:2 /box/1 {tmp_path}/cpu rw - cgroup cgroup rw,cpu,cpuacct",
            "memory/memory.limit_in_bytes": 7000,
            "cpu/cpu.cfs_quota_us": 300000,
            "cpu/cpu.cfs_period_us": 100000,
        },
    )
    assert read_allowance({}, tmp_path) == Allowance(7000, 3)


def test_slurms_variables_count_where_no_cgroup_enforces_them(tmp_path):
    job = {"SLURM_MEM_PER_CPU": "10", "SLURM_CPUS_ON_NODE": "8", "SLURM_CPUS_PER_TASK": "2"}
    assert read_allowance(job, tmp_path) == Allowance(80 * 2**20, 8, 2)
    assert read_allowance({"SLURM_MEM_PER_NODE": "50"}, tmp_path).memory == 50 * 2**20
    whole_node = read_allowance({"SLURM_MEM_PER_NODE": "0"}, tmp_path)
    assert whole_node == Allowance(psutil.virtual_memory().total)

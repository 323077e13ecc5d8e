import pytest

from elastic_mpi.site.batch import Allocation, current_allocation


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"JOB_CPUS_PER_NODE": "72(x2),36"}, Allocation("7/0", 180, None)),
        ({"JOB_CPUS_PER_NODE": "4", "RESTART_COUNT": "2"}, Allocation("7/2", 4, None)),
        ({"JOB_START_TIME": "1790000000"}, Allocation("7/0", 0, 1_790_000_000)),
        ({"JOB_START_TIME": "Unknown"}, Allocation("7/0", 0, None)),
    ],
)
def test_an_allocation_is_read_from_the_jobs_environment(monkeypatch, variables, expected):
    assert current_allocation() is None
    for name, value in {"JOB_ID": "7", **variables}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert current_allocation() == expected

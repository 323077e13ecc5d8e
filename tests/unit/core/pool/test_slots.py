import pytest
from hypothesis import given
from hypothesis import strategies as st

from elastic_mpi.config.settings import Settings
from elastic_mpi.core.pool.slots import GPU_VARIABLES, gpus_in, own_cpus
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.section.startup.slots import find_slot, own_usable_devices

CUDA, ROCR, HIP, ORDINAL = GPU_VARIABLES


@pytest.mark.parametrize(
    ("environ", "is_amd", "each", "expected"),
    [
        ({CUDA: "4,5,6,7"}, False, 2, {CUDA: "6,7"}),
        ({CUDA: "GPU-8932f937, MIG-c2a1/1/0"}, False, 1, {CUDA: "MIG-c2a1/1/0"}),
        ({CUDA: "3,2"}, False, 0.25, {CUDA: "2"}),
        ({CUDA: "3"}, False, 1 / 3, {CUDA: "3"}),
        ({CUDA: "", ROCR: "GPU-a,GPU-b"}, True, 1, {ROCR: "GPU-b"}),
        ({HIP: "2,3"}, True, 1, {HIP: "3"}),
        ({ROCR: "4,5,6", HIP: "0,2"}, True, 1, {ROCR: "6", HIP: "0"}),
        # Slurm sets these three alike, for either make.
        (
            dict.fromkeys([CUDA, ROCR, ORDINAL], "2,3"),
            True,
            1,
            {ROCR: "3", CUDA: "0", ORDINAL: "0"},
        ),
        (dict.fromkeys([CUDA, ROCR], "2,3"), False, 1, {CUDA: "3", ROCR: "3"}),
    ],
)
def test_the_second_workers_devices(environ, is_amd, each, expected):
    assert gpus_in(environ, is_amd=is_amd).of_workers([1], each).variables() == expected


@pytest.fixture
def slots(monkeypatch):
    def find(workers, devices, **settings):
        for name in GPU_VARIABLES:
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv(CUDA, devices)
        reaches = [own_usable_devices()] * workers
        return [find_slot(Settings.load(**settings), reaches, n, "n1", 1) for n in range(workers)]

    return find


@pytest.mark.parametrize(
    ("workers", "devices", "each", "words"),
    [
        (3, "0,1", "1", "for 3 workers on n1 needs more than the 2 GPUs in sight"),
        (2, "0,1,2", "2", "needs more than the 3 GPUs"),
        (4, "0", "0.33", "needs more than the 1 GPU"),
        (1, "NoDevFiles", "0.5", "CUDA_VISIBLE_DEVICES names none"),
    ],
)
def test_too_few_devices(slots, workers, devices, each, words):
    assert words in slots(workers, devices, gpus_per_worker=each)[0].problem
    assert not any(found.problem for found in slots(workers - 1, devices, gpus_per_worker=each))


def test_resources_alone_change_nothing_but_warn(slots):
    first, _ = slots(2, "0,1", resources="GPU=1")
    assert first.slot.gpus.variables() == {} and "share all their GPUs" in first.warning
    assert slots(1, "0,1", resources="GPU=1")[0].warning is None


@pytest.mark.parametrize("text", ["0", "1.5", "-1", "all", "1/0"])
def test_a_share_is_whole_or_less_than_one(text):
    with pytest.raises(ElasticMPIError, match="a fraction like"):
        Settings.load(gpus_per_worker=text)


@given(st.integers(1, 64), st.integers(1, 64))
def test_cpus_are_shared_only_if_they_are_too_few(count, ranks):
    cpus = list(range(100, 100 + count))
    parts = [own_cpus(cpus, rank, ranks) for rank in range(ranks)]
    everything = [cpu for part in parts for cpu in part]
    assert set(everything) == set(cpus) and len(everything) == max(count, ranks)
    assert max(map(len, parts)) - min(map(len, parts)) <= 1

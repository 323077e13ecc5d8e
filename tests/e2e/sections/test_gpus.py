"""Sharing out GPUs by their variables, which needs no GPU."""

import asyncio
import os

import pytest
from distributed import Nanny
from distributed.core import Server
from harness.waiting import TIMEOUT

import elastic_mpi

pytestmark = pytest.mark.core

PRELOAD = """
import os, elastic_mpi
def dask_setup(worker):
    usual = os.environ.get("OMPI_COMM_WORLD_LOCAL_RANK") or os.environ["MPI_LOCALRANKID"]
    worker.seen = elastic_mpi.local_rank(), int(usual), os.environ["CUDA_VISIBLE_DEVICES"]
"""


class LikeCUDAWorker(Server):
    """A stand-in with the shape of dask-cuda's class, which cannot start without a GPU."""

    def __init__(self, scheduler, name=None, resources=None, worker_port=None, **kwargs):
        amounts = dict(pair.split("=") for pair in resources.replace(",", " ").split())
        self.nannies = [
            Nanny(
                scheduler,
                name=f"{name}-{device}",
                resources={key: float(amount) for key, amount in amounts.items()},
                env={"CUDA_VISIBLE_DEVICES": device},
                worker_port=worker_port,
                **kwargs,
            )
            for device in os.environ["CUDA_VISIBLE_DEVICES"].split(",")
        ]

    def __await__(self):
        return asyncio.gather(*self.nannies).__await__()

    async def finished(self):
        await asyncio.gather(*(nanny.finished() for nanny in self.nannies))

    async def close(self, timeout=5):
        await asyncio.gather(*(nanny.close(timeout=timeout) for nanny in self.nannies))


def test_each_worker_has_its_own_devices_before_its_preloads_run(pool):
    (pool.folder / "pick.py").write_text(PRELOAD)
    flags, env = ["--preload", "pick.py", "--gpus-per-worker"], {"CUDA_VISIBLE_DEVICES": "4,5,6,7"}
    pool.section("head", 3, *flags, "2", env=env, leads=True)
    client = pool.client(workers=2)
    seen = client.run(lambda dask_worker: dask_worker.seen).values()
    assert sorted(seen) == [(0, 1, "4,5"), (1, 2, "6,7")]  # Rank 0 is the coordinator.
    assert client.submit(elastic_mpi.local_rank, resources={"GPU": 2}).result(TIMEOUT) in (0, 1)

    greedy = pool.section("greedy", 2, *flags, "3", env=env)
    assert greedy.wait() != 0 and greedy.output.count("needs more than the 4 GPUs") == 1
    pool.section("crowded", 2, "--resources", "GPU=1").wait_for_output("share all their GPUs")


def test_a_class_like_dask_cudas_starts_works_and_closes(pool):
    scratch = pool.folder / "scratch"
    (theirs := scratch / "dask-scratch-space" / "theirs").mkdir(parents=True)
    pool.coordinator()
    flags = ["--worker-class", f"{__name__}.LikeCUDAWorker", "--local-directory", scratch]
    env = {"CUDA_VISIBLE_DEVICES": "7"}
    section = pool.section("cuda", 1, *flags, "--gpus-per-worker", "1", env=env)
    client = pool.client(workers=1)
    future = client.submit(os.getenv, "CUDA_VISIBLE_DEVICES", resources={"GPU": 1})
    assert future.result(TIMEOUT) == "7"
    assert pool.cli("stop").code == 0 and section.wait() == 0
    assert "Traceback" not in section.output and theirs.exists()

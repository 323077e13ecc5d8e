"""Each task has a GPU to itself. It only names the device, so it also runs where there is none:

CUDA_VISIBLE_DEVICES=0,1,2,3 elastic-mpi run --gpus-per-worker 1 gpu_tasks.py
"""

import os

from distributed import Client


def train(seed):
    """CuPy, PyTorch and JAX would see just this device, as their device 0."""
    return os.environ.get("CUDA_VISIBLE_DEVICES") or os.environ["ROCR_VISIBLE_DEVICES"]


if __name__ == "__main__":
    with Client() as client:
        devices = client.gather(client.map(train, range(8), resources={"GPU": 1}))
    for seed, device in enumerate(devices):
        print(f"Seed {seed} ran on GPU {device}.")

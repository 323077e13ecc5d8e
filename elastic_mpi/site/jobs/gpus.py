"""Finds the GPUs that this process may use, and says so if they do not suffice."""

from __future__ import annotations

import os
import re
from pathlib import Path

from elastic_mpi.core.pool.slots import CUDA, ROCR, Gpus, gpus_in
from elastic_mpi.core.text import counted
from elastic_mpi.site.jobs.batch import output_of

RESOURCE = "GPU"
_AMD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")


def visible_gpus() -> Gpus:
    """Return the GPUs that the environment names, or else all that are installed."""
    named = gpus_in(os.environ, is_amd=os.path.exists("/dev/kfd"))
    return _installed() if named is None else named


def has_per_rank_gpus() -> bool:
    """Return whether srun has given each rank its own GPUs, which may all be numbered from 0."""
    per_task = "gpu" in os.environ.get("SLURM_TRES_PER_TASK", "")
    return per_task or "SLURM_GPUS_PER_TASK" in os.environ


def _installed() -> Gpus:
    if listed := output_of("nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader", timeout=60):
        return Gpus(tuple(listed.split()), (CUDA,))
    count = sum(map(_is_a_gpu, _AMD_NODES.glob("*/properties")))
    return Gpus(tuple(map(str, range(count))), (ROCR,) if count else ())


def _is_a_gpu(properties: Path) -> bool:
    try:
        return bool(re.search(r"^simd_count [1-9]", properties.read_text(), re.MULTILINE))
    except OSError:  # The GPU is another job's.
        return False


def shortage(gpus: Gpus, each: float, workers: int, host: str) -> str | None:
    """Return the problem if there are too few GPUs to give every worker `each`."""
    if gpus.enough_for(each) >= workers:
        return None
    wanted = f"--gpus-per-worker {each:g} for {counted(workers, 'worker')} on {host}"
    if not gpus.ids:
        why = f"{gpus.named_by[0]} names none" if gpus.named_by else "no driver lists one"
        return f"{wanted} needs a GPU, and {why}. Ask the batch system for some, as with --gpus."
    return (
        f"{wanted} needs more than the {counted(len(gpus.ids), 'GPU')} in sight "
        f"({gpus.named_by[0]}: {','.join(gpus.ids)}). Ask for more, start fewer ranks there, or "
        "let workers share a GPU with a fraction such as --gpus-per-worker 0.5."
    )


def sharing_warning(workers: int, host: str) -> str:
    return (
        f"The {workers} workers on {host} share all their GPUs, so tasks will crowd onto the "
        f"first. --resources {RESOURCE}= only counts tasks. --gpus-per-worker gives each worker "
        "its own."
    )

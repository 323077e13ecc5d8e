"""Divides a node's cores and GPUs among its workers."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

CUDA = "CUDA_VISIBLE_DEVICES"
ROCR = "ROCR_VISIBLE_DEVICES"
GPU_VARIABLES = (CUDA, ROCR, "HIP_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")
_NO_DEVICE = ("", "-1", "NoDevFiles", "none", "void")


class Gpus(Struct, frozen=True):
    """A set of GPUs, and the environment variables through which a process is given them."""

    ids: tuple[str, ...] = ()  # These are indices or UUIDs.
    named_by: tuple[str, ...] = ()
    # AMD's runtime applies these after ROCR's variable, to the devices that it has left.
    counted_by: tuple[str, ...] = ()

    def variables(self) -> dict[str, str]:
        named = ",".join(self.ids)
        counted = ",".join(map(str, range(len(self.ids))))
        return dict.fromkeys(self.named_by, named) | dict.fromkeys(self.counted_by, counted)

    def enough_for(self, each: float) -> int:
        """Return how many workers can have `each` of these GPUs."""
        return len(self.ids) // int(each) if each >= 1 else len(self.ids) * _sharers(each)

    def of_workers(self, workers: Iterable[int], each: float) -> Gpus:
        """Return the GPUs of these workers. Workers that share devices are spread over all."""
        count = max(1, int(each))
        places = (worker * count + n for worker in workers for n in range(count))
        return self.only(self.ids[place % len(self.ids)] for place in places)

    def only(self, ids: Iterable[str]) -> Gpus:
        return replace(self, ids=tuple(dict.fromkeys(ids)))


class Slot(Struct, frozen=True):
    """The cores and GPUs that one rank brings to a task that has reserved it."""

    host: str  # This is the machine's own name.
    node: str  # This is the batch system's name for it, where that is known.
    local_rank: int  # This counts the section's workers on that node.
    cpus: tuple[int, ...]
    cores: int  # This is its share, which is less than `cpus` if other jobs may use those too.
    gpus: Gpus = Gpus()
    sets_threads: bool = True  # This is false if the user has chosen OMP_NUM_THREADS.
    # If srun started the rank, this is its --mpi, or "" for the site's default.
    srun_mpi: str | None = None
    ip: str = ""  # This is its worker's address.


def _sharers(each: float) -> int:
    return math.floor(1 / each + 0.01)  # Both 0.333 and 0.334 are a third.


def gpus_in(environ: Mapping[str, str], *, is_amd: bool) -> Gpus | None:
    """Return the GPUs that the environment allows, or None if no variable restricts them."""
    given = {name: environ[name].split(",") for name in GPU_VARIABLES if name in environ}
    words = {name: [word.strip() for word in ids] for name, ids in given.items()}
    kept = {name: [word for word in ids if word not in _NO_DEVICE] for name, ids in words.items()}
    lists = {name: ids for name, ids in kept.items() if ids}
    if not lists:
        return Gpus(named_by=tuple(given)) if given else None
    outer = (ROCR,) if is_amd else (ROCR, CUDA)
    counted_by = tuple(name for name in lists if ROCR in lists and name not in outer)
    named_by = tuple(name for name in lists if name not in counted_by)
    ids = lists[named_by[0]]
    if counted_by and named_by == (ROCR,):
        picks = lists[counted_by[0]]
        if all(pick.isdecimal() and int(pick) < len(ids) for pick in picks):
            ids = [ids[int(pick)] for pick in picks]
    return Gpus(named_by=named_by, counted_by=counted_by).only(ids)


def own_cpus(cpus: Sequence[int], position: int, sharers: int) -> tuple[int, ...]:
    """Return one rank's equal part of the `cpus` that `sharers` ranks may all run on."""
    if len(cpus) < sharers:
        return (cpus[position % len(cpus)],)
    return tuple(cpus[position * len(cpus) // sharers : (position + 1) * len(cpus) // sharers])

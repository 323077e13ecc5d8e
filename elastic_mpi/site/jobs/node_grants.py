"""Reads what a job of PBS, LSF or Grid Engine was given on each node. Slurm tells each node.

Their lists of nodes exist only on a job's first node, so one rank reads them for all.
"""

from __future__ import annotations

import contextlib
import os
import re
import resource
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from elastic_mpi.config.units import parse_size
from elastic_mpi.site.jobs import batch

ANY_HOST = ""


class Grant(NamedTuple):
    """The CPUs and the bytes of memory that a job was given on one node. 0 means unknown."""

    cpus: int = 0
    memory: int = 0


Grants = Mapping[str, Grant]  # The key is the first part of the host's name.


def grant_on(host: str, grants: Grants) -> Grant:
    return grants.get(_short(host)) or grants.get(ANY_HOST, Grant())


def read_grants(environ: Mapping[str, str] = os.environ) -> Grants:
    match batch.current_job(environ):
        case batch.BatchJob(id=job, system="pbs"):
            return _from_qstat(job) or _from_node_file(environ)
        case batch.BatchJob(system="lsf"):
            words = environ.get("LSB_MCPU_HOSTS", "").split()
            slots = _summed(list(zip(words[::2], words[1::2], strict=False)))
            return {host: Grant(cpus) for host, cpus in slots.items()}
        case batch.BatchJob(system="sge"):
            rows = [line.split() for line in _text_of(environ.get("PE_HOSTFILE")).splitlines()]
            slots = _summed([(row[0], row[1]) for row in rows if len(row) > 1])
            slots = slots or _summed([(ANY_HOST, environ["NSLOTS"])])
            # Grid Engine makes this limit of h_vmem, for all of a node's slots, and applies it to
            # the sum.
            memory = max(0, resource.getrlimit(resource.RLIMIT_AS)[1]) if len(slots) == 1 else 0
            return {host: Grant(cpus, memory) for host, cpus in slots.items()}
    return {}


def _from_qstat(job: str) -> Grants:
    """Parse PBS's exec_vnode, such as (n1[0]:ncpus=4:mem=8388608kb+n1[1]:ncpus=4)+(n2:ncpus=8)."""
    answer = (batch.output_of("qstat", "-f", job) or "").replace("\n\t", "")
    vnodes = re.search(r"^\s*exec_vnode = (\S+)", answer, re.MULTILINE)
    grants: dict[str, Grant] = {}
    for vnode in vnodes[1].split("+") if vnodes else ():
        name, *amounts = vnode.strip("()").split(":")
        given = dict(amount.partition("=")[::2] for amount in amounts)
        with contextlib.suppress(ValueError):
            memory = parse_size(given.get("mem", "0").removesuffix("b"))  # Its kb is 1,024 bytes.
            host = _short(name)
            so_far = grants.get(host, Grant())
            grants[host] = Grant(so_far.cpus + int(given.get("ncpus", 0)), so_far.memory + memory)
    return grants


def _from_node_file(environ: Mapping[str, str]) -> Grants:
    """Read PBS's node file, with a line for each rank. NCPUS is of one of a node's chunks."""
    chunk = _number(environ.get("NCPUS", ""))
    ranks = Counter(map(_short, _text_of(environ.get("PBS_NODEFILE")).split()))
    return {host: Grant(max(chunk, count)) for host, count in {ANY_HOST: 0, **ranks}.items()}


def _summed(slots: list[tuple[str, str]]) -> Counter[str]:
    total: Counter[str] = Counter()
    for host, count in slots:
        total[_short(host)] += _number(count)
    return total


def _number(text: str) -> int:
    return int(text) if text.isdecimal() else 0


def _short(host: str) -> str:
    return re.split(r"[.\[]", host.lower())[0]


def _text_of(path: str | None) -> str:
    try:
        return Path(path).read_text(errors="replace") if path else ""
    except OSError:  # The first rank is on another node, or in a container.
        return ""

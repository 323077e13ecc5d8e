"""Defines every setting once. The flags, `--help` and docs/reference.md are made from this file.

A value comes from its flag or argument, else `DASK_ELASTIC_MPI__*`, else the `elastic-mpi`
section of Dask's YAML files, else the default.
"""

from __future__ import annotations

import copy
import difflib
import enum
import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, TypeVar

from elastic_mpi.config import values as v
from elastic_mpi.errors import CRLF_ADVICE, ElasticMPIError

logger = logging.getLogger(__name__)

T = TypeVar("T")

POOL = "Pool"
NETWORK = "Network"
WORKERS = "Workers"
FAILURES = "Failures and endings"
KEEPING = "Kept results"
FLEET = "Fleet"

# Dask and dask-mpi take an empty value of these for none, and scripts pass them on that way.
_UNSET_IF_EMPTY = {
    "scheduler_address",
    "interface",
    "host",
    "protocol",
    "scheduler_port",
    "worker_port",
    "dashboard_address",
    "local_directory",
}


class For(enum.Flag):
    """The purpose of a setting, which decides which commands take it, and who inherits it."""

    COORDINATOR = enum.auto()
    WORKER = enum.auto()  # The sections that a fleet starts inherit these.
    ADDRESS = enum.auto()  # These say where a process listens, so no other host may inherit them.
    SECTION = enum.auto()
    STANDBY = enum.auto()
    FLEET = enum.auto()
    LOCAL_FLEET = enum.auto()


@dataclass(frozen=True)
class Definition:
    """All that is known of a setting apart from its value."""

    default: Any
    kind: v.Kind
    group: str
    purpose: For
    help: str
    shown: str | None  # This is the default in words, where its value would not say it.
    opposite: str | None  # This is a switch's other flag, where that is not --no-NAME.


def _define(
    default: T,
    kind: v.Kind,
    group: str,
    purpose: For,
    help: str,
    shown: str | None = None,
    opposite: str | None = None,
) -> T:
    metadata = {"definition": Definition(default, kind, group, purpose, help, shown, opposite)}
    return field(default_factory=lambda: copy.copy(default), metadata=metadata)


@dataclass(frozen=True)
class Settings:
    """The parsed settings, in seconds, bytes and absolute paths. Make one with `load`."""

    # fmt: off
    scheduler_file: Path | None = _define(None, v.PATH, POOL, For.COORDINATOR | For.WORKER,
        "The file through which jobs, scripts and commands find the pool. Put it on a file system "
        "that all nodes share.", "scheduler.json")
    scheduler_address: str | None = _define(None, v.ADDRESS, POOL, For.SECTION,
        "The coordinator's address, to join a pool without its scheduler file.")
    scheduler: bool = _define(True, v.SWITCH, POOL, For.SECTION,
        "Run the pool's coordinator on one rank of this section. With --no-scheduler the section "
        "joins a pool whose coordinator runs elsewhere.")
    standby: bool = _define(False, v.SWITCH, POOL, For.STANDBY,
        "Start a coordinator whenever the pool has none, so that any job may be preempted. Every "
        "rank of the section runs a worker.")
    scheduler_rank: int = _define(0, v.COUNT, POOL, For.SECTION,
        "The rank that runs the coordinator.")
    exclusive_workers: bool = _define(True, v.SWITCH, POOL, For.SECTION,
        "By default the coordinator's rank runs no worker. With --inclusive-workers it runs one.",
        opposite="--inclusive-workers")
    name: str = _define("dask_mpi", v.NAME, POOL, For.SECTION,
        "The section's name, which status shows. Its workers are called NAME-RANK.")

    interface: str | None = _define(None, v.NAME, NETWORK, For.ADDRESS,
        "The network interface to listen on, such as ib0.", "Dask's choice")
    host: str | None = _define(None, v.NAME, NETWORK, For.ADDRESS,
        "The host name or IP address to listen on, in place of --interface.")
    protocol: str = _define("elastic-mpi", v.PROTOCOL, NETWORK, For.ADDRESS,
        "With elastic-mpi every connection checks your key, tls also encrypts, and tcp is open to "
        "anyone. Sections use the coordinator's protocol.", "elastic-mpi, or tls with TLS files")
    scheduler_port: int | None = _define(None, v.PORT, NETWORK, For.COORDINATOR,
        "The port on which the coordinator listens for clients and workers.", "any free one")
    control_port: str | None = _define(None, v.PORTS, NETWORK, For.COORDINATOR,
        "The port on which the coordinator listens for ranks and commands. Given a range such as "
        "9000:9100, it takes a free one.", "any free one")
    worker_port: str | None = _define(None, v.PORTS, NETWORK, For.WORKER,
        "The port on which a worker listens. With several ranks on a node, give a range such as "
        "9000:9100.", "any free one")
    dashboard: bool = _define(True, v.SWITCH, NETWORK, For.COORDINATOR,
        "Serve Dask's dashboard, if bokeh is installed.")
    dashboard_address: str | None = _define(None, v.HTTP_ADDRESS, NETWORK, For.COORDINATOR,
        "Where the dashboard and the metrics listen. On loopback only you can read them. With "
        ":8787 anyone on the network can. Separate several addresses with commas.",
        "127.0.0.1:8787")
    tls_ca_file: Path | None = _define(None, v.PATH, NETWORK, For.COORDINATOR | For.WORKER,
        "The certificate authority for TLS, in PEM format.")
    tls_cert: Path | None = _define(None, v.PATH, NETWORK, For.COORDINATOR | For.WORKER,
        "The certificate for TLS, in PEM format.")
    tls_key: Path | None = _define(None, v.PATH, NETWORK, For.COORDINATOR | For.WORKER,
        "The private key for TLS, if it is not in the certificate's file.")

    nthreads: int | None = _define(None, v.POSITIVE, WORKERS, For.WORKER,
        "Threads in each worker.", "the rank's share of the CPUs")
    memory_limit: int | float | None = _define(None, v.MEMORY, WORKERS, For.WORKER,
        "Memory for each worker: a size, a fraction of the job's memory on the node, or 0 for no "
        "limit. With auto a worker spills to disk as it nears its share of the job's memory, and "
        "is killed only when the whole job nears its limit.", "auto")
    local_directory: Path | None = _define(None, v.PATH, WORKERS, For.WORKER,
        "Where workers spill and keep scratch files. Use a node-local disk.",
        "Dask's temporary directory")
    resources: dict[str, float] = _define({}, v.RESOURCES, WORKERS, For.WORKER,
        "What each worker offers to tasks that ask for resources, such as GPU=1.")
    gpus_per_worker: float | None = _define(None, v.GPUS, WORKERS, For.WORKER,
        "Give each worker this many of the job's GPUs on its node, and as much of the resource "
        "GPU. With a fraction such as 0.5, workers share a GPU.", "every worker sees all")
    preload: tuple[str, ...] = _define((), v.PRELOADS, WORKERS, For.WORKER,
        "A module or file that each worker loads at start-up. May be repeated.")
    nanny: bool = _define(True, v.SWITCH, WORKERS, For.WORKER,
        "By default each rank runs its worker as a child process, and replaces it after a crash. "
        "With --no-nanny the worker runs in the rank's own process, so tasks can use MPI's "
        "COMM_WORLD, but a crash ends the section, as do 5 minutes of silence.")
    worker_class: str = _define("distributed.Nanny", v.NAME, WORKERS, For.WORKER,
        "The worker to run, as a subclass of distributed.Worker. The rank restarts it after a "
        "crash, as Dask's Nanny would.")
    worker_options: dict[str, Any] = _define({}, v.OPTIONS, WORKERS, For.WORKER,
        "Arguments for the worker class, as a JSON object. They override the flags.")

    death_timeout: float = _define(600.0, v.PERIOD, FAILURES, For.COORDINATOR | For.WORKER,
        "How long a section waits for a coordinator, at its start or after losing one. The "
        "coordinator's own value is how long it and a disconnected client wait for each other.",
        "10m")
    lost_after: float = _define(20.0, v.PERIOD, FAILURES, For.COORDINATOR,
        "How long a rank may be silent before its tasks are killed and run elsewhere, and a "
        "coordinator before a standby takes over.")
    max_losses: int = _define(20, v.COUNT, FAILURES, For.COORDINATOR,
        "Fail a task once this many sections have vanished, for no known reason, while it ran in "
        "them. 0 for no limit.")
    ban_time: float = _define(3600.0, v.DURATION, FAILURES, For.COORDINATOR,
        "How long the pool avoids a host on which tasks keep failing that succeed elsewhere. 0 "
        "never bans a host.", "1h")
    task_timeout: float | None = _define(None, v.PERIOD, FAILURES, For.COORDINATOR,
        "How long one attempt of a task may run. A section's value overrides the coordinator's, "
        "and dask.annotate(timeout=...) overrides both.", "no limit")
    walltime: float | None = _define(None, v.PERIOD, FAILURES, For.WORKER,
        "How long the section may run. Shortly before the end it stops taking tasks, saves its "
        "results and leaves.", "the batch job's")
    grace: float | None = _define(None, v.DURATION, FAILURES, For.WORKER,
        "How long running tasks may take to finish once their section has been warned or told to "
        "leave.", "until the job's end if that is known, else 10m")
    idle_exit: float | None = _define(None, v.PERIOD, FAILURES, For.WORKER,
        "The section leaves after this long without work.", "never")
    idle_timeout: float | None = _define(None, v.PERIOD, FAILURES, For.COORDINATOR,
        "The whole pool stops after this long without work.", "never")

    keep: bool = _define(True, v.SWITCH, KEEPING, For.COORDINATOR,
        "Copy finished results out of their job, so that a preemption does not lose them.")
    keep_limit: int | None = _define(None, v.SIZE_OR_AUTO, KEEPING, For.COORDINATOR,
        "The most disk space for kept results, checkpoints and the data of shuffles. With auto it "
        "is half of what the disk and your quota would have free without them.", "auto")
    state_dir: Path | None = _define(None, v.PATH, KEEPING, For.COORDINATOR,
        "The state folder, which holds kept results and the pool's history. All nodes should see "
        "it.", "the scheduler file's name plus .state")
    shuffle: str = _define("files", v.SHUFFLE, KEEPING, For.COORDINATOR,
        "With files, the data of shuffles, joins and rechunks goes through the state folder and "
        "survives a preemption. p2p is Dask's own method, which starts again whenever a worker "
        "leaves.")
    resume: bool = _define(False, v.SWITCH, KEEPING, For.COORDINATOR,
        "When a script that has not succeeded is run again, reuse its results for the tasks that "
        "have not changed.")
    cache: bool = _define(False, v.SWITCH, KEEPING, For.COORDINATOR,
        "As --resume, but reuse results after a success too, so that a change recomputes only what "
        "depends on it.")

    sbatch: tuple[Path, ...] | None = _define(None, v.SCRIPTS, FLEET, For.FLEET,
        "A Slurm job script that starts one section. The pool submits it unchanged, and replaces "
        "jobs that end. May be repeated, and earlier scripts are preferred.")
    sections: tuple[tuple[int, int], ...] | None = _define(None, v.SPANS, FLEET, For.FLEET,
        "How many sections to keep running. With MIN:MAX the number grows and shrinks with the "
        "work that waits. Give it once for all job scripts, or once for each.",
        "1 for each job script, or 2 under run without one")
    fallback_after: float = _define(120.0, v.PERIOD, FLEET, For.FLEET,
        "With several job scripts, how long a job may wait in the queue before a later script is "
        "submitted to do its work.", "2m")
    ranks: int = _define(2, v.POSITIVE, FLEET, For.LOCAL_FLEET,
        "Ranks in each section that is started on this machine, without --sbatch.")
    preempt_every: float | None = _define(None, v.PERIOD, FLEET, For.LOCAL_FLEET,
        "Kill and replace a section on this machine this often, to rehearse preemption.", "never")
    join_timeout: float = _define(300.0, v.PERIOD, FLEET, For.FLEET,
        "How long a running job may take to join before it is replaced. Time in the queue does "
        "not count.", "5m")
    # fmt: on

    @classmethod
    def load(cls, **given: Any) -> Settings:
        """Read and check the given values, raw or parsed. `None` means not given."""
        if unknown := sorted(given.keys() - DEFINITIONS.keys()):
            raise ElasticMPIError(_no_such_setting(unknown[0], unknown[0]))
        given = {name: raw for name, raw in given.items() if _is_set(name, raw)}
        sourced = {name: (_source(name), raw) for name, raw in _configured().items()}
        sourced |= {name: (flag_of(name), raw) for name, raw in given.items()}
        for one, other in (("interface", "host"), ("host", "interface")):
            if one in given and other not in given:
                sourced.pop(other, None)  # A flag wins over a site's default for the other.
        spans = sourced.pop("sections", None)
        parsed = {name: read(DEFINITIONS[name].kind, *pair) for name, pair in sourced.items()}
        if spans:
            parsed["sections"] = _read_sections(*spans, scripts=len(parsed.get("sbatch", ())))
        for name in ("nthreads", "memory_limit"):  # The rank needs these two, as its worker does.
            if name in parsed.get("worker_options", {}):
                raw = parsed["worker_options"].pop(name)
                parsed[name] = read(DEFINITIONS[name].kind, f"{name} in --worker-options", raw)
        if parsed.keys() & {"tls_ca_file", "tls_cert", "tls_key"}:
            parsed.setdefault("protocol", "tls")
        if parsed.keys() >= {"interface", "host"}:
            raise ElasticMPIError("--interface and --host both say where to listen. Give only one.")
        return cls(**parsed)

    @property
    def state_folder(self) -> Path | None:
        if self.state_dir or not self.scheduler_file:
            return self.state_dir
        return Path(f"{self.scheduler_file}.state")

    @property
    def reuses(self) -> bool:
        """Return whether tasks may take the results that equal tasks have left."""
        return self.resume or self.cache

    @property
    def reuse_flag(self) -> str:
        return flag_of("cache" if self.cache else "resume")

    @property
    def scripts(self) -> tuple[Path, ...]:
        return self.sbatch or ()

    def bounds_of(self, script: int, default: int) -> tuple[int, int]:
        """Return the least and the most sections for the job script with this index."""
        spans = self.sections or ((default, default),)
        return spans[min(script, len(spans) - 1)]

    def as_flags(self, *names: str) -> list[str]:
        """Make the arguments that give another `elastic-mpi` process these values."""
        configured = _configured()
        flags = []
        for name in names:
            value = getattr(self, name)
            definition = DEFINITIONS[name]
            if value == definition.default and name not in configured:
                continue
            if definition.kind is v.SWITCH:
                flags.append(flag_of(name) if value else opposite_of(name))
            elif value is not None:
                texts = v.as_text(definition.kind, value)
                for text in [texts] if isinstance(texts, str) else texts:
                    flags += [text] if name == "scheduler_address" else [flag_of(name), text]
            elif definition.kind in (v.MEMORY, v.SIZE_OR_AUTO):
                flags += [flag_of(name), "auto"]
        return flags


DEFINITIONS: dict[str, Definition] = {f.name: f.metadata["definition"] for f in fields(Settings)}


def settings_for(purposes: For) -> list[str]:
    """List the names of the settings that have any of these purposes."""
    return [name for name, definition in DEFINITIONS.items() if definition.purpose & purposes]


FOR_WORKERS_ALONE = [name for name, each in DEFINITIONS.items() if each.purpose == For.WORKER]


def flag_of(name: str) -> str:
    return "ADDRESS" if name == "scheduler_address" else "--" + name.replace("_", "-")


def opposite_of(name: str) -> str:
    return DEFINITIONS[name].opposite or "--no-" + name.replace("_", "-")


def default_in_words(name: str) -> str | None:
    definition = DEFINITIONS[name]
    if definition.kind is v.SWITCH:
        return flag_of(name) if definition.default else opposite_of(name)
    if definition.shown or definition.default in (None, (), {}):
        return definition.shown
    return definition.kind.write(definition.default)


def read(kind: v.Kind, source: str, raw: object) -> Any:
    """Parse one value. An error names `source`, the flag or variable that it came from."""
    try:
        text = _single_value(raw)
        if isinstance(text, str) and text.endswith("\r"):
            raise ValueError(CRLF_ADVICE)
        return kind.read(raw)
    except ValueError as error:
        raise ElasticMPIError(f"{source} {str(_single_value(raw))!r} {error}.") from None


def _is_set(name: str, raw: object) -> bool:
    is_empty = raw is False or (isinstance(raw, str | list) and not raw)
    return raw is not None and not (is_empty and name in _UNSET_IF_EMPTY)


def _single_value(raw: object) -> object:
    """Unwrap a list of one, which is how a repeatable flag arrives if it was given once."""
    return _single_value(raw[0]) if isinstance(raw, list | tuple) and len(raw) == 1 else raw


def _read_sections(source: str, raw: Any, *, scripts: int) -> Any:
    """Read `sections`. A list has an entry for each script, but for one script [2, 8] is 2:8."""
    is_flat = isinstance(raw, list) and not any(isinstance(x, list | tuple) for x in raw)
    spans = read(v.SPANS, source, tuple(raw) if is_flat and scripts < 2 else raw)
    if scripts < 2 <= len(spans):
        logger.warning("%s", repeated_flag_warning(source))
        return spans[-1:]
    if len(spans) not in (0, 1, scripts):
        raise ElasticMPIError(
            f"{source} is given {len(spans)} times for {scripts} job scripts. Give it once for "
            "all, or once for each."
        )
    return spans


def repeated_flag_warning(flag: str) -> str:
    return f"{flag} is given more than once. The last one counts."


def _configured() -> dict[str, Any]:
    """Return the raw settings in Dask's configuration, from the environment and YAML alike."""
    try:
        # This is imported late, so that --help is instant. The import reads the files.
        import dask.config
    except ValueError as error:
        raise ElasticMPIError(str(error)) from None

    section = dask.config.get("elastic-mpi", None) or {}
    if not isinstance(section, Mapping):
        raise ElasticMPIError(
            "'elastic-mpi' in Dask's configuration must hold names with values, "
            "such as 'lost-after: 30s'."
        )
    named = {str(key).replace("-", "_"): raw for key, raw in section.items()}
    found = {name: raw for name, raw in named.items() if _is_set(name, raw)}
    if unknown := sorted(found.keys() - DEFINITIONS.keys()):
        raise ElasticMPIError(_no_such_setting(unknown[0], _source(unknown[0])))
    counts: Any = found.get("sections")
    is_per_script = isinstance(counts, list) and isinstance(found.get("sbatch"), list)
    count = max((n for n in (counts if is_per_script else [counts]) if type(n) is int), default=0)
    if count >= 60 and _variable("sections") not in os.environ:
        raise ElasticMPIError(
            f"{_source('sections')} is {count}, but YAML also reads {count // 60}:{count % 60} "
            "as that number. Put the value in quotes."
        )
    return found


def _variable(name: str) -> str:
    return f"DASK_ELASTIC_MPI__{name.upper()}"


def _source(name: str) -> str:
    """Name the variable or the entry in Dask's configuration that a setting came from."""
    if _variable(name) in os.environ:
        return _variable(name)
    return f"elastic-mpi.{name.replace('_', '-')} in Dask's configuration"


def _no_such_setting(name: str, source: str) -> str:
    close = difflib.get_close_matches(name, DEFINITIONS, n=1)
    advice = f"Did you mean {close[0]}?" if close else "See elastic-mpi --help."
    return f"{source} is not a setting. {advice}"

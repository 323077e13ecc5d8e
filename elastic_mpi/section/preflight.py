"""What would stop a launch, found before anything starts. Each problem names its fix."""

from __future__ import annotations

import errno
import importlib.util
import os
import socket
import ssl
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.section.refusal import place_in_launch
from elastic_mpi.settings import Settings, flag_of
from elastic_mpi.transport.claim import refuse_if_live

STOCK_CLASSES = ("distributed.Nanny", "distributed.Worker")

Check = Callable[[Settings], Iterator[str]]


class WrongLauncher(ElasticMPIError):
    """Raised, not returned, since these ranks cannot agree over MPI on who reports it."""


def problems(
    settings: Settings, *, rank: int, size: int, leads: bool, local_workers: int = 1
) -> list[str]:
    """This rank's findings. `leads` means that it will run the coordinator."""
    if mismatch := wrong_launcher(size):
        raise WrongLauncher(mismatch)
    if shortage := too_few_ranks(settings, size):
        return [shortage]
    found = coordinator_problems(settings) if leads else _run(settings, _network, _joinable_file)
    found += _run(settings, _scratch)
    if not found:
        found += _worker_ports(settings, local_workers)
    if rank == 0:
        found += _run(settings, _worker_class, _preloads)
    return found


def coordinator_problems(settings: Settings) -> list[str]:
    # A live pool would hold the port too, and is the better explanation.
    found = _run(settings, _network, _own_file, _job_script)
    return found or _run(settings, _scheduler_port)


def _run(settings: Settings, *checks: Check) -> list[str]:
    return [problem for check in checks for problem in check(settings)]


def wrong_launcher(size: int) -> str | None:
    _, launched = place_in_launch()
    if size > 1 or launched == 1:
        return None
    return (
        f"The launcher started {launched} ranks, but MPI tells each that it is alone: the launcher "
        "and mpi4py belong to different MPIs. Use the mpirun of the MPI that mpi4py loads, or give "
        "srun --mpi=pmix (Open MPI) or --mpi=pmi2 (MPICH). 'elastic-mpi doctor' shows both."
    )


def too_few_ranks(settings: Settings, size: int) -> str | None:
    needed = 1 + settings.scheduler * max(settings.scheduler_rank, settings.exclusive_workers)
    if size >= needed:
        return None
    advice = "lower --scheduler-rank" if settings.scheduler_rank else "add --inclusive-workers"
    return (
        f"Not enough MPI ranks to start cluster with exclusive_workers={settings.exclusive_workers}"
        f" and scheduler_rank={settings.scheduler_rank}, found {size} MPI ranks but needs {needed}."
        f" Start it with mpirun -np {needed} or more, or {advice}."
    )


def _network(settings: Settings) -> Iterator[str]:
    if settings.interface and settings.interface not in (real := _interfaces()):
        listed = ", ".join(f"{name} ({address})" for name, address in real.items())
        yield (
            f"--interface {settings.interface!r} is not an interface with an IPv4 address on "
            f"{socket.gethostname()}. Choose from: {listed}."
        )
    if settings.host and (error := _bind_error(settings.host, 0)):
        yield (
            f"--host {settings.host!r} is not an address of {socket.gethostname()}: "
            f"{error.strerror}. A section on several nodes needs --interface instead."
        )
    yield from _tls(settings)


def _interfaces() -> dict[str, str]:
    return {
        name: address.address
        for name, addresses in sorted(psutil.net_if_addrs().items())
        for address in reversed(addresses)  # the first one wins, as in Dask
        if address.family == socket.AF_INET
    }


def _tls(settings: Settings) -> Iterator[str]:
    files = {name: getattr(settings, name) for name in ("tls_ca_file", "tls_cert", "tls_key")}
    if unreadable := [name for name, path in files.items() if path and not _is_readable(path)]:
        yield from (f"{flag_of(name)} {files[name]} is not a readable file." for name in unreadable)
        return
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        if settings.tls_ca_file:
            context.load_verify_locations(settings.tls_ca_file)
        if settings.tls_cert:
            context.load_cert_chain(settings.tls_cert, settings.tls_key, password="")
    except ssl.SSLError as error:
        yield (
            f"The TLS files cannot be loaded ({error.reason or 'not PEM'}). --tls-ca-file and "
            "--tls-cert need PEM certificates, and --tls-key the latter's key with no passphrase."
        )
    if settings.protocol == "tls" and not settings.tls_ca_file:
        import dask.config

        if not dask.config.get("distributed.comm.tls.ca-file", None):
            yield (
                "--protocol tls needs --tls-ca-file, --tls-cert and --tls-key, or "
                "distributed.comm.tls in Dask's configuration."
            )


def _is_readable(path: Path) -> bool:
    return os.path.isfile(path) and os.access(path, os.R_OK)


def _bind_error(host: str, port: int) -> OSError | None:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        with socket.socket(family) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((host.strip("[]"), port))
    except OSError as error:
        return error
    return None


def _listening_host(settings: Settings) -> str:
    return settings.host or _interfaces().get(settings.interface or "", "")


def _scheduler_port(settings: Settings) -> Iterator[str]:
    port = settings.scheduler_port
    if port and (error := _bind_error(_listening_host(settings), port)):
        why = "is in use" if error.errno == errno.EADDRINUSE else f"is refused ({error.strerror})"
        yield (
            f"--scheduler-port {port} {why} on {socket.gethostname()}. Choose another, or leave "
            "the flag out to get a free one."
        )


def _worker_ports(settings: Settings, needed: int) -> Iterator[str]:
    if settings.worker_port in (None, "0") or not needed:
        return
    first, _, last = str(settings.worker_port).partition(":")
    host = _listening_host(settings)
    free = 0
    for port in range(int(first), int(last or first) + 1):
        free += _bind_error(host, port) is None
        if free == needed:
            return
    yield (
        f"--worker-port {settings.worker_port} has {free} free on {socket.gethostname()}, and its "
        f"workers need {needed}. Give a wider range, like 9000:9100."
    )


def _joinable_file(settings: Settings) -> Iterator[str]:
    """A missing folder is no problem here: the coordinator's job may be about to make it."""
    if (path := settings.scheduler_file) is None:
        return
    if os.path.isdir(path):
        yield f"--scheduler-file {path} is a folder. Name a file, such as {path}/scheduler.json."
    elif not os.path.isdir(ancestor := _nearest_existing(path.parent)):
        yield f"--scheduler-file {path} cannot exist, as {ancestor} is no folder. Check the path."


def _own_file(settings: Settings) -> Iterator[str]:
    if (path := settings.scheduler_file) is None:
        return
    if impossible := list(_joinable_file(settings)):
        yield from impossible
    elif not os.path.isdir(path.parent):
        yield (
            f"--scheduler-file {path} is in a folder that does not exist. Make {path.parent}, "
            "or choose one that all your jobs can see."
        )
    elif not os.access(path.parent, os.W_OK | os.X_OK):
        yield (
            f"--scheduler-file {path} is in a folder that you cannot write to. Choose a writable "
            "one that all your jobs can see."
        )
    else:
        try:
            refuse_if_live(path)
        except ElasticMPIError as error:
            yield str(error)


def _nearest_existing(path: Path) -> Path:
    return next(level for level in (path, *path.parents) if os.path.exists(level))


def _scratch(settings: Settings) -> Iterator[str]:
    if (path := settings.local_directory) is None:
        return
    base = _nearest_existing(path)
    if not (base.is_dir() and os.access(base, os.W_OK | os.X_OK)):
        yield (
            f"--local-directory {path} cannot be used on {socket.gethostname()}: {base} is not a "
            "writable folder. Choose one on the node's own disk."
        )


def _job_script(settings: Settings) -> Iterator[str]:
    if (path := settings.sbatch) is None:
        return
    if not _is_readable(path):
        yield f"--sbatch {path} is not a readable file. Name a job script that starts one section."
    elif b"\r\n" in path.read_bytes():
        yield (
            f"--sbatch {path} has Windows (CRLF) line ends, which Slurm refuses. "
            "Convert it with dos2unix or sed -i 's/\\r$//'."
        )


def _preloads(settings: Settings) -> Iterator[str]:
    """Dask also takes a URL or Python text, which only running it could check."""
    for item in settings.preload:
        if item.endswith(".py"):
            found = "://" in item or _is_readable(Path(item))
        elif all(part.isidentifier() for part in item.split(".")):
            found = importlib.util.find_spec(item.partition(".")[0]) is not None
        else:
            continue
        if not found:
            yield (
                f"--preload {item} is neither a readable file nor a module on PYTHONPATH. "
                f"The working folder is {Path.cwd()}."
            )


def _worker_class(settings: Settings) -> Iterator[str]:
    if settings.worker_class in STOCK_CLASSES and not settings.worker_options:
        return  # the usual case, which need not wait for an import
    from elastic_mpi.engine.recipe import worker_recipe

    try:
        worker_recipe(settings)
    except ElasticMPIError as error:
        yield str(error)

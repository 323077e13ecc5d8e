"""The Slurm back end, which runs sbatch, squeue and scancel, each with a timeout."""

from __future__ import annotations

import contextlib
import logging
import os
import re
import shutil
import signal
import subprocess
import threading
import time
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from elastic_mpi.config.settings import Settings
from elastic_mpi.core.fleet.jobs import Listing, Phase
from elastic_mpi.core.text import one_line
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.fleet import squeue
from elastic_mpi.fleet.backend import (
    TICKET_VARIABLE,
    BackendError,
    NoAnswer,
    NotInstalled,
    Tempo,
    TryLater,
)
from elastic_mpi.fleet.inheritance import OUR_VARIABLES, section_variables, without_own_job
from elastic_mpi.fleet.job_script import read_directives
from elastic_mpi.runtime.disk_threads import POLL_INTERVAL, ends_within, in_thread
from elastic_mpi.site.jobs.batch import query_environment

logger = logging.getLogger(__name__)

TIMEOUT = 30.0
SUBMIT_TIMEOUT = 60.0
KILL_TIMEOUT = 5.0
LOOKUPS_PER_QUERY = 5  # This many of the jobs that squeue leaves out are looked up with scontrol.

# Slurm's refusal says "job submit limit" whatever the cause. Only the name of the limit, on the
# line before, tells whether it is one on the number of jobs, which waiting will lift.
_WILL_PASS = re.compile(
    r"(Max|Grp)Submit|temporarily (unable|unavailable)|queue full|connect failure|standby mode",
    re.IGNORECASE,
)
_UNANSWERED = re.compile(
    r"timed out|Zero Bytes were|Unexpected message|(send|receive) failure|Connection reset"
    r"|Transport endpoint",
    re.IGNORECASE,
)


class Slurm:
    tempo = Tempo(
        query_fastest=2,
        query_sustained=10,
        query_slowest=30,
        first_backoff=3,
        rise_after=2,
        fall_after=30,
    )

    def __init__(self, settings: Settings, variables: Mapping[str, str] | None = None) -> None:
        """Each job gets the `variables` besides the settings."""
        self._settings = settings
        self._variables = dict(variables or {})
        self._nodes: dict[str, list[str]] = {}  # This has Slurm's names for each excluded host.
        self._looked_up_at: dict[str, float] = {}

    def check(self) -> None:
        """Refuse at once a fleet that could never be filled."""
        if missing := [name for name in ("sbatch", "squeue", "scancel") if not shutil.which(name)]:
            raise ElasticMPIError(
                f"--sbatch needs Slurm's {missing[0]}, which is not on the PATH. Start the pool "
                "on a login node or in a job, or leave --sbatch out and submit sections yourself."
            )
        try:
            for script in self._settings.scripts:
                read_directives(script)
        except BackendError as error:
            raise ElasticMPIError(f"--sbatch {error}") from None

    async def submit(
        self, script: Path | None, ticket: str, excluded_hosts: Collection[str]
    ) -> str:
        assert script is not None
        # The script is read each time, as the user may have mended it.
        own = await in_thread(lambda: read_directives(script))
        comment = " ".join(filter(None, [own.comment, squeue.TAG + ticket]))
        flags = ["--parsable", f"--comment={comment}"]
        if nodes := await self._node_names(excluded_hosts):
            flags.append(f"--exclude={','.join(filter(None, [own.exclude, *nodes]))}")
        environment = without_own_job(os.environ) | section_variables(self._settings)
        environment |= {**self._variables, TICKET_VARIABLE: ticket}
        environment.pop("SBATCH_WAIT", None)
        flags += _export_flag(own.export, environment)
        try:
            answer = await _call(
                "sbatch", *flags, str(script), env=environment, timeout=SUBMIT_TIMEOUT
            )
        except BackendError as error:
            raise _classified(error) from None
        # A site's wrapper may print a banner, or ignore --parsable.
        ids = re.findall(r"^(?:Submitted batch job )?(\d+)(?:;\S+| on cluster \S+)?$", answer, re.M)
        if not ids:
            raise NoAnswer(f"sbatch printed no job id, but {one_line(answer)[-200:]!r}")
        return str(ids[-1])

    async def query(self, expected: Collection[str]) -> list[Listing]:
        listings = squeue.parse(await _call(*squeue.command()), time.time())
        missing = set(expected) - {listing.id for listing in listings}
        self._looked_up_at = {job: self._looked_up_at.get(job, 0.0) for job in missing}
        for job in sorted(missing, key=self._looked_up_at.__getitem__)[:LOOKUPS_PER_QUERY]:
            self._looked_up_at[job] = time.monotonic()
            if await _is_purged(job):
                listings.append(Listing(job, Phase.ENDED, detail="left Slurm's records"))
        return listings

    async def cancel(self, ids: Collection[str]) -> None:
        await _call("scancel", "--quiet", *ids)

    async def signal(self, job: str, name: str, *, shell: bool) -> None:
        """Send a signal to the job's steps, or with `shell` to its batch shell."""
        await _call("scancel", f"--signal={name}", *["--batch"] * shell, job)

    async def _node_names(self, hosts: Collection[str]) -> list[str]:
        """Translate host names to node names. They can differ, and sbatch needs the latter."""
        if unknown := set(hosts) - self._nodes.keys():
            try:
                table = await _call("sinfo", "--noheader", "--all", "--Node", "--format=%N %n")
            except BackendError as error:
                raise TryLater(str(error)) from None
            rows = [line.split() for line in table.splitlines()]
            for host in unknown:
                names = (host, host.partition(".")[0])
                self._nodes[host] = sorted({row[0] for row in rows if set(row) & set(names)})
                if not self._nodes[host]:
                    logger.warning("Slurm knows no node %s, so new jobs cannot avoid it.", host)
        return sorted({node for host in hosts for node in self._nodes[host]})


def _export_flag(chosen: str | None, environment: Mapping[str, str]) -> list[str]:
    """Add the fleet's variables to a script's `--export`, if that would leave them out."""
    words = chosen.split(",") if chosen else ["ALL"]
    if "ALL" in map(str.upper, words):
        return []
    listed = [word for word in words if word.upper() not in ("NONE", "NIL")]
    ours = [name for name in environment if name.startswith(OUR_VARIABLES)]
    return [f"--export={','.join([*listed, *ours])}"]


def _classified(error: BackendError) -> BackendError:
    text = str(error)
    if isinstance(error, NoAnswer) or _UNANSWERED.search(text):
        return NoAnswer(text)
    return TryLater(text) if _WILL_PASS.search(text) else error


async def _is_purged(job: str) -> bool:
    """Ask whether Slurm has forgotten a job. Its absence from squeue's list proves nothing."""
    try:
        await _call("scontrol", "show", "job", job)
    except BackendError as error:
        return "Invalid job id" in str(error)
    return False


async def _call(*argv: str, env: Mapping[str, str] | None = None, timeout: float = TIMEOUT) -> str:
    """Run a command, and return its output. It is killed on a timeout or a cancellation."""
    abandoned = threading.Event()
    running = in_thread(lambda: _run(argv, env or query_environment(), abandoned))
    try:
        answered = await ends_within(running, timeout)
    finally:
        abandoned.set()
        await ends_within(running, KILL_TIMEOUT)
    if not answered:
        raise NoAnswer(f"{argv[0]} did not answer within {timeout:g} s")
    result = running.result()
    if isinstance(result, OSError):
        is_missing = isinstance(result, FileNotFoundError | PermissionError)
        failure = NotInstalled if is_missing else BackendError
        raise failure(f"{argv[0]} cannot be run: {result.strerror}")
    if result.returncode == 0:
        return result.stdout.decode(errors="replace")
    said = one_line((result.stderr or result.stdout).decode(errors="replace"))[-1000:]
    failure = NoAnswer if result.returncode < 0 else BackendError
    raise failure(said or f"{argv[0]} exited with code {result.returncode}")


def _run(
    argv: Sequence[str], env: Mapping[str, str], abandoned: threading.Event
) -> subprocess.CompletedProcess[bytes] | OSError:
    """Run a command to its end. Even starting it blocks, if a folder on the PATH hangs."""
    try:
        process = subprocess.Popen(
            argv,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C must not cut off sbatch's answer.
        )
    except OSError as error:
        return error
    with process:
        while not abandoned.is_set():
            with contextlib.suppress(subprocess.TimeoutExpired):
                output, errors = process.communicate(timeout=POLL_INTERVAL)
                return subprocess.CompletedProcess(argv, process.returncode, output, errors)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    return subprocess.CompletedProcess(argv, process.returncode, b"", b"")

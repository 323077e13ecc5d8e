"""Builds the one squeue command that lists all jobs, and parses its answer."""

from __future__ import annotations

import os
import re

from elastic_mpi.core.fleet.jobs import Listing, Phase
from elastic_mpi.core.pool.sections import Cause

TAG = "elastic-mpi:"  # This precedes the ticket in a job's comment.

NO_LIMIT = 180 * 86400  # Slurm gives a job without a time limit one year.

FIELDS = (
    *("JobID", "ArrayJobID", "ArrayTaskID", "State", "Reason", "RestartCnt", "exit_code"),
    *("PreemptTime", "EndTime", "Name", "UserName", "WorkDir", "STDERR", "STDOUT"),
    "Comment",
)
# Names, reasons and comments can hold any printable character, and newlines.
UNIT = "\x1f"
RECORD = "\x1e"

_QUEUED = "PENDING CONFIGURING POWER_UP_NODE EXPEDITING REQUEUED REQUEUE_FED REQUEUE_HOLD"
_PHASES = {
    state: phase
    for phase, states in {
        Phase.QUEUED: f"{_QUEUED} RESV_DEL_HOLD SPECIAL_EXIT",
        Phase.RUNNING: "RUNNING RESIZING SIGNALING",
        Phase.SUSPENDED: "SUSPENDED STOPPED",
        Phase.ENDING: "COMPLETING STAGE_OUT",
        Phase.ENDED: "BOOT_FAIL CANCELLED COMPLETED DEADLINE FAILED NODE_FAIL OUT_OF_MEMORY "
        "PREEMPTED TIMEOUT",
    }.items()
    for state in states.split()
}
_CAUSES = {
    "PREEMPTED": Cause.PREEMPTED,
    "CANCELLED": Cause.CANCELLED,
    "TIMEOUT": Cause.TIME_LIMIT,
    "NODE_FAIL": Cause.NODE_FAILURE,
    "BOOT_FAIL": Cause.NODE_FAILURE,
    "OUT_OF_MEMORY": Cause.OUT_OF_MEMORY,
}


def command() -> list[str]:
    # A suffix without a width is what keeps squeue from cutting a field short.
    columns = [f"{field}:{UNIT}" for field in FIELDS[:-1]] + [f"{FIELDS[-1]}:{RECORD}"]
    selection = [f"--user={os.getuid()}", "--all", "--states=all"]
    return ["squeue", "--noheader", *selection, f"--Format={','.join(columns)}"]


def parse(output: str, now: float) -> list[Listing]:
    """Parse squeue's output, and skip what is no whole record, such as a site's banner.

    `now` is in epoch seconds.
    """
    listings = []
    for record in output.split(RECORD)[:-1]:
        values = record.split(UNIT)
        if len(values) == len(FIELDS):
            values[0] = values[0].rpartition("\n")[2]
            row = {field: value.strip() for field, value in zip(FIELDS, values, strict=True)}
            if listing := _listing(row, now):
                listings.append(listing)
    return listings


def _listing(row: dict[str, str], now: float) -> Listing | None:
    phase = _PHASES.get(row["State"])
    if phase is None:
        return None  # A state of a later Slurm tells us nothing, so the job keeps its place.
    if phase is Phase.QUEUED and re.search(r"failed.requeued.held", row["Reason"]):
        phase = Phase.STUCK
    in_array = row["ArrayTaskID"].isdecimal()
    # A job that exits within its grace time ends as COMPLETED or FAILED.
    preempted = row["PreemptTime"].isdecimal() and int(row["PreemptTime"]) > 0
    ends_in = int(row["EndTime"]) - now if row["EndTime"].isdecimal() else NO_LIMIT
    ticket = re.search(rf"{TAG}([\w.]+)", row["Comment"])
    return Listing(
        id=f"{row['ArrayJobID']}_{row['ArrayTaskID']}" if in_array else row["JobID"],
        phase=phase,
        ticket=ticket[1] if ticket else None,
        cause=Cause.PREEMPTED if preempted else _CAUSES.get(row["State"]),
        detail=_how_it_ended(row) if phase is Phase.ENDED else _why_it_waits(row),
        restarts=int(row["RestartCnt"]) if row["RestartCnt"].isdecimal() else 0,
        ends_in=ends_in if ends_in < NO_LIMIT else None,
        log=_log(row),
    )


def _why_it_waits(row: dict[str, str]) -> str | None:
    if row["Reason"] != "None":
        return row["Reason"]
    return None if row["State"] in ("PENDING", "RUNNING") else row["State"]


def _how_it_ended(row: dict[str, str]) -> str:
    if row["State"] not in ("COMPLETED", "FAILED"):
        return f"ended as {row['State']}"
    if match := re.fullmatch(r"(\d+):(\d+)", row["exit_code"]):
        code, signal = map(int, match.groups())
    elif row["exit_code"].isdecimal():  # Older releases of Slurm print the raw wait status.
        code, signal = divmod(int(row["exit_code"]), 256)
    else:
        return f"ended as {row['State']}"
    return f"was killed by signal {signal % 128}" if signal else f"exited with code {code}"


def _log(row: dict[str, str]) -> str:
    """Find the file for the batch script's errors. squeue leaves its pattern unexpanded."""
    named = [
        row[field] for field in ("STDERR", "STDOUT") if row[field] not in ("", "(null)", "N/A")
    ]
    job = row["JobID"]
    index = row["ArrayTaskID"]
    symbols = {"j": job, "J": job, "x": row["Name"], "u": row["UserName"], "%": "%"}
    symbols |= {"A": row["ArrayJobID"], "a": index} if index.isdecimal() else {"A": job}
    symbols |= {"n": "0", "t": "0", "s": "batch"}

    def expand(match: re.Match[str]) -> str:
        value = symbols.get(match[2], match[0])
        return value.zfill(min(int(match[1] or 0), 10)) if value.isdecimal() else value

    pattern = named[0] if named else f"slurm-{job}.out"
    if index.isdecimal():  # squeue shows an array's job with the default name of a plain one.
        pattern = pattern.replace(f"slurm-{job}.out", "slurm-%A_%a.out")
    return os.path.join(row["WorkDir"], re.sub(r"%(\d*)(.)", expand, pattern))

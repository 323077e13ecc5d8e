"""The promises that are checked after a round. Each function yields the broken ones."""

import re
from collections import defaultdict

KEPT_WITHIN = 1.0


def recomputed(entries):
    """A result that the client held may be computed again only if it was hit when brand new."""
    faults = [entry for entry in entries if entry["event"] == "fault"]
    thaws = [entry for entry in entries if entry.get("action") == "thaw"]
    ran_in, held_at = defaultdict(set), {}
    for entry in entries:
        task = entry.get("task")
        if entry["event"] == "held":
            held_at.setdefault(task, entry["at"])
        elif entry["event"] == "start":
            at = held_at.pop(task, None)
            exposed = (f for f in faults if f["leads"] or f["target"] in ran_in[task])
            hit = at and any(_overlaps(fault, at) for fault in exposed)
            if at and not hit and not any(_wakes(thaw, entry, at) for thaw in thaws):
                yield f"{task} ran again {entry['at'] - at:.1f} s after the client had its result"
            ran_in[task].add(entry["section"])


def _overlaps(fault, at):
    return fault["began"] - KEPT_WITHIN <= at <= fault["at"] + KEPT_WITHIN


def _wakes(thaw, start, held_at):
    """An attempt that was frozen as it began goes on, though another has finished meanwhile."""
    in_time = held_at < thaw["began"] <= start["at"] <= thaw["at"] + KEPT_WITHIN
    return in_time and thaw["target"] == start["section"]


def blamed(histories, entries):
    """Only a worker that was crashed on purpose may cost an innocent task anything."""
    crashes = defaultdict(int)
    for entry in entries:
        if entry["event"] == "fault" and entry["action"] == "crash_worker":
            crashes[entry["target"]] += 1
    stories = (story for history in histories for story in history["stories"])
    for story in (story for story in stories if not story["key"].startswith("guilty")):
        if story["outcome"] == "failed":
            yield f"the innocent {story['key']} failed with {story['error']}"
        for step in (step for step in story["steps"] if step["verdict"] == "crashed"):
            section = step["section"].partition("#")[0]
            crashes[section] -= 1
            if crashes[section] < 0:
                yield f"the innocent {story['key']} was charged in {section}: {step['cause']}"


def own_tracebacks(processes):
    """Dask logs tracebacks when a peer dies. Those that end in this package's code are faults."""
    for process in processes:
        for traceback in re.findall(r"^Traceback .*\n((?: .*\n)+)(.*)", process.output, re.M):
            frames, error = traceback
            innermost = frames.rpartition('File "')[2]
            if re.match(r'[^"]*/elastic_mpi/', innermost) and "CommClosedError" not in error:
                yield f"{process.log.name} has a traceback: {error:.200}"
                break


def leftovers(processes):
    for process in processes:
        if family := process.family():
            yield f"{process.log.name} left processes behind: {[member.pid for member in family]}"


def scratch_left(scratch):
    """A section that is killed cannot clean up, but the next one on its host must."""
    found = [path for path in scratch.rglob("*") if path.is_dir()]
    if left := [
        str(path.relative_to(scratch)) for path in found if path.name != "dask-scratch-space"
    ]:
        yield f"scratch folders are left: {left}"

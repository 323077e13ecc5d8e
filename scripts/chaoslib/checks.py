"""The promises that are checked after a round. Each function yields the broken ones."""

import itertools
import math
import re
from collections import defaultdict
from pathlib import Path

from harness.internal_errors import errors_in

from chaoslib.plan import DISK
from elastic_mpi.store.results.copies import RETRY_AFTER

KEPT_WITHIN = 1.0
ANSWER_EVERY = 0.25  # the client asks the pool for its workers
SAFE_AFTER = 6  # such answers in a row: a clock that slows down when the machine does
WHOLE_AFTER = 2  # such answers
MAX_FRUITLESS_FAULTS = 15
HAS_VARIED = "has another value now"
REFUSES_WRITES = ("fill_disk", "fill_whole_disk", "fail_disk")
_ENDED_BY = {
    "freeze": ("thaw", "kill_at_once"),
    **dict.fromkeys(("slow_disk", "hang_disk", *REFUSES_WRITES), ("mend_disk",)),
}


def expect(what, found, wanted):
    if found != wanted:
        raise AssertionError(f"wrong result of {what}: {found!r:.80}, not {wanted!r:.80}")


def troubles(entries):
    """The faults, each with the time `until` which its target was out of order."""
    found, lasting = [], {}
    for entry in (entry for entry in entries if entry["event"] in ("fault", "help")):
        action, target, at = entry["action"], entry["target"], entry["at"]
        if target in lasting and action in _ENDED_BY[lasting[target]["action"]]:
            fault = lasting.pop(target)
            # A pool tries a disk that refused a write again only after a while.
            fault.update(mended=at, until=at + RETRY_AFTER * (fault["action"] in REFUSES_WRITES))
        if entry["event"] == "fault":
            found.append({**entry, "until": math.inf if action in _ENDED_BY else at})
            if action in _ENDED_BY:
                lasting[target] = found[-1]
    return found


def recomputed(entries):
    """A result that the client held may be computed again only if it was hit when brand new."""
    faults = troubles(entries)
    ran_in, ends, held_at, began_at = defaultdict(set), {}, {}, 0.0
    for entry in entries:
        task = entry.get("task")
        if entry["event"] == "done":
            began_at = entry["at"]
        elif entry["event"] == "end":
            ends[task] = entry
        elif entry["event"] == "held":
            held_at.setdefault(task, entry["at"])
        elif entry["event"] == "start":
            if at := held_at.pop(task, None):
                end = ends.get(task, {"at": at})  # a client that waits notes a result late
                exposed = [fault for fault in faults if _exposes(fault, ran_in[task])]
                if not (
                    any(_overlaps(fault, at) or _overlaps(fault, end["at"]) for fault in exposed)
                    or (end.get("has_inputs") and _cannot_resume(faults, began_at, at, entry["at"]))
                ):
                    later = entry["at"] - at
                    yield f"{task} ran again {later:.1f} s after the client had its result"
            ran_in[task].add(entry["section"])


def _cannot_resume(faults, began_at, held_at, restarted_at):
    """--resume does not reuse what was made from a value that a successor found only in memory."""
    before, after = _during(faults, began_at, held_at), _during(faults, held_at, restarted_at)
    return any(fault["leads"] for fault in before) and any(map(_kills_client, after))


def _kills_client(fault):
    return fault["action"] == "kill_client_and_coordinator"


def _exposes(fault, sections):
    return fault["leads"] or fault["target"] in (*sections, DISK)


def _overlaps(fault, at):
    return fault["began"] - KEPT_WITHIN <= at <= fault["until"] + KEPT_WITHIN


def _during(faults, since, until):
    return [fault for fault in faults if fault["began"] <= until and since <= fault["until"]]


def repeated(entries):
    """No slow task may run again once the pool has had the time to keep its result.

    That covers the inner tasks of graphs and the rows of sweeps, which no client holds.
    """
    faults = troubles(entries)
    answers = [entry for entry in entries if entry["event"] == "answer"]
    workloads = [entry["at"] for entry in entries if entry["event"] == "began"]
    ended = {}
    for entry in entries:
        if entry["event"] == "end" and entry["slow"]:
            submitted = max(
                (at for at in workloads if at <= entry["began"]), default=entry["began"]
            )
            ended[entry["task"]] = {**entry, "submitted": submitted}
        elif entry["event"] == "start" and (end := ended.pop(entry["task"], None)):
            # An attempt is handed out once, and takes its checkpoint once, whatever comes later.
            decided_at = entry.get("decided_at", entry.get("taken_at", entry["at"]))
            entry = {**entry, "at": entry.get("decided_at", entry["at"])}
            is_excused = _may_be_dropped(end, entry, faults)
            if not is_excused and _was_safe(end, decided_at, answers, faults):
                yield f"{end['task']} ran again {entry['at'] - end['at']:.1f} s after it had ended"


def _may_be_dropped(end, start, faults):
    """Whether this result may rightly go, however long ago it was computed."""

    refused = any(fault["action"] in REFUSES_WRITES for fault in _during(faults, 0, start["at"]))
    return bool(
        any(map(_kills_client, _during(faults, end["submitted"], start["at"])))  # and its graph
        or (end.get("is_shuffled") and refused)  # its shards stayed with a worker
    )


def _was_safe(end, before, answers, faults):
    """Whether its worker, the coordinator and the disk have all been well for a while since."""
    exposing = [fault for fault in faults if _exposes(fault, [end["section"]])]
    in_a_row, last = 0, end["at"]
    for answer in (answer for answer in answers if end["at"] < answer["at"] < before):
        is_well = end["worker"] in answer["workers"] and not _during(exposing, last, answer["at"])
        in_a_row, last = in_a_row + 1 if is_well else 0, answer["at"]
        if in_a_row >= SAFE_AFTER:
            return True
    return False


def standstills(entries):
    """A pool that is busy, but only with what it has done before, gets no pause from the faults.

    No pool could work without a coordinator or a worker, so faults count only when it has had both.
    """
    ended, fruitless, answers = set(), 0, 0
    for entry in entries:
        if entry["event"] == "end" and entry["task"] not in ended:
            ended.add(entry["task"])
            fruitless = answers = 0
        elif entry["event"] == "answer":
            answers += bool(entry["workers"])
        elif entry["event"] == "fault" and answers >= WHOLE_AFTER:
            fruitless, answers = fruitless + 1, 0
            if fruitless == MAX_FRUITLESS_FAULTS:
                yield f"no new task ended during {fruitless} faults, up to {entry['at']:.1f}"


def shared_locks(entries):
    holds = [entry for entry in entries if entry["event"] == "locked"]
    for first, second in itertools.combinations(holds, 2):
        if first["lock"] == second["lock"] and second["began"] < first["at"]:
            yield f"{first['task']} and {second['task']} held {first['lock']} together"


def overlapping(entries):
    """An attempt must do nothing more once the next has begun."""
    latest = {}
    for entry in entries:
        if entry["event"] == "start":
            latest[entry["task"]] = entry
        elif entry["event"] == "end" and latest[entry["task"]]["pid"] != entry["pid"]:
            sections = f"{entry['section']} and {latest[entry['task']]['section']}"
            yield f"{entry['task']} ran in {sections} at once"


def changed_files(entries):
    written = {entry["path"]: entry["text"] for entry in entries if entry["event"] == "wrote"}
    for path, text in written.items():
        if Path(path).read_text() != text:
            yield f"{path} has changed since its task's result came"


def stopped_needlessly(entries):
    """A random value can be lost for good only along with the coordinator or the state folder."""
    faults, began_at = troubles(entries), 0.0
    for entry in entries:
        if entry["event"] == "done":
            began_at = entry["at"]
        elif entry["event"] == "stopped":
            meanwhile = _during(faults, began_at, entry["at"])
            if not any(_exposes(fault, ()) for fault in meanwhile):
                yield f"the value of {entry['task']} was lost, though it could have been kept"


def blamed(histories, entries):
    """Only a worker that was crashed on purpose may cost an innocent task anything."""
    crashes = defaultdict(int)
    for entry in entries:
        if entry["event"] == "fault" and entry["action"] == "crash_worker":
            crashes[entry["target"]] += 1
    stories = (story for history in histories for story in history["stories"])
    for story in (story for story in stories if not story["key"].startswith("guilty")):
        if story["outcome"] == "failed" and HAS_VARIED not in story["error"]:
            yield f"the innocent {story['key']} failed with {story['error']}"
        for step in (step for step in story["steps"] if step["verdict"] == "crashed"):
            section = step["section"].partition("#")[0]
            crashes[section] -= 1
            if crashes[section] < 0:
                yield f"the innocent {story['key']} was charged in {section}: {step['cause']}"


def own_tracebacks(processes):
    """Dask logs tracebacks when a peer dies. Those that end in this package's code are faults."""
    for process in processes:
        for error in errors_in(process.output)[:1]:
            yield f"{process.log.name} has an internal error: {error[-200:]}"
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

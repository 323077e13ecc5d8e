"""Writes the text of a `KilledWorker` or a timeout: what ran, where, how it died, what to try."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Sequence

from elastic_mpi.core.pool.attempts import FailedAttempt, Place, Verdict
from elastic_mpi.core.pool.messages import InspectReply
from elastic_mpi.core.pool.old_reasons import ending_in
from elastic_mpi.core.pool.reasons import EndReason
from elastic_mpi.core.text import counted, one_line, plain, shorten

ATTEMPTS_SHOWN = 10
STACK_LINES = 20
STDERR_LINES = 15

# This is the file that calls the task. Stacks in older journals give its first name.
_TASK_ENTRY = re.compile(r"/elastic_mpi/engine/(?:attempt|worker/task_wrapper)\.py")
_WRAPPER_FRAME = re.compile(r"/dask/_task_spec\.py|/elastic_mpi/")
_LIBRARY_FRAME = re.compile(
    r"/(?:elastic_mpi|distributed|dask|tornado|click)/|/lib(?:64)?/python[\d.]+t?/(?!\w+-packages)"
    r'|/bin/elastic-mpi"|File "<frozen'
)
_ESCAPED = re.compile(r"\\x[0-9a-f]{2}|\\u[0-9a-f]{4}|\\U00(?:0[0-9a-f]|10)[0-9a-f]{4}")

_RETRY = "The other tasks go on. future.retry() runs this one again with a fresh budget."

_ADVICE = {
    EndReason.TTL_EXCEEDED: (
        "The task held the GIL for longer than Dask's worker-ttl. The pool does not need that "
        "setting: remove it, or raise it."
    ),
    EndReason.STOPPED: (
        "The task, a library or a watchdog of the site sent the worker SIGSTOP. Look for it in "
        "the job's log."
    ),
    EndReason.FAULTED: (
        "Compiled code crashed. Make this call in a plain `python -X faulthandler`, or under gdb. "
        "If it works there, suspect the node or a library that is not thread-safe (--nthreads 1)."
    ),
    EndReason.KILLED: (
        "The kernel kills like this when memory runs out: look for 'oom' in the job's log or in "
        "dmesg on that host. Otherwise a person, a watchdog or the task itself sent the signal."
    ),
    EndReason.MEMORY: (
        "Give each worker more memory (fewer ranks on a node, a larger job, a higher "
        "--memory-limit), or split the task into smaller ones."
    ),
    EndReason.EXITED: (
        "The task ended its own process: look for os._exit(), or for exit() or STOP in a compiled "
        "library. Raise an exception instead, or run that code in a subprocess."
    ),
}
_GENERAL_ADVICE = "Make this call outside the pool, on one of the hosts above, and read the log."


def explain_crashes(call: str, attempts: Sequence[FailedAttempt]) -> str:
    """Explain a task that killed more workers than `allowed-failures` allows."""
    crashes = [attempt for attempt in attempts if attempt.verdict == Verdict.CRASHED]
    advice = _advice_for((crashes or attempts)[-1]) if attempts else _GENERAL_ADVICE
    headline = f"This task killed {counted(len(crashes), 'worker')}:"
    return _explain(headline, call, attempts, crashes, [advice, _RETRY])


def _advice_for(attempt: FailedAttempt) -> str:
    ending = attempt.ending or ending_in(attempt.cause)
    return _ADVICE.get(ending, _GENERAL_ADVICE) if ending else _GENERAL_ADVICE


def explain_losses(call: str, attempts: Sequence[FailedAttempt], max_losses: int) -> str:
    """Explain a task that was executing in too many sections that vanished unexplained."""
    losses = [attempt for attempt in attempts if attempt.verdict == Verdict.LOST]
    headline = (
        f"This task was executing in {counted(len(losses), 'section')} that vanished without "
        f"explanation, and --max-losses is {max_losses}:"
    )
    advice = [
        "It may take down its whole job, most often by using up the job's memory. See what the "
        "logs and the batch system say of these jobs. With --memory-limit only its worker dies.",
        "If they were preempted without warning, raise --max-losses (0 is no limit), and save "
        "progress with elastic_mpi.checkpoint().",
        _RETRY,
    ]
    return _explain(headline, call, attempts, losses, advice)


def explain_timeout(call: str, place: Place, limit: str, reply: InspectReply | None) -> str:
    """Explain a task that ran out of time. `limit` names the limit and its origin in words."""
    paragraphs = [f"{one_line(call)} ran for longer than {limit}, in {describe_place(place)}."]
    if reply and reply.stack:
        paragraphs.append(_block("Python stack:", _stack_lines(reply.stack)))
    if reply and reply.subprocesses:
        commands = [shorten(child.command, 200) for child in reply.subprocesses[:STACK_LINES]]
        paragraphs.append(_block("Subprocesses:", commands))
    return "\n\n".join(paragraphs)


def describe_place(place: Place) -> str:
    parts = [f"section {place.section}"]
    if place.rank is not None:
        parts.append(f"rank {place.rank}")
    parts.append(f"host {place.host}")
    if place.job:
        parts.append(f"job {place.job}")
    return one_line(", ".join(parts))


def task_frames(stack: str) -> str:
    """Cut a dump by faulthandler down to the frames of the task's own code."""
    frames = []
    has_a_task = False
    for thread in stack.split("\n\n"):
        inside, *outside = _TASK_ENTRY.split(thread)
        if outside and "most recent call first" in inside:
            lines = inside.splitlines()[:-1]
            has_a_task = True
            frames += [
                line for line in lines if line[:1] == " " and not _WRAPPER_FRAME.search(line)
            ]
    if frames:
        return "\n".join([*(frame.strip() for frame in frames), "(most recent call first)"])
    if has_a_task:
        return "(none: the task went straight into compiled code)"
    return re.sub(r"\nExtension modules:.*", "", stack).strip("\n")


def frames_of_thread(dump: str, thread: int) -> str:
    """Return one thread's `task_frames` from a dump of all, or "" if it is not in a task."""
    for stack in dump.split("\n\n"):
        ident = re.match(r"\s*(?:Current thread|Thread) 0x([0-9a-f]+)", stack)
        if ident and int(ident[1], 16) == thread:
            # The dump is in ASCII, and has only the first hundred frames.
            is_in_task = _TASK_ENTRY.search(stack) or stack.rstrip().endswith("...")
            frames = task_frames(stack) if is_in_task else ""
            return _ESCAPED.sub(lambda escape: chr(int(escape[0][2:], 16)), frames)
    return ""


def busy_frames(stack: str) -> list[str]:
    """Return each thread's innermost frame that is not the pool's, Dask's or Python's own."""
    found = []
    for thread in stack.split("\n\n"):
        frames = [line.strip() for line in thread.splitlines() if line.startswith("  File ")]
        found += [frame for frame in frames if not _LIBRARY_FRAME.search(frame)][:1]
    return list(dict.fromkeys(found))[:STACK_LINES]


def _explain(
    headline: str,
    call: str,
    attempts: Sequence[FailedAttempt],
    charged: Sequence[FailedAttempt],
    advice: Sequence[str],
) -> str:
    paragraphs = [_block(headline, [one_line(call)])]
    if attempts:
        paragraphs += [_block("Attempts:", _list_attempts(attempts))]
        paragraphs += _evidence(charged or attempts)
    tips = [
        line
        for tip in advice
        for line in textwrap.wrap(
            tip, 92, initial_indent="- ", subsequent_indent="  ", break_on_hyphens=False
        )
    ]
    return "\n\n".join([*paragraphs, _block("What to try:", tips)])


def _list_attempts(attempts: Sequence[FailedAttempt]) -> list[str]:
    skipped = max(0, len(attempts) - ATTEMPTS_SHOWN)
    lines = [f"({counted(skipped, 'earlier attempt')} not shown)"] if skipped else []
    for number, attempt in enumerate(attempts[skipped:], skipped + 1):
        what = "crashed beside other tasks" if attempt.verdict == Verdict.BYSTANDER else None
        lines.append(
            f"{number}. {describe_place(attempt.place)}: {what or attempt.verdict} after "
            f"{attempt.seconds:.1f} s: {shorten(one_line(attempt.cause), 300)}"
        )
    return lines


def _evidence(attempts: Sequence[FailedAttempt]) -> list[str]:
    """Format the newest stack, stderr and log that any of the attempts has."""
    newest = attempts[::-1]
    blocks = []
    if stack := next((attempt.stack for attempt in newest if attempt.stack.strip()), None):
        blocks.append(_block("Python stack at the crash:", _stack_lines(task_frames(stack))))
    if stderr := next((attempt.stderr for attempt in newest if attempt.stderr.strip()), None):
        blocks.append(_block("Last lines of stderr:", _lines(stderr)[-STDERR_LINES:]))
    log = next((attempt.place.log for attempt in newest if attempt.place.log), None)
    return [*blocks, f"Log: {one_line(log) if log else 'the output of that section'}"]


def _stack_lines(frames: str) -> list[str]:
    lines = _lines(frames)
    if len(lines) > STACK_LINES:
        lines[STACK_LINES // 2 : -STACK_LINES // 2] = ["..."]
    return lines


def _lines(text: str) -> list[str]:
    return [shorten(line.rstrip(), 300) for line in plain(text).splitlines() if line.strip()]


def _block(title: str, lines: Sequence[str]) -> str:
    return "\n".join([title, *(f"    {line}" for line in lines)])

import pytest

from elastic_mpi.core.failures.diagnosis import (
    explain_crashes,
    explain_losses,
    frames_of_thread,
    task_frames,
)
from elastic_mpi.core.pool.attempts import FailedAttempt, Place, Verdict
from elastic_mpi.core.pool.reasons import EndReason
from elastic_mpi.core.text import plain, shorten

PLACE = Place("scavenger#2", 3, "node17", "4711", "/logs/slurm-4711.out")


def test_a_crash_gives_the_call_each_attempt_and_the_evidence():
    attempts = [
        FailedAttempt(
            PLACE, 12.0, Verdict.CRASHED, "SIGSEGV", 'File "m.py", line 9 in f', "bad mesh"
        ),
        FailedAttempt(Place("stock", None, "node2"), 1.0, Verdict.CANCELLED, "SIGTERM"),
    ]
    text = explain_crashes("f(7)", attempts)
    assert text.startswith("This task killed 1 worker:\n    f(7)\n")
    for expected in (
        "1. section scavenger#2, rank 3, host node17, job 4711: crashed after 12.0 s: SIGSEGV",
        "2. section stock, host node2: cancelled after 1.0 s",
        'File "m.py", line 9 in f',
        "bad mesh",
        "Log: /logs/slurm-4711.out",
        "future.retry()",
    ):
        assert expected in text


@pytest.mark.parametrize(
    ("cause", "advice"),
    [
        ("SIGSEGV (segmentation fault)", "faulthandler"),
        ("exit code 7", "os._exit"),
        ("memory limit of 1 GB (peak 1.2 GB)", "--memory-limit"),
        ("SIGKILL, from the kernel (out of memory) or someone else", "dmesg"),
        ("something new", "outside the pool"),
    ],
)
def test_the_advice_follows_the_words_that_an_earlier_release_has_stored(cause, advice):
    assert advice in explain_crashes("f()", [FailedAttempt(PLACE, 1.0, Verdict.CRASHED, cause)])


@pytest.mark.parametrize(
    ("ending", "advice"),
    [
        (EndReason.FAULTED, "faulthandler"),
        (EndReason.EXITED, "os._exit"),
        (EndReason.MEMORY, "--memory-limit"),
        (EndReason.KILLED, "dmesg"),
        (EndReason.STOPPED, "SIGSTOP"),
        (EndReason.TTL_EXCEEDED, "held the GIL"),
        (EndReason.RAISED, "outside the pool"),
    ],
)
def test_the_advice_follows_the_ending_whatever_the_words(ending, advice):
    attempt = FailedAttempt(PLACE, 1.0, Verdict.CRASHED, "exit code in memory", ending=ending)
    assert advice in explain_crashes("f()", [attempt])


def test_losses_name_the_flag_and_stay_short():
    noisy = FailedAttempt(
        PLACE, 5.0, Verdict.LOST, "fell silent", "frame\n" * 999, "\x1b[2Jx" * 9999
    )
    text = explain_losses("f(7)", [noisy] * 500, 500)
    assert "--max-losses is 500" in text
    assert "490 earlier attempts not shown" in text
    assert "\x1b" not in text
    assert len(text) < 4000


def test_plain_text_loses_only_what_a_terminal_acts_on():
    text = "é\x1b[1;31m[red]\x1b]0;title\x07\x9b\x00\u202e\tb\r\nc\udcff"
    assert plain(text) == "é[red]\tb\nc\\udcff"
    assert shorten("0123456789", 7) == "01...89"


def test_a_stack_shows_the_task_and_not_what_ran_it():
    dump = (
        "Thread 0x1 (most recent call first):\n"
        '  File "/env/selectors.py", line 4 in select\n\n'
        "Current thread 0x2 (most recent call first):\n"
        '  File "/home/model.py", line 9 in simulate\n'
        '  File "/env/dask/_task_spec.py", line 7 in __call__\n'
        '  File "/env/elastic_mpi/engine/attempt.py", line 7 in __call__\n'
        '  File "/env/threading.py", line 9 in run\n\n'
        "Extension modules: yaml._yaml (total: 1)\n"
    )
    assert task_frames(dump).splitlines()[:-1] == ['File "/home/model.py", line 9 in simulate']
    of_a_builtin = dump.replace('  File "/home/model.py", line 9 in simulate\n', "")
    assert task_frames(of_a_builtin) == "(none: the task went straight into compiled code)"
    outside_a_task = dump.replace("attempt.py", "worker.py")
    assert task_frames(outside_a_task) == outside_a_task.partition("\n\nExtension")[0]


def test_a_dump_of_all_threads_gives_the_frames_of_one_task():
    entry = '  File "/lib/elastic_mpi/engine/worker/task_wrapper.py", line 9 in __call__'
    dump = (
        f'Thread 0x000a (most recent call first):\n  File "/m\\xe9.py", line 1 in f\n{entry}\n\n'
        f'Thread 0x000b (most recent call first):\n  File "/m.py", line 2 in g\n{entry}\n\n'
        'Current thread 0x000c (most recent call first):\n  File "/m.py", line 3 in idle\n'
    )
    first, second, idle, absent = (frames_of_thread(dump, thread) for thread in range(10, 14))
    assert '"/mé.py", line 1 in f' in first and "line 2" not in first and "wrapper" not in first
    assert "line 2 in g" in second and idle == absent == ""

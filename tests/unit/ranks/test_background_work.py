"""Work in a rank's or a task's background threads: a failure is reported, and the work goes on."""

import errno
import os
import shutil
import signal
from types import SimpleNamespace

from harness.waiting import wait_until

from elastic_mpi.programs.process import Program
from elastic_mpi.section.worker.scratch import MEASURE_EVERY, ScratchWatch, remove_scratch


def test_a_failed_measurement_is_reported_once_and_again_after_it_has_worked(monkeypatch, caplog):
    broken = OSError(errno.EIO, "Input/output error")
    answers = [broken, broken, (10**9, 10**9, 0), broken]

    def disk_usage(_):
        answer = answers.pop(0) if answers else broken
        if isinstance(answer, Exception):
            raise answer
        return answer

    monkeypatch.setattr(shutil, "disk_usage", disk_usage)
    watch = ScratchWatch(measures=True)
    worker = SimpleNamespace(scratch="/scratch/worker", shared=SimpleNamespace(spill_error=0))
    times = iter(range(0, 10**9, int(MEASURE_EVERY)))

    def is_full():
        return watch.trouble(worker, next(times))

    assert "/scratch has no space left" in wait_until(is_full, "the full disk")
    assert caplog.text.count("Input/output error") == 1
    wait_until(lambda: is_full() and len(caplog.records) == 2, "the second report")
    watch.close()


def test_a_scratch_folder_goes_with_its_lock(tmp_path, caplog):
    (tmp_path / "worker" / "storage").mkdir(parents=True)
    (tmp_path / "worker.dirlock").touch()
    remove_scratch(str(tmp_path / "worker")).result(timeout=30)
    assert not os.listdir(tmp_path) and not caplog.records


def test_a_scratch_folder_that_stays_is_reported(tmp_path, monkeypatch, caplog):
    (tmp_path / "worker" / "storage").mkdir(parents=True)
    monkeypatch.setattr(shutil, "rmtree", lambda *_, **__: None)
    remove_scratch(str(tmp_path / "worker"))
    wait_until(lambda: "cannot be removed" in caplog.text, "the report")
    assert str(tmp_path / "worker") in caplog.text


def test_a_programs_timeout_holds_after_an_error_in_its_watching_thread(caplog, internal_errors):
    errors = [RuntimeError("one bad step")]

    class Task:
        draining = False

        @property
        def is_abandoned(self):
            if errors:
                raise errors.pop()
            return False

    with Program(["sleep", "30"], None) as program:
        program.watch(Task(), 0.5, None, is_shielded=False)
        assert program.wait() == -signal.SIGKILL
    assert program.has_timed_out and "one bad step" in caplog.text
    assert internal_errors.expected()

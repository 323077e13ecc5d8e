"""Tests `elastic-mpi run` and the local fleet behind it."""

import fcntl
import os
import pty
import re
import signal
import struct
import termios
import textwrap

import pytest
from harness.pool import ELASTIC_MPI
from harness.slurm import SCRIPTS
from harness.waiting import wait_until

RUN = [ELASTIC_MPI, "run", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
ONE_WORKER = ["--sections", "1", "--ranks", "1"]


@pytest.fixture
def script(tmp_path):
    def write(text):
        (folder := tmp_path / "my scripts").mkdir(exist_ok=True)
        (folder / "main.py").write_text(textwrap.dedent(text))
        return folder / "main.py"

    return write


def scratch_left_by(process):
    return [name for name in os.listdir(process.temporary) if name.startswith("elastic-mpi")]


@pytest.mark.core
def test_the_example_survives_rehearsed_preemption(processes):
    example = [SCRIPTS / "examples" / "sweep.py", "--tasks", "40", "--seconds", "0.4"]
    run = processes.run("run", [*RUN, "--preempt-every", "2s", *example], timeout=150)
    assert run.code == 0
    assert "All 40 results are right" in run.output
    assert "40 tasks finished" in run.output
    assert re.search(r"[1-9]\d* (job was|jobs were) preempted; ", run.output)
    assert not re.search(r"\x1b|Traceback", run.output)
    assert not run.family()
    assert not scratch_left_by(run)


def test_a_script_gets_its_arguments_its_modules_and_its_exit_code_on_a_terminal(processes, script):
    path = script(
        """
        import pathlib, sys, time
        from distributed import Client
        from beside import double
        print(f"answer {Client().submit(double, sys.argv[1:]).result()}", flush=True)  # one write
        while not pathlib.Path("seen").exists():
            time.sleep(0.05)
        sys.exit(7)
        """
    )
    path.with_name("beside.py").write_text("def double(x): return x * 2")
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    # A session's leader takes the first terminal that it opens for its own.
    on_terminal = ["sh", "-c", f'exec "$@" <>{os.ttyname(terminal)} >&0 2>&0', "sh"]
    env = {"TERM": "xterm", "NO_COLOR": ""}
    run = processes.start("run", [*on_terminal, *RUN, *ONE_WORKER, path, "--ranks"], env)
    os.set_blocking(screen, False)
    with open(screen, "rb", buffering=0) as output, open(terminal):
        shown = bytearray()

        def shows(text):
            shown.extend(output.read() or b"")
            return text.encode() in shown

        wait_until(lambda: shows("1/1 tasks, 1 worker in 1 section"), "the progress line")
        (processes.folder / "seen").touch()
        wait_until(lambda: shows("Churn cost nothing"), "the summary")
        assert run.wait() == 7
    assert b"answer ['--ranks', '--ranks']" in shown
    assert shown.rindex(b"\x1b[r") > shown.rindex(b"\x1b[1;23r")  # The terminal is as it was.


def test_a_signal_ends_the_script_and_all_sections(processes, script):
    path = script(
        """
        import time
        from distributed import Client
        client = Client()
        client.wait_for_workers(1)
        print("ready", flush=True)
        client.submit(time.sleep, 600).result()
        """
    )
    run = processes.start("run", [*RUN, *ONE_WORKER, path])
    run.wait_for_output("ready")
    run.signal(signal.SIGTERM)
    assert run.wait() == 128 + signal.SIGTERM
    assert not run.family()
    assert not (processes.folder / "scheduler.json").exists()


def test_sections_that_cannot_start_end_the_run_with_their_error(processes, script):
    path = script("import time; time.sleep(600)")
    path.with_name("sitecustomize.py").write_text(
        "import os, sys\nif '--no-scheduler' in sys.orig_argv:\n"
        "    print('libmagic.so is missing', flush=True); os._exit(4)"
    )
    run = processes.run("run", [*RUN, path])
    assert run.code != 0
    assert "libmagic.so is missing" in run.output.partition("No section could start")[2]
    assert "Traceback" not in run.output
    assert not run.family()


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["missing.py"], "'missing.py' does not exist"),
        (["--sbatch", __file__, "--preempt-every", "5s", __file__], "Give only one"),
        (["--worker-class", "no.Such", __file__], "--worker-class"),
    ],
)
def test_bad_input_is_refused_before_anything_starts(processes, arguments, advice):
    run = processes.run("run", [*RUN, *arguments])
    assert (run.code, advice in run.output) == (2, True)
    assert not list(processes.folder.glob("scheduler.json*"))


def test_scale_says_when_there_is_nothing_to_scale(pool):
    assert "No pool is running" in pool.cli("scale", "2").output
    assert "MIN:MAX like 2:8" in pool.cli("scale", "8:2").output
    pool.coordinator()
    refused = pool.cli("scale", "2")
    assert (refused.code, "--sbatch" in refused.output) == (2, True)

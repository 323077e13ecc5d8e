"""Workers that are alive but of no use, and what is in the way that no new worker would mend."""

import os
import signal
import subprocess
import sys
import time

import pytest
from distributed import get_worker, wait
from harness.tasks import LONGEST
from harness.waiting import wait_until

pytestmark = pytest.mark.filterwarnings("ignore:elastic-mpi")


def stop_once(gate):
    gate.note("stops")
    if len(gate.starts("stops")) == 1:
        signal.raise_signal(signal.SIGSTOP)  # After os.kill, this thread could still return.


def block_the_loop():
    loop = get_worker().loop
    loop.add_callback(loop.call_later, 0.5, time.sleep, LONGEST)


def leak(nbytes):
    vars(sys)["leaked"] = b"x" * nbytes


@pytest.mark.slow
def test_stopped_silent_and_paused_workers_are_replaced_and_busy_ones_are_not(pool, gate):
    coordinator = pool.coordinator()
    names = ("stopped", "silent", "paused", "gil", "large")
    sections = {
        name: pool.section(name, 1, "--memory-limit", "1GB", "--resources", f"{name}=1")
        for name in names
    }
    client = pool.client(len(names))

    def on(name, *call):
        return client.submit(*call, resources={name: 1}, pure=False)

    def hold_while_large():
        hoard = b"x" * (850 * 10**6 - get_worker().monitor.get_process_memory())
        return gate.hold("large") and len(hoard)

    kept = [on(name, gate.big, n, 10**6) for n, name in enumerate(names[:3])]
    wait(kept, 60)
    old = {name: on(name, os.getpid).result() for name in names}
    busy = [on("gil", gate.hold_the_gil, "gil"), on("large", hold_while_large)]
    gate.wait_for_starts(5)
    on("silent", block_the_loop).result()
    on("paused", lambda: leak(850 * 10**6 - get_worker().monitor.get_process_memory())).result()
    began, stops = time.monotonic(), on("stopped", stop_once, gate)
    waiting = on("large", os.getpid)

    sections["silent"].wait_for_output("its event loop was silent")
    sections["stopped"].wait_for_output("its process was stopped")
    coordinator.wait_for_output("Replacing worker paused-0")
    assert all(on(name, os.getpid).result(60) != old[name] for name in names[:3])
    assert time.monotonic() - began < 60
    assert "its process was stopped" in pool.cli("explain", stops.key).output
    gate.open()
    client.gather([*busy, stops])
    assert waiting.result(60) == old["large"]
    assert [len(value) for value in client.gather(kept)] == [10**6] * 3
    assert [len(gate.starts(task)) for task in (0, 1, 2, "gil", "large")] == [1] * 5


def test_a_worker_ttl_that_the_user_has_set_bounds_holding_the_gil(pool, gate):
    limits = {"WORKER_TTL": "5s", "ALLOWED_FAILURES": "0"}
    pool.coordinator(env={f"DASK_DISTRIBUTED__SCHEDULER__{n}": v for n, v in limits.items()})
    pool.section("a", 1)
    [note] = pool.client(1).submit(gate.hold_the_gil, 0).exception(60).__notes__
    assert "silent for 5 seconds (Dask's worker-ttl)" in note and "in hold_the_gil" in note


def test_full_scratch_is_said_until_there_is_room(pool):
    small = pool.folder / "small"
    small.mkdir()
    own_mounts = ["unshare", "--mount", *["--map-root-user"] * bool(os.geteuid())]
    mount = f"mount -t tmpfs -o size=4m none {small}"
    if subprocess.run([*own_mounts, "sh", "-c", mount]).returncode:
        pytest.skip("cannot mount a small file system")

    class OnASmallDisk:
        folder = pool.folder

        def start(self, name, argv, env):
            argv = [*own_mounts, "sh", "-c", f'{mount} && exec "$@"', "sh", *argv]
            return pool.processes.start(name, argv, env)

    coordinator = pool.coordinator()
    type(pool)(OnASmallDisk()).section("a", 1, "--local-directory", small)
    client = pool.client(1)
    with pytest.warns(UserWarning, match=f"Scratch is full.*{small}.*no space left"):
        assert client.submit((small / "filler").write_bytes, bytes(10**7)).exception(60)
        wait_until(lambda: "Stalled   Scratch is full" in pool.cli("status").output, "the news")
    client.submit((small / "filler").unlink).result()
    wait_until(lambda: "Scratch" not in pool.cli("status").output, "the news to go")
    assert coordinator.output.count("Scratch is full") == 1


def test_a_slurm_that_does_not_answer_is_named_also_to_a_client_that_comes_later(pool):
    (commands := pool.folder / "bin").mkdir()
    refusal = "echo 'error: Unable to contact slurm controller (connect failure)' >&2; exit 1"
    for name in ("sbatch", "squeue", "scancel", "scontrol"):
        (commands / name).write_text(f"#!/bin/sh\n{refusal}\n")
        (commands / name).chmod(0o755)
    (script := pool.folder / "job.sh").write_text("#!/bin/sh\ntrue\n")
    path = {"PATH": f"{commands}:{os.environ['PATH']}"}
    coordinator = pool.coordinator("--sbatch", script, env=path)
    coordinator.wait_for_output("Slurm does not answer")
    with pytest.warns(UserWarning, match="Slurm does not answer") as warned:
        pool.client()
        wait_until(lambda: len(warned), "the warning")
    assert "Unable to contact slurm controller" in pool.cli("status").output
    assert coordinator.output.count("Slurm does not answer") == 1

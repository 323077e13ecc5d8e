"""The manual's notebook runs in a real Jupyter kernel, with its sections in a real Slurm."""

import re
import sys

import pytest
from harness.manual import Page
from harness.waiting import TIMEOUT, wait_until

pytestmark = [pytest.mark.slurm, pytest.mark.slow]

CELLS = re.split(r"(?m)^(?=# %%)", Page("docs/recipes.md").files()["notebook.py"])


class Kernel:
    def __init__(self, processes):
        from jupyter_client import BlockingKernelClient, write_connection_file

        folder = processes.folder
        file, _ = write_connection_file(str(folder / "kernel.json"), ip="127.0.0.1", key=b"test")
        argv = [sys.executable, "-m", "ipykernel_launcher", "-f", file]
        self.process = processes.start("kernel", argv, {"IPYTHONDIR": str(folder / "ipython")})
        self.client = BlockingKernelClient(connection_file=file)
        self.client.load_connection_file()
        self.client.start_channels()
        self.client.wait_for_ready(TIMEOUT)

    def run(self, cell):
        """Return what the cell has printed."""
        messages = []
        reply = self.client.execute_interactive(cell, timeout=TIMEOUT, output_hook=messages.append)
        assert reply["content"]["status"] == "ok", reply["content"]
        contents = [message["content"] for message in messages]
        return "".join(each["text"] for each in contents if each.get("name") == "stdout")


@pytest.fixture
def kernel(slurm, processes):
    Page("docs/tutorial.md").write_files(processes.folder)
    kernel = Kernel(processes)
    yield kernel
    kernel.client.stop_channels()


def test_results_outlast_the_jobs_that_made_them(slurm, kernel, pool):
    start, submit, go_on, close = CELLS
    kernel.run(start)
    assert kernel.run(submit) == "328350\n"

    kernel.run("first = set(client.nthreads())")
    slurm.scancel("--signal=KILL", "--full", *slurm.jobs("RUNNING"))
    have_gone = "print(first.isdisjoint(client.nthreads()))"
    wait_until(lambda: kernel.run(have_gone) == "True\n", "the first workers to go")
    assert kernel.run(go_on) == "9801\n"
    assert pool.json("status")["tasks"]["repeated"] == 0

    kernel.run(close)
    slurm.wait_for_no_jobs()
    kernel.client.shutdown()
    assert kernel.process.wait() == 0


def test_restarting_the_kernel_leaves_no_job(slurm, kernel):
    kernel.run(CELLS[0])
    kernel.run(CELLS[1])
    assert slurm.jobs("RUNNING")
    kernel.client.shutdown(restart=True)
    kernel.process.wait()
    slurm.wait_for_no_jobs()

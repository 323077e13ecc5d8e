"""The manual's notebook runs in a real Jupyter kernel, with its sections in a real Slurm."""

import re

import pytest
from harness.kernel import Kernel
from harness.manual import Page
from harness.waiting import wait_until

pytestmark = [pytest.mark.slurm, pytest.mark.slow]

CELLS = re.split(r"(?m)^(?=# %%)", Page("docs/recipes.md").files()["notebook.py"])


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

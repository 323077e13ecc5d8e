"""The examples that docs/programs.md names."""

from pathlib import Path

import pytest
from harness.pool import ELASTIC_MPI

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[3] / "scripts" / "examples"
QUIET = ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


def test_the_command_sweep(processes):
    assert processes.run("sweep", [EXAMPLES / "command_sweep" / "run", *QUIET]).code == 0
    outputs = sorted(processes.folder.glob("results/*/stdout"))
    assert [float(path.read_text()) for path in outputs] == [35.3, 40.8, 93.4, 107.8]


@pytest.mark.parametrize(
    ("script", "flags", "expected"),
    [
        ("saving_program.py", [], "Counted to [10, 20, 30]"),
        ("gpu_tasks.py", ["--gpus-per-worker", "1"], "Seed 7 ran on GPU GPU-"),
        ("mpi_tasks.py", [], "3.141593 from 1000 steps on 2 ranks"),
    ],
)
def test_the_scripts(processes, script, flags, expected):
    argv = [ELASTIC_MPI, "run", *QUIET, "--sections", "1", *flags, EXAMPLES / script]
    done = processes.run("run", argv, {"CUDA_VISIBLE_DEVICES": "GPU-a,GPU-b"})
    assert done.code == 0 and expected in done.output

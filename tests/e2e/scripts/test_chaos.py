import os
import sys
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[3] / "scripts"


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_a_short_round_of_chaos_breaks_no_promise(processes, tmp_path):
    argv = [sys.executable, "-m", "chaoslib", "--seed", "3", "--length", "25", "--folder", tmp_path]
    path = {"PYTHONPATH": f"{SCRIPTS}{os.pathsep}{os.environ['PYTHONPATH']}"}
    chaos = processes.start("chaos", argv, path)
    try:
        assert chaos.wait(300) == 0, chaos.output
    finally:
        chaos.popen.terminate()  # not a kill: only it knows the processes of its round
        chaos.wait()
    assert "1 of 1 rounds passed" in chaos.output

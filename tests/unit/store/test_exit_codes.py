"""A process leaves its exit code in the state folder, and only 0 counts as a success."""

import subprocess
import sys

import pytest

from elastic_mpi.store.folder import StateFolder
from elastic_mpi.store.results import exit_codes

SCRIPT = """
import atexit, os, pathlib, sys
from elastic_mpi.site.processes.exit_code import write_at_exit
from elastic_mpi.store.results import exit_codes
atexit.register(lambda: write_at_exit(exit_codes.open_for(pathlib.Path(sys.argv[1]), "script")))
"""


@pytest.mark.parametrize(
    ("ending", "succeeds"),
    [
        ("pass", True),
        ("sys.exit()", True),
        ("typo", False),
        ("sys.exit(2)", False),
        ("sys.exit('message')", False),
        ("atexit._run_exitfuncs(); os._exit(0)", False),
        ("atexit._run_exitfuncs(); os.kill(os.getpid(), 9)", False),
    ],
)
def test_only_an_exit_with_0_is_a_success(tmp_path, ending, succeeds):
    StateFolder.open(tmp_path)
    subprocess.run([sys.executable, "-c", SCRIPT + ending, tmp_path], capture_output=True)
    assert exit_codes.read(tmp_path) == {"script": succeeds}
    assert exit_codes.read(tmp_path).get("script", False) == succeeds

"""The README shows what tests/slurm/test_tutorial.py runs."""

from harness.manual import Page


def test_its_job_script_is_the_tutorials_without_a_name():
    readme, tutorial = (Page(p).files()["section.sh"] for p in ("README.md", "docs/tutorial.md"))
    assert readme == tutorial.replace(' --name "job$SLURM_JOB_ID"', "")

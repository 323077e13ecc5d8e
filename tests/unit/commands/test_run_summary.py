"""Tests the progress line and the summary of `elastic-mpi run`."""

import asyncio
from types import SimpleNamespace

import pytest

from elastic_mpi.cli.run_progress import progress, summary
from elastic_mpi.cli.run_script import _wait_for_script
from elastic_mpi.core.fleet.policy import SURPLUS
from elastic_mpi.core.history.fold import History

DRAINED = [("draining", "it got SIGTERM"), ("left", "it got SIGTERM")]
KILLED = [("draining", "it got SIGUSR1"), ("cancelled", "it got SIGUSR1")]
VANISHED = [("lost", "its connections closed")]
NO_COST = "Churn cost nothing."


def history_of(*lives, events=()):
    """Make a history. Each life lists the states and reasons of a section after it was active."""
    history = History()
    for number, life in enumerate(lives):
        for state, reason in [("active", None), *life]:
            fields = {"section": f"s{number}", "name": "s", "state": state, "reason": reason}
            history.apply({"t": 1.0, "kind": "section", **fields})
    for event in events:
        history.apply({"t": 2.0, **event})
    return history


def churn_lines(history):
    return [line.removeprefix("elastic-mpi: ") for line in summary(history).splitlines()[1:]]


@pytest.mark.parametrize(
    ("lives", "line"),
    [
        ([DRAINED] * 7, "7 jobs were preempted; all drained in time."),
        ([DRAINED, KILLED, DRAINED], "3 jobs were preempted; 2 drained in time."),
        ([KILLED] * 2, "2 jobs were preempted; none drained in time."),
        ([DRAINED], "1 job was preempted; it drained in time."),
        ([VANISHED] * 2, "2 sections vanished without explanation."),
        (
            [[*VANISHED, ("cancelled", "its job was preempted")]],
            "1 job was preempted; it did not drain in time.",
        ),
    ],
)
def test_sections_that_were_taken_away_are_counted(lives, line):
    assert churn_lines(history_of(*lives)) == [line, NO_COST]


@pytest.mark.parametrize(
    "life",
    [
        [("left", "the pool has ended: its script ended")],
        [("cancelled", "its connections closed")],  # It was killed as the pool stopped.
        [("draining", SURPLUS), ("left", SURPLUS), ("left", "its job was cancelled")],
        [("draining", "it was asked to (elastic-mpi drain)"), ("left", None)],
        [("draining", "its walltime is nearly over"), ("left", "its job reached its time limit")],
        [("draining", "it got SIGINT"), ("left", "it got SIGINT")],
    ],
)
def test_sections_that_were_let_go_are_not(life):
    assert churn_lines(history_of(life)) == [NO_COST]


def test_a_resumed_script_is_told_why_so_few_tasks_ran():
    history = history_of(events=[{"kind": "totals", "kept": {"reused": 27}}])
    assert churn_lines(history) == ["Reused 27 results of an earlier run.", NO_COST]


def test_interrupted_and_repeated_attempts_are_the_cost():
    attempt = {"key": "k", "section": "s0", "verdict": "cancelled", "seconds": 9.0, "saved": 7.0}
    work = {"since": 1.0, "sections": {"s0": [4, 8.0]}, "repeated": {"s0": [2, 3.0]}}
    events = [
        {"kind": "attempt", **attempt},
        {"kind": "work", **work},
        {"kind": "totals", "tasks": {"waiting": 1, "finished": 4, "repeated": 2}},
    ]
    history = history_of(DRAINED, events=events)
    assert churn_lines(history) == [
        "1 job was preempted; it did not drain in time.",
        "Churn cost 2s of compute in 1 interrupted attempt and 3s of compute in 2 repeated "
        "attempts (goodput 75.0%).",
    ]
    assert "] 4/5 tasks" in progress(history)
    assert progress(history).endswith("1 interrupted, 2 repeated")


def test_a_fault_in_the_progress_line_does_not_end_the_script(internal_errors):
    def show(text):
        raise ValueError("a fault in the line")

    script = SimpleNamespace(poll=iter([None, None, 7]).__next__)
    coordinator = SimpleNamespace(
        journal=SimpleNamespace(history=history_of()), fleet=SimpleNamespace(paused=None)
    )
    assert asyncio.run(_wait_for_script(script, coordinator, SimpleNamespace(show=show))) == 7
    assert len(internal_errors.expected()) == 1

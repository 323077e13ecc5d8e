"""The chaos script proves something only if its checks can fail and its plans replay."""

from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest


@pytest.fixture
def chaos(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")
    from chaoslib import checks, plan, stage

    return SimpleNamespace(checks=checks, plan=plan, stage=stage)


def fault(at, action, target):
    entry = {"event": "fault", "began": at, "at": at, "action": action, "target": target}
    return {**entry, "leads": target == "coordinator"}


def test_a_seed_fixes_the_plan_and_a_few_seeds_use_every_fault(chaos):
    plans = [chaos.plan.make_plan(seed, 40) for seed in range(20)]
    assert plans[0] == chaos.plan.make_plan(0, 40) != plans[1]
    used = {fault.action for plan in plans for fault in plan}
    methods = {name for name in vars(chaos.stage.Stage) if not name.startswith("_")}
    assert used == methods - {"apply", "workers"}
    for plan in plans:
        first = {fault.target: fault.action for fault in reversed(plan)}
        assert {first[name] for name in first if name not in ("coordinator", "client")} == {"add"}
        assert Counter(fault.action for fault in plan)["crash_worker"] <= 3


@pytest.mark.parametrize(
    ("struck", "excused"),
    [
        (fault(10.5, "kill_at_once", "s1"), True),
        (fault(10.5, "kill_coordinator", "coordinator"), True),
        (fault(10.5, "kill_at_once", "s2"), False),
        (fault(11.5, "kill_at_once", "s1"), False),
    ],
)
def test_only_a_result_that_was_hit_when_new_may_be_recomputed(chaos, struck, excused):
    entries = [
        {"event": "start", "at": 9.0, "task": "a", "section": "s1"},
        {"event": "held", "at": 10.0, "task": "a"},
        struck,
        {"event": "start", "at": 15.0, "task": "a", "section": "s3"},
    ]
    assert bool(list(chaos.checks.recomputed(entries))) is not excused


def test_an_innocent_task_may_be_charged_only_for_a_worker_that_was_crashed(chaos):
    step = {"verdict": "crashed", "section": "s1#2", "cause": "SIGKILL"}
    histories = [{"stories": [{"key": "work-1", "outcome": "finished", "steps": [step]}]}]
    assert not list(chaos.checks.blamed(histories, [fault(1, "crash_worker", "s1")]))
    assert list(chaos.checks.blamed(histories, [fault(1, "kill_one_by_one", "s1")]))

"""The chaos script proves something only if its checks can fail and its plans replay."""

import errno
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from harness.waiting import wait_until

SCRIPTS = Path(__file__).parents[3] / "scripts"
FROZEN_FOR_GOOD = ((5, "freeze"), (8, "kill_at_once"))


@pytest.fixture
def chaos(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    from chaoslib import checks, disk, ledger, plan, round, stage, tally

    return SimpleNamespace(
        checks=checks, disk=disk, ledger=ledger, plan=plan, round=round, stage=stage, tally=tally
    )


def fault(at, action, target):
    entry = {"event": "fault", "began": at, "at": at, "action": action, "target": target}
    return {**entry, "leads": target == "coordinator"}


def helped(at, action, target):
    return {**fault(at, action, target), "event": "help"}


def start(at, task="a"):
    return {"event": "start", "at": at, "task": task, "section": "s3"}


def end(at, task="a", **facts):
    entry = {"event": "end", "began": at - 0.5, "at": at, "task": task, "slow": True}
    return {**entry, "section": "s1", "worker": "w1", **facts}


def in_order(*entries):
    return sorted(entries, key=lambda entry: entry["at"])


def test_a_seed_fixes_the_plan_and_a_few_seeds_use_every_fault(chaos):
    plans = [chaos.plan.make_plan(seed, 40) for seed in range(20)]
    assert plans[0] == chaos.plan.make_plan(0, 40) != plans[1]
    used = {fault.action for plan in plans for fault in plan}
    methods = {name for name in vars(chaos.stage.Stage) if not name.startswith("_")}
    assert used == methods - {"apply", "is_complete", "is_computing"}
    for plan in plans:
        first = {fault.target: fault.action for fault in reversed(plan)}
        others = ("coordinator", "client", "disk", "file")
        assert {first[name] for name in first if name not in others} == {"add"}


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


@pytest.mark.parametrize(
    ("has_inputs", "first", "second", "excused"),
    [
        (True, "coordinator", "kill_client_and_coordinator", True),
        (False, "coordinator", "kill_client_and_coordinator", False),
        (True, "s2", "kill_client_and_coordinator", False),
        (True, "coordinator", "kill_coordinator", False),
    ],
)
def test_resume_may_miss_only_what_follows_a_takeover(chaos, has_inputs, first, second, excused):
    entries = [fault(5, "kill_at_once", first), end(10, has_inputs=has_inputs)]
    entries += [
        {"event": "held", "at": 10, "task": "a"},
        fault(13, second, "coordinator"),
        start(15),
    ]
    assert bool(list(chaos.checks.recomputed(entries))) is not excused


def test_an_innocent_task_may_be_charged_only_for_a_worker_that_was_crashed(chaos):
    step = {"verdict": "crashed", "section": "s1#2", "cause": "SIGKILL"}
    histories = [{"stories": [{"key": "work-1", "outcome": "finished", "steps": [step]}]}]
    assert not list(chaos.checks.blamed(histories, [fault(1, "crash_worker", "s1")]))
    assert list(chaos.checks.blamed(histories, [fault(1, "kill_one_by_one", "s1")]))


@pytest.mark.parametrize(
    ("meanwhile", "excused"),
    [
        ([], False),
        ([fault(13, "kill_at_once", "s1")], False),
        ([fault(11, "freeze", "s2")], False),
        ([fault(11, "freeze", "s1")], True),
        ([fault(11, "freeze", "coordinator")], True),
        ([fault(11, "freeze", "coordinator"), helped(12, "thaw", "coordinator")], False),
        ([fault(at, action, "s2") | {"leads": True} for at, action in FROZEN_FOR_GOOD], False),
        ([fault(9, "hang_disk", "disk"), helped(14, "mend_disk", "disk")], True),
        ([fault(9, "hang_disk", "disk"), helped(11, "mend_disk", "disk")], False),
        ([fault(8, "fill_disk", "disk"), helped(9, "mend_disk", "disk")], True),
        ([fault(13, "fill_disk", "disk")], False),
        ([fault(14, "kill_client_and_coordinator", "coordinator")], True),
    ],
)
def test_a_slow_task_may_run_again_only_if_there_was_no_time_to_keep_it(chaos, meanwhile, excused):
    answers = [{"event": "answer", "at": n / 4, "workers": ["w1"]} for n in range(60)]
    entries = in_order(end(10), *meanwhile, *answers, start(15))
    assert bool(list(chaos.checks.repeated(entries))) is not excused


@pytest.mark.parametrize(("submitted_at", "excused"), [(8, True), (9.2, False)])
def test_what_a_killed_client_had_submitted_may_be_repeated(chaos, submitted_at, excused):
    answers = [{"event": "answer", "at": n / 4, "workers": ["w1"]} for n in range(60)]
    kill = fault(9, "kill_client_and_coordinator", "coordinator")
    entries = in_order({"event": "began", "at": submitted_at}, kill, end(10), *answers, start(15))
    assert bool(list(chaos.checks.repeated(entries))) is not excused


@pytest.mark.parametrize(("ended_at", "is_alone"), [(8, True), (14, False)])
def test_a_frozen_attempt_may_not_go_on_once_another_has_begun(chaos, ended_at, is_alone):
    first = start(7) | {"pid": 1}, end(ended_at, pid=1)
    entries = in_order(*first, start(10) | {"pid": 2}, end(11, pid=2))
    assert bool(list(chaos.checks.overlapping(entries))) is not is_alone


def test_a_file_must_stay_as_its_task_has_left_it(chaos, tmp_path):
    (path := tmp_path / "out").write_text("all")
    entries = [{"event": "wrote", "path": str(path), "text": "all"}]
    assert not list(chaos.checks.changed_files(entries))
    path.write_text("a")
    assert list(chaos.checks.changed_files(entries))


@pytest.mark.parametrize(("target", "excused"), [("s1", False), ("coordinator", True)])
def test_the_loss_of_a_section_may_not_cost_a_random_value(chaos, target, excused):
    entries = [fault(5, "kill_at_once", target), {"event": "stopped", "at": 9, "task": "a"}]
    assert bool(list(chaos.checks.stopped_needlessly(entries))) is not excused


@pytest.mark.parametrize(("taken_at", "excused"), [(11, True), (14.5, False)])
def test_an_attempt_with_slow_imports_is_judged_by_when_it_was_handed_out(chaos, taken_at, excused):
    answers = [{"event": "answer", "at": n / 4, "workers": ["w1"] * (n > 48)} for n in range(60)]
    entries = in_order(end(10), *answers, start(15) | {"taken_at": taken_at})
    assert bool(list(chaos.checks.repeated(entries))) is not excused


def test_a_result_is_not_safe_while_the_pool_lacks_its_worker(chaos):
    answers = [{"event": "answer", "at": n / 4, "workers": ["w2"]} for n in range(60)]
    assert not list(chaos.checks.repeated(in_order(end(10), *answers, start(15))))


@pytest.mark.parametrize(("restored_at", "excused"), [(9, True), (14, False)])
def test_a_step_may_be_repeated_by_an_attempt_that_began_before_it(chaos, restored_at, excused):
    answers = [{"event": "answer", "at": n / 4, "workers": ["w1"]} for n in range(60)]
    entries = in_order(end(10), *answers, start(15) | {"decided_at": restored_at})
    assert bool(list(chaos.checks.repeated(entries))) is not excused


def test_only_new_work_counts_as_an_advance(chaos):
    faults = [fault(n, "kill_at_once", f"s{n}") for n in range(30)]
    answers = [{"event": "answer", "at": n / 4, "workers": ["w1"]} for n in range(120)]
    repeats, news = [end(n) for n in range(30)], [end(n, n) for n in (10, 20)]
    assert list(chaos.checks.standstills(in_order(*faults, *answers, *repeats)))
    assert not list(chaos.checks.standstills(in_order(*faults, *answers, *news)))
    assert not list(chaos.checks.standstills(in_order(*faults, *repeats)))


@pytest.mark.parametrize(
    ("began", "meanwhile", "excused"),
    [
        (11.0, [], True),
        (10.5, [], False),
        (10.5, [fault(10.2, "kill_coordinator", "coordinator")], False),
        (10.5, [fault(10.2, "freeze", "s1")], False),
    ],
)
def test_a_lock_has_one_holder_whatever_happens(chaos, began, meanwhile, excused):
    hold = {"event": "locked", "lock": "x"}
    first = end(11, "a") | hold | {"began": 10.0}
    second = end(12, "b", section="s2") | hold | {"began": began}
    assert bool(list(chaos.checks.shared_locks([*meanwhile, first, second]))) is not excused


def test_an_internal_error_fails_a_round(chaos):
    process = SimpleNamespace(log=Path("1.log"), output="The coordinator met an internal error")
    assert list(chaos.checks.own_tracebacks([process]))


@pytest.mark.parametrize("verdict", ["hangs", "spins"])
def test_a_silent_pool_gets_repairs_but_no_fault_and_fails(chaos, monkeypatch, tmp_path, verdict):
    taken = []
    stage = SimpleNamespace(resume=lambda _: None, apply=taken.append, client=None, coordinators=[])
    stage.ledger = SimpleNamespace(read=lambda *_: [start(0)])
    monkeypatch.setattr(chaos.round, "_isolate", lambda *_: None)
    monkeypatch.setattr(chaos.round, "Stage", lambda *_: stage)
    monkeypatch.setattr(chaos.round, "RECOVER_WITHIN", 0.2)
    monkeypatch.setattr(chaos.round, "FINISH_WITHIN", 0.3)
    stage.is_computing = lambda: verdict == "spins"
    steps = [("freeze", "s1", 0), ("kill_at_once", "s2", 1), ("thaw", "s1", 0)]
    plan = [chaos.plan.Step(0, *step) for step in steps]
    with pytest.raises(AssertionError, match=f"the pool {verdict}"):
        chaos.round.Round(1, plan, tmp_path)._storm()
    assert [step.action for step in taken] == ["freeze", "thaw"]


def test_the_tally_leaves_out_faults_that_reached_nothing(chaos):
    entries = [fault(1, "slow_disk", "disk"), helped(2, "mend_disk", "disk")]
    entries += [fault(3, "hang_disk", "disk"), {"event": "met", "at": 3.5}]
    entries += [fault(4, "drain", "s1"), fault(5, "drain", "s2"), end(6), end(7), end(8, "b")]
    tally = chaos.tally.Tally.of_round(entries, refused_drains=1, changes=0)
    assert tally.faults == {"hang_disk": 1, "drain": 1}
    assert (tally.slow_runs, tally.slow_tasks) == (3, 2)


def test_a_failed_round_starts_the_count_again_and_fails_the_run(chaos):
    one = chaos.tally.Tally.of_round([fault(1, "warn", "s1")], 0, 0)
    score, wants_more = chaos.tally.Score(goal=2, duration=0), []
    for has_passed in (True, False, True, True):
        score.add(one, has_passed)
        wants_more.append(score.wants_more(1))
    assert wants_more == [True, True, True, False]
    assert not score.has_passed


@pytest.mark.parametrize("trouble", ["full", "hung"])
def test_the_state_folder_alone_has_the_trouble(chaos, monkeypatch, tmp_path, trouble):
    (state := tmp_path / "state").mkdir()
    (tmp_path / "ledger").touch()
    monkeypatch.setenv(chaos.ledger.LEDGER, str(tmp_path / "ledger"))
    monkeypatch.setenv(chaos.disk.FOLDER, str(state))
    monkeypatch.setenv("PYTHONPATH", f"{SCRIPTS}:{SCRIPTS / 'chaoslib' / 'startup'}")
    chaos.disk.spoil(trouble)
    argv = [sys.executable, "-c", f"open('other', 'w'); open('{state}/file', 'w')"]
    with subprocess.Popen(argv, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as writer:
        try:
            wait_until(lambda: chaos.ledger.Reader().read("met"), "the writer to meet it")
            assert (tmp_path / "other").exists()
            assert not (state / "file").exists()
        finally:
            chaos.disk.mend()
        assert (os.strerror(errno.ENOSPC) in writer.communicate()[1]) is (trouble == "full")
    assert (state / "file").exists() is (trouble == "hung")


@pytest.mark.parametrize(
    ("trouble", "number"), [("full-everywhere", errno.ENOSPC), ("faulty", errno.EIO)]
)
@pytest.mark.parametrize("name", ["pool.json", ".pool.json.draft", "pool.json.epochs", "other"])
def test_some_troubles_strike_beside_the_scheduler_file_too(
    chaos, monkeypatch, tmp_path, trouble, number, name
):
    monkeypatch.setenv(chaos.ledger.LEDGER, str(tmp_path / "ledger"))
    monkeypatch.setenv(chaos.disk.FOLDER, str(tmp_path / "pool.json.state"))
    monkeypatch.setenv("PYTHONPATH", f"{SCRIPTS}:{SCRIPTS / 'chaoslib' / 'startup'}")
    chaos.disk.spoil(trouble)
    argv = [sys.executable, "-c", f"for _ in range(500): open('{tmp_path / name}', 'w')"]
    done = subprocess.run(argv, capture_output=True, text=True)
    assert (os.strerror(number) in done.stderr) is (name != "other")

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import to_builtins
from msgspec.structs import asdict

from elastic_mpi.core.history import fold as limits
from elastic_mpi.core.history.bill import bill_of, campaign_bill
from elastic_mpi.core.history.fold import History
from elastic_mpi.core.history.timeline import MAX_BINS

START = 1_000_000.0


def fold(*events, history=None):
    history = history or History()
    history.apply({"t": START, "kind": "alive"})
    for offset, event in events:
        history.apply({"t": START + offset, **event})
    return history


def section(name, state, **fields):
    return {"kind": "section", "section": name, "name": name, "state": state, **fields}


def attempt(key, name, verdict, seconds, **fields):
    place = {"section": name, "rank": 0, "host": "node", "cause": "why"}
    return {"kind": "attempt", "key": key, "verdict": verdict, "seconds": seconds} | place | fields


def work(since, name, tasks, seconds):
    return {"kind": "work", "since": START + since, "sections": {name: [tasks, seconds]}}


def repeated(since, name, tasks, seconds):
    return work(since, name, 0, 0) | {"sections": {}, "repeated": {name: [tasks, seconds]}}


def test_compute_is_split_by_what_came_of_it():
    history = fold(
        (0, section("a", "active", workers=2, threads=2)),
        (10, work(8, "a", 3, 12.0)),
        (11, attempt("bad", "a", "crashed", 1.0)),
        (12, section("a", "lost", workers=2, threads=2)),
        (13, attempt("x", "a", "lost", 2.0)),
        (13, attempt("y", "a", "cancelled", 1.0)),
        (20, section("a", "cancelled", reason="preempted")),
    )
    assert asdict(history.compute) == {"useful": 12.0, "repeated": 0, "lost": 3.0, "failed": 1.0}
    assert (history.goodput, history.lost_seconds, history.interrupted) == (0.75, 3.0, 2)
    assert history.capacity(START + 100) == 24.0
    record = history.sections["a"]
    assert (record.ended_at, record.workers, record.peak_workers) == (START + 12, 0, 2)
    assert [step["state"] for step in record.steps] == ["active", "lost", "cancelled"]


def test_a_long_task_is_spread_over_the_time_that_it_ran():
    history = fold((0, section("a", "active", threads=1)), (40, work(38, "a", 1, 30.0)))
    useful, width = history.timeline.lanes["a"]["useful"], history.timeline.width
    assert (useful[int(5 / width)], useful[int(15 / width)]) == (0, width)


def test_repeated_work_is_counted_apart_and_lowers_goodput():
    history = fold(
        (0, section("a", "active", threads=2)),
        (5, work(0, "a", 3, 6.0) | {"repeated": {"a": [1, 1.0]}}),
        (6, repeated(5, "a", 2, 2.0)),
        (7, repeated(6, "forgotten", 1, 1.0)),
    )
    record = history.sections["a"]
    assert (record.tasks_done, record.tasks_repeated, record.compute.repeated) == (3, 3, 3.0)
    assert (history.compute.repeated, history.goodput) == (4.0, 0.6)


@pytest.mark.parametrize(("verdict", "kind"), [("cancelled", "lost"), ("crashed", "failed")])
@pytest.mark.parametrize(("saved", "useful"), [(8.0, 8.0), (None, 0), (10.5, 10.0), (-1.0, 0)])
def test_the_time_before_a_checkpoint_is_useful(verdict, kind, saved, useful):
    history = fold((0, section("a", "active")), (10, attempt("k", "a", verdict, 10.0, saved=saved)))
    for compute in history.compute, history.sections["a"].compute:
        assert (compute.useful, getattr(compute, kind)) == (useful, 10 - useful)
    assert history.stories[0].steps[0]["saved"] == useful


@pytest.mark.parametrize(
    ("reason", "preempted", "departures"),
    [("new words", True, {"drained": 1}), ("it got SIGTERM", False, {})],
)
def test_a_flag_and_not_the_words_makes_a_preemption(reason, preempted, departures):
    history = fold(
        (0, section("a", "active", preempted=False)),
        (1, section("a", "draining", reason=reason, preempted=preempted)),
        (2, section("a", "left", reason="its job was cancelled", preempted=True)),
    )
    assert history.departures == History.from_dict(history.to_dict()).departures == departures


@pytest.mark.parametrize(
    ("reason", "departures"),
    [("it got SIGTERM", {"drained": 1}), ("it got SIGINT", {}), ("it was asked to", {})],
)
def test_the_events_and_snapshots_of_an_earlier_release_have_only_words(reason, departures):
    history = fold((1, section("a", "draining", reason=reason)), (2, section("a", "left")))
    snapshot = history.to_dict()
    del snapshot["sections"][0]["preempted"]
    assert history.departures == History.from_dict(snapshot).departures == departures


def test_a_retried_task_is_no_longer_a_failure():
    failure = {"kind": "task-failed", "key": "k", "call": "f(1)", "error": "Boom", "text": "..."}
    history = fold((1, attempt("k", "a", "crashed", 1.0)), (2, failure))
    assert [story.key for story in history.failed] == ["k"]
    fold((3, {"kind": "task-finished", "key": "k", "section": "a"}), history=history)
    (story,) = history.troubled
    assert (story.outcome, story.call, list(history.failed)) == ("finished", "f(1)", [])


@pytest.mark.slow
def test_a_long_stormy_run_stays_bounded_with_exact_totals():
    history = fold((0, {"kind": "task-failed", "key": "first", "error": "Boom"}))
    sections = 3 * limits.MAX_ENDED
    for n in range(sections):
        name, t = f"s{n}", 100.0 * n
        fold(
            (t, {"kind": "job", "ticket": name, "state": "pending"}),
            (t, section(name, "active", threads=1, ticket=name)),
            (t + 50, work(t, name, 400, 50.0)),
            (t + 60, attempt(f"k{n}", name, "crashed", 1.0, stack="s" * 4000, stderr="e" * 4000)),
            (t + 90, attempt("unlucky", name, "cancelled", 2.0)),
            (t + 90, section(name, "cancelled", reason="its job was preempted")),
            (t + 90, {"kind": "job", "ticket": name, "state": "cancelled"}),
            (t + 90, {"kind": "note", "level": "info", "text": name}),
            history=history,
        )
    assert len(json.dumps(history.to_dict())) < 3_000_000
    assert len(history.sections) == len(history.jobs) == limits.MAX_ENDED
    assert history.section_counts == {"cancelled": sections}
    assert history.departures == {"cut short": sections}
    assert history.lost_seconds == 2.0 * sections
    assert history.capacity(START) == 90.0 * sections
    stories = {story.key: story for story in history.stories}
    assert stories["first"].outcome == "failed"
    assert stories["unlucky"].omitted + len(stories["unlucky"].steps) == sections


names = st.sampled_from("abc")
seconds = st.floats(0, 1e4)
events = st.one_of(
    st.builds(section, names, st.sampled_from(["active", "lost"]), threads=st.integers(0, 9)),
    st.builds(attempt, names, names, st.sampled_from(["lost", "crashed"]), seconds),
    st.builds(attempt, names, names, st.just("lost"), seconds, saved=seconds),
    st.builds(repeated, seconds, names, st.integers(0, 9), seconds),
    st.builds(work, seconds, names, st.integers(0, 9), seconds),
    st.builds(dict, kind=st.just("task-failed"), key=names, error=st.text()),
    st.builds(dict, kind=st.just("job"), ticket=names, state=st.sampled_from(["pending", "left"])),
)
runs = st.lists(st.tuples(st.floats(-10, 1e6), events), max_size=20)


@given(runs, runs)
def test_a_snapshot_can_stand_in_for_the_events_before_it(before, after):
    whole = fold(*before)
    snapshot = whole.to_dict()
    frozen = json.dumps(snapshot)
    resumed = fold(*after, history=History.from_dict(json.loads(frozen)))
    assert fold(*after, history=whole).to_dict() == resumed.to_dict()
    assert json.dumps(snapshot) == frozen


@given(runs)
def test_the_timeline_holds_all_of_a_sections_compute(run):
    history = fold(*run)
    for name, lane in history.timeline.lanes.items():
        for kind, series in lane.items():
            spent = getattr(history.sections[name].compute, kind)
            assert sum(series.values) == pytest.approx(spent, abs=1, rel=1e-3)
            assert series.first + len(series.values) <= MAX_BINS


def test_a_campaign_is_one_story_in_which_each_run_is_billed_once_and_the_gap_not_at_all():
    def joins(name, at):
        fields = {"threads": 1, "allocation": name, "cores": 1, "allocated_at": START + at}
        return at, section(name, "active", **fields)

    def started(pool, **fields):
        return {"kind": "pool-started", "pool": pool, "host": pool, **fields}

    def finished(count):
        return {"kind": "totals", "tasks": {"finished": count, "running": 1}}

    first = fold((0, started("first")), joins("a", 0), (9, work(0, "a", 2, 8.0)), (10, finished(2)))
    billed = to_builtins(campaign_bill(first, START + 10))
    second = fold(
        (100, started("second", seen_at=START + 10, why="it was killed", billed=billed)),
        (10, section("a", "lost")),
        joins("b", 100),
        (105, work(100, "b", 1, 3.0)),
        (105, finished(1)),
        history=History.from_dict(first.to_dict()),
    )
    assert second.totals.tasks == {"finished": 3, "running": 1}
    assert (second.pool.started_at, second.capacity(START + 105)) == (START, 15)
    own, whole = bill_of(second, START + 105), campaign_bill(second, START + 105)
    assert (own.allocated, own.used) == (5, 3)
    assert (whole.runs, whole.allocated, whole.used) == (2, 15, 11)

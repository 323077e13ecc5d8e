"""When a standby takes over, whom a successor waits for, and that one claim wins."""

import itertools
import math
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from elastic_mpi.config.settings import Settings
from elastic_mpi.coordinator.leader_lease import (
    LeaderLease,
    TakeoverLost,
    TakeoverRequest,
    inherit_settings,
)
from elastic_mpi.core.failover.rejoin_window import RejoinWindow
from elastic_mpi.core.failover.standby import LeaderMonitor, Lease, Port, Standbys, is_renewal_due
from elastic_mpi.transport.epochs import EpochClaim, Epochs
from elastic_mpi.transport.scheduler_file import write_stop_marker


def takes_over_after(port, *, renewed=False, **lease):
    monitor = LeaderMonitor("me", lost_after=20)
    for step in range(1000):
        if monitor.check(Lease(beat=step * renewed, **lease), port, step / 10):
            return step / 10
    return math.inf


@pytest.mark.parametrize(
    ("port", "lease", "seconds"),
    [
        (Port.REFUSES, {}, 1.2),
        (Port.REFUSES, {"preferred_standby": "me"}, 1.2),
        (Port.REFUSES, {"preferred_standby": "another"}, 1.8),
        (Port.UNPUBLISHED, {"ended": "left", "preferred_standby": "me"}, 0),
        (Port.UNPUBLISHED, {"ended": "left", "preferred_standby": "another"}, 1.8),
        (Port.UNPUBLISHED, {}, 3),
        (Port.UNPUBLISHED, {"renewed": True}, math.inf),  # It is starting.
        (Port.OPEN, {}, 20),  # It is frozen.
        (Port.SILENT, {"hears_others": True}, 20),  # Its node is down.
        (Port.OPEN, {"renewed": True}, math.inf),  # It is busy.
        (Port.SILENT, {"renewed": True}, 20),  # It is cut off.
        (Port.SILENT, {"renewed": True, "hears_others": True}, math.inf),
        (Port.REFUSES, {"rest": 2.8}, 4),
        (Port.UNPUBLISHED, {"rest": 2.8}, 5.8),  # A job script has deleted the scheduler file.
        # A firewall refuses the standby.
        (Port.REFUSES, {"renewed": True, "hears_others": True}, math.inf),
    ],
)
def test_the_network_and_the_lease_decide_together(port, lease, seconds):
    assert takes_over_after(port, **lease) == pytest.approx(seconds, abs=0.15)


@pytest.mark.parametrize(("last_renewal", "seconds"), [(0, 0.5), (2, 1.4)])
def test_it_is_quicker_if_the_port_and_the_lease_stop_together(last_renewal, seconds):
    monitor = LeaderMonitor("me", lost_after=20)
    monitor.check(Lease(beat=-9), Port.OPEN, -9)
    monitor.answered(0)
    looks = ((Lease(beat=min(step, last_renewal)), Port.REFUSES, step / 10) for step in range(99))
    assert next(look[2] for look in looks if monitor.check(*look)) == pytest.approx(
        seconds, abs=0.15
    )


def test_a_rest_does_not_delay_a_standby_that_the_coordinator_would_miss():
    monitor, standbys = LeaderMonitor("me", lost_after=20), Standbys()
    monitor.answered(0)
    standbys.heard("me", 100, 0)
    times = [step / 10 for step in range(99)]
    lease = Lease(rest=2.8)
    assert next(now for now in times if monitor.check(lease, Port.REFUSES, now)) == 0.5
    assert monitor.serves_on_for(lease) == 0
    assert [standbys.is_any_overdue(now) for now in (0.5, 0.7, 2.9, 9)] == [0, 1, 1, 0]


def test_a_successor_gives_a_resting_coordinator_that_lives_time_to_notice():
    monitor = LeaderMonitor("me", lost_after=20)
    looks = ((Lease(beat=step // 30, rest=2.8), Port.SILENT, step / 10) for step in range(999))
    lease, _, now = next(look for look in looks if monitor.check(*look))
    assert (round(now), monitor.serves_on_for(lease)) == (20, 2.8)


def test_a_rest_ends_when_it_is_over_or_there_is_news():
    written = Lease(listened=5, rest=2.8)
    assert not is_renewal_due(written, Lease(listened=7, rest=2.8), 2)
    assert is_renewal_due(written, Lease(listened=8, rest=2.8), 3)
    assert is_renewal_due(written, Lease(listened=5), 0.2)
    assert is_renewal_due(written, Lease(listened=5, rest=2.8, sections=(1, 2)), 0.2)


def test_a_standbys_own_freeze_is_not_the_coordinators_silence():
    monitor = LeaderMonitor("me", lost_after=20)
    monitor.answered(0)
    assert [monitor.check(Lease(), Port.OPEN, now) for now in (1, 3600)] == [None, None]


def test_the_preferred_standby_has_the_most_time_left_and_has_been_heard_lately():
    standbys = Standbys()
    for name, left, now in ("silent", 900, 0), ("long", 500, 10), ("short", 100, 10):
        standbys.heard(name, left, now)
    assert (standbys.preferred(10), standbys.preferred(10, outlasting=600)) == ("long", None)
    standbys.withdrew("long")
    assert (standbys.preferred(10), standbys.preferred(60)) == ("short", None)


def window_ends_at(arrivals, due=0, busy=(0, 0), **who):
    window = RejoinWindow(0, lost_after=20, death_timeout=600, **who)
    for now in (step / 10 for step in itertools.count()):
        if now in arrivals:
            window.note_arrival(now)
        if not busy[0] < now < busy[1]:
            window.review(now, now, due)
        if window.is_over:
            return now


def test_a_successor_waits_only_for_the_missing_and_longer_while_they_keep_coming():
    assert window_ends_at([]) == 0
    assert window_ends_at([], sections={"frozen"}) == window_ends_at([], knows_all=False) == 3
    assert window_ends_at([2.5, 3, 3.5], sections={"large"}) == 4.5
    assert window_ends_at([], sections={"frozen"}, leases={"frozen": 60}) == 60.1
    assert window_ends_at([n / 2 for n in range(100)], clients={"absent"}) == 20


def test_neither_the_successors_own_stall_nor_a_crowd_that_is_dialling_is_a_lull():
    assert window_ends_at([2.5], busy=(2.5, 6), sections={"large"}) == 7
    assert window_ends_at([2.5], due=1000, sections={"large"}) == 8.5


@pytest.mark.parametrize("has_links", [True, False])
def test_of_many_claims_on_one_epoch_one_wins(tmp_path, monkeypatch, has_links):
    def refuse(*_):
        raise PermissionError

    if not has_links:
        monkeypatch.setattr(os, "link", refuse)
    epochs = Epochs(tmp_path / "scheduler.json")
    with ThreadPoolExecutor(8) as threads:
        for epoch in range(1, 20):
            assert sum(threads.map(epochs.take, [EpochClaim(epoch, str(n)) for n in range(8)])) == 1
    epochs.forget_before(19)
    assert not epochs.take(EpochClaim(3, "late"))


def test_a_campaign_goes_on_until_it_is_stopped_and_a_standby_inherits_its_settings(tmp_path):
    path = tmp_path / "scheduler.json"
    settings = Settings.load(scheduler_file=path, resume=True, lost_after="7s", sbatch="job.sh")
    first, second, late, fresh = (LeaderLease(settings, name) for name in "abcd")
    with first.held(None), second.held(TakeoverRequest(1, "it was silent")):
        assert (first.holds(), second.holds()) == (False, True)
        with pytest.raises(TakeoverLost), late.held(TakeoverRequest(1, "it was silent")):
            pass
    assert (second.claim.campaign, second.claim.generation) == (first.claim.campaign, 1)

    own = Settings.load(scheduler_file=path, lost_after="9s")
    taken = inherit_settings(own, second.claim, Lease(sections=(2, 5)))
    assert (taken.resume, taken.lost_after, taken.sections) == (True, 9, ((2, 5),))
    assert taken.sbatch == settings.sbatch

    write_stop_marker(path, "elastic-mpi stop")
    with fresh.held(None):
        assert fresh.predecessor is None and fresh.claim.campaign != first.claim.campaign


def test_a_standby_inherits_all_scripts_and_the_flags_for_their_workers(tmp_path):
    path, fleet = tmp_path / "scheduler.json", {"sbatch": ["a.sh", "b.sh"], "sections": [1, "0:2"]}
    settings = Settings.load(scheduler_file=path, nthreads=3, preload=["x", "y"], **fleet)
    with (first := LeaderLease(settings, "a")).held(None):
        claim = Epochs(path).read(first.claim.epoch)
    assert inherit_settings(Settings.load(scheduler_file=path), claim, Lease()) == settings
    scaled = inherit_settings(Settings(), claim, Lease(sections=(5, 5), later_sections=((0, 0),)))
    assert scaled.sections == ((5, 5), (0, 0))
    assert claim.settings["sbatch"] == str(settings.sbatch[0])  # This is the stored form.

"""Verdicts, from the events that real kills and crashes produce, in any order."""

from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from elastic_mpi.core.failures import blame
from elastic_mpi.core.failures.bad_hosts import BadHosts
from elastic_mpi.core.failures.verdicts import HeldOutcome, judge_outcome
from elastic_mpi.core.pool.attempts import FailedAttempt, Place, Verdict
from elastic_mpi.core.pool.membership import Membership, Send
from elastic_mpi.core.pool.messages import Beat, Hello, Orders, Running, SectionSpec, WorkerEnded

TICK = 0.05


class Rehearsal:
    """The coordinator's wiring of the two, with ranks that answer for as long as they live."""

    def __init__(self, allowed_failures=3, max_losses=20):
        self.pool = Membership(20)
        self.blame = blame.Blame(allowed_failures, max_losses, BadHosts(ban_time=60))
        self.now, self.sections = 0.0, 0
        self.alive, self.verdicts, self.failed, self.steering, self.banned = set(), [], [], {}, []

    def section(self, size, host="host"):
        self.sections += 1
        spec = SectionSpec(str(self.sections), "s", size)
        peers = [f"{self.sections}.{rank}" for rank in range(size)]
        self.alive.update(peers)
        for rank, peer in enumerate(peers):
            self.do(self.pool.heard(peer, Hello(spec, rank, host), self.now))
            self.do(self.pool.worker_joined(self.pool.ranks[peer], 0))
        return [self.pool.ranks[peer] for peer in peers]

    def do(self, instructions):
        for todo in instructions:
            match todo:
                case Send(peer, Orders(probe=probe)) if peer in self.alive:
                    self.pool.heard(peer, Beat(probe), self.now)
                case Send(peer) if peer not in self.alive:
                    self.do(self.pool.unreachable(peer, self.now))
                case blame.Probe(rank):
                    self.do(self.pool.probe(rank, self.now))
                case blame.RecordAttempt(key, attempt):
                    self.verdicts.append((key, attempt.verdict))
                case blame.Fail(key, verdict):
                    self.failed.append((key, verdict))
                case blame.Steer(key, steering):
                    self.steering[key] = steering
                case blame.BanHost(host):
                    self.banned.append(host)
                case blame.LiftBan(host):
                    self.banned.remove(host)

    def wait(self, seconds):
        for _ in range(round(seconds / TICK)):
            self.now += TICK
            self.do(self.pool.tick(self.now))
            self.do(self.blame.tick(self.now))

    def worker_dies(self, rank, how, running, queued=(), *, reports=1, report_first=False):
        serial, keys = rank.worker, [*running, *queued]
        assigned = [
            blame.Unfinished(key, run, 1.0 if key in running else None)
            for run, key in enumerate(keys)
        ]
        report = WorkerEnded(serial, how, how, tuple(Running(n, 1.0) for n in range(len(running))))

        def tell():
            for _ in range(reports if rank.peer in self.alive else 0):
                self.do(self.pool.heard(rank.peer, report, self.now))
                self.do(self.blame.worker_ended(rank, report, self.now))

        if report_first:
            tell()
        self.do(self.blame.worker_left(rank, serial, assigned, self.now))
        self.do(self.pool.worker_left(rank, serial, self.now))
        if not report_first:
            tell()
        return serial

    def crash(self, rank, *args, **kwargs):
        serial = self.worker_dies(rank, *args, **kwargs)
        self.do(self.pool.worker_joined(rank, serial + 1))

    def held(self):
        return {key for key, steering in self.steering.items() if steering.held}


@given(
    order=st.permutations([(kind, rank) for kind in ("worker", "rank") for rank in range(3)]),
    gaps=st.lists(st.sampled_from([0, 0.05, 0.15, 0.3]), min_size=6, max_size=6),
    reports=st.integers(0, 2),
    report_first=st.booleans(),
    warned=st.booleans(),
)
def test_a_kill_that_walks_through_a_section_is_never_a_crash(
    order, gaps, reports, report_first, warned
):
    play = Rehearsal(allowed_failures=0)
    ranks = play.section(3)
    if warned:
        play.do(play.pool.heard(ranks[1].peer, Beat(0, "SIGTERM"), play.now))
    for (kind, number), gap in zip(order, gaps, strict=True):
        rank = ranks[number]
        if kind == "rank":
            play.alive.discard(rank.peer)
        if rank.worker is not None:  # a worker also dies with its rank
            play.worker_dies(
                rank, "killed", [number], [f"q{number}"], reports=reports, report_first=report_first
            )
        elif kind == "rank":
            play.do(play.pool.probe(rank, play.now))
        play.wait(gap)
    play.wait(6)
    assert sorted(play.verdicts) == [(n, "cancelled" if warned else "lost") for n in range(3)]
    assert not play.failed and not play.held()


@given(
    allowed=st.integers(0, 4),
    how=st.sampled_from(["faulted", "exited", "killed", "memory"]),
    pause=st.sampled_from([0, 0.05, 1, 3]),
    company=st.booleans(),
    reports=st.integers(1, 2),
    report_first=st.booleans(),
)
def test_a_poison_task_kills_no_more_workers_than_it_may(
    allowed, how, pause, company, reports, report_first
):
    play = Rehearsal(allowed)
    ranks, killed = play.section(2), 0
    while not play.failed and play.now < 100:
        if "poison" not in play.held():
            alone = play.steering.get("poison", blame.FREE).alone
            running = ["poison", "innocent"] if company and not alone else ["poison"]
            play.crash(
                ranks[killed % 2],
                how,
                running,
                ["queued"],
                reports=reports,
                report_first=report_first,
            )
            killed += 1
        play.wait(pause or TICK * ("poison" in play.held()))
    assert play.failed == [("poison", Verdict.CRASHED)]
    assert killed == allowed + 1 + company
    assert Counter(v for key, v in play.verdicts if key != "poison") == Counter(bystander=company)


def lose_a_section(play, key):
    [rank] = play.section(1)
    play.alive.discard(rank.peer)
    play.worker_dies(rank, "killed", [key])
    play.wait(0.1)
    return rank.section


def test_only_unexplained_losses_count_towards_the_limit():
    play = Rehearsal(max_losses=2)
    first, _ = lose_a_section(play, "task"), lose_a_section(play, "task")
    assert play.held() == {"task"}
    play.pool.job_explained(first, "preempted", True, play.now)
    play.wait(5)
    assert not play.failed and not play.held()
    play.pool.job_explained(lose_a_section(play, "task"), "out of memory", False, play.now)
    play.wait(5)
    assert play.failed == [("task", Verdict.LOST)]


def test_no_limit_on_losses_with_zero():
    play = Rehearsal(max_losses=0)
    for _ in range(60):
        lose_a_section(play, "task")
    assert len(play.verdicts) == 60 and not play.failed


def test_crashes_on_a_bad_host_are_forgiven_once_other_tasks_succeed_elsewhere():
    play = Rehearsal(allowed_failures=1)
    [bad], [good] = play.section(1, "bad"), play.section(1, "good")
    for key in range(20):
        play.crash(bad, "faulted", [key])
        assert play.steering[key].avoid_hosts == {"bad"} and play.steering[key].insist
    for key in range(19):
        play.do(play.blame.succeeded(key, good.place, play.now))
    assert play.banned == ["bad"]
    play.wait(61)
    assert not play.banned
    play.crash(good, "faulted", [19])
    assert not play.failed


@given(cancelled=st.booleans())
def test_tasks_that_succeed_before_the_verdict_still_count_against_a_host(cancelled):
    play = Rehearsal(allowed_failures=1)
    [bad], [good] = play.section(1, "bad"), play.section(1, "good")
    for key in range(3 if cancelled else 40):  # it never rests for as long as a verdict takes
        play.crash(bad, "exited", [key])
        if not play.banned:
            assert play.steering[key].avoid_hosts == {"bad"} and play.steering[key].insist
        play.do(play.blame.succeeded(key, good.place, play.now))
        play.wait(0.1)
    if cancelled:
        play.pool.heard(bad.peer, Beat(0, "SIGTERM"), play.now)
        play.wait(5)
    assert play.banned == ([] if cancelled else ["bad"])


def test_tasks_that_fail_now_and_then_anywhere_condemn_no_host():
    play = Rehearsal()
    places = [Place("s", 0, "a"), Place("t", 0, "b")]
    for key in range(50):
        here, there = places[key % 2], places[1 - key % 2]
        play.do(play.blame.raised(key, FailedAttempt(here, 1, Verdict.RAISED, "flaky"), 3, 0))
        play.do(play.blame.succeeded(key, there, 0))
    assert not play.banned


@given(delay=st.sampled_from([0, 0.1, 0.3]), signalled=st.booleans(), cancelled=st.booleans())
def test_an_outcome_is_believed_unless_a_cancellation_swept_the_section(
    delay, signalled, cancelled
):
    play = Rehearsal()
    [rank] = play.section(1)
    doubt = HeldOutcome(rank, 0.0, 1.0, signalled)
    assert judge_outcome(doubt, 1.0 + delay) is None
    if cancelled:
        play.pool.heard(rank.peer, Beat(0, "SIGTERM", worker_signalled=True), 1.0 + delay)
    assert judge_outcome(doubt, 1.9) is not cancelled

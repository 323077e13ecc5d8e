"""The rule for bans, under pools whose failures are drawn at random."""

import random

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from elastic_mpi.core.failures.bad_hosts import BadHosts

HOUR = 3600

sizes = st.lists(st.sampled_from([1, 2, 8, 56, 128]), min_size=2, max_size=30)


def simulate(hosts, ranks, rates, tasks, seed, speeds=None, now=0.0):
    """Retry each task until it succeeds. Return the failures on each host."""
    draw, failures = random.Random(seed), [0] * len(ranks)
    weights = [size * speed for size, speed in zip(ranks, speeds or [1] * len(ranks), strict=True)]
    for _ in range(tasks):
        failed_on = set()
        for _ in range(20):
            allowed = [weight * (str(n) not in hosts.banned) for n, weight in enumerate(weights)]
            elsewhere = [weight * (str(n) not in failed_on) for n, weight in enumerate(allowed)]
            [host] = draw.choices(range(len(ranks)), elsewhere if any(elsewhere) else allowed)
            if draw.random() >= rates[host]:
                hosts.succeeded(str(host), now)
                hosts.cleared(sorted(failed_on - {str(host)}), now)
                break
            hosts.failed(str(host), now)
            failed_on.add(str(host))
            failures[host] += 1
    return failures


@settings(max_examples=30)
@given(ranks=sizes, rate=st.sampled_from([0.001, 0.01, 0.1, 0.5, 0.9]), seed=st.integers())
@example(ranks=[56] * 20, rate=0.01, seed=0)
@example(ranks=[1, 128], rate=0.5, seed=0)
def test_random_failures_ban_nobody(ranks, rate, seed):
    hosts = BadHosts(HOUR)
    simulate(hosts, ranks, [rate] * len(ranks), int(6000 * (1 - rate)), seed)
    assert not hosts.banned


@settings(max_examples=30)
@given(
    ranks=sizes,
    noise=st.sampled_from([0, 0.01, 0.1]),
    fault=st.sampled_from([0.7, 1]),
    speed=st.sampled_from([1, 100]),  # A host on which tasks fail at once takes most of them.
    seed=st.integers(),
)
def test_one_bad_host_of_any_size_is_found(ranks, noise, fault, speed, seed):
    hosts, others, failures = BadHosts(HOUR), len(ranks) - 1, 0
    rates, speeds = [fault] + [noise] * others, [speed] + [1] * others
    while not hosts.banned and failures < 100:
        failures += simulate(hosts, ranks, rates, 20, seed := seed + 1, speeds)[0]
    assert list(hosts.banned) == ["0"]


def test_a_good_past_hides_no_fault():
    hosts = BadHosts(HOUR)
    simulate(hosts, [1] * 4, [0] * 4, 20_000, 0)
    assert simulate(hosts, [1] * 4, [1, 0, 0, 0], 1000, 0)[0] < 40
    assert list(hosts.banned) == ["0"]


def test_an_outage_that_hits_all_hosts_bans_none_however_new():
    hosts = BadHosts(HOUR)
    simulate(hosts, [56] * 4, [0] * 4, 3000, 0)
    for _ in range(56):
        for host in "40123":
            hosts.failed(host, 0)
    for host, successor in zip("40123", "01234", strict=True):
        for _ in range(56):
            hosts.succeeded(successor, 0)
            hosts.cleared([host], 0)
    assert not hosts.banned


@pytest.mark.parametrize(("count", "most"), [(3, 1), (8, 2), (20, 5)])
def test_only_a_part_of_the_pool_may_be_out(count, most):
    hosts = BadHosts(HOUR)
    simulate(hosts, [1] * count, [0] * count, 200, 0)
    simulate(hosts, [1] * count, [0] + [1] * (count - 1), 3000, 0)
    assert len(hosts.banned) == most and "0" not in hosts.banned


def test_a_ban_expires_and_the_host_starts_afresh():
    hosts = BadHosts(HOUR)
    simulate(hosts, [1, 1], [1, 0], 100, 0, now=5)
    assert (hosts.expired(HOUR), hosts.expired(HOUR + 5)) == ([], ["0"])
    hosts.lift("0")
    simulate(hosts, [1, 1], [0.05, 0.05], 1000, 0, now=2 * HOUR)
    assert not hosts.banned


def test_no_time_means_no_bans():
    simulate(hosts := BadHosts(0), [1, 1], [1, 0], 100, 0)
    assert not hosts.banned

"""`ElasticCluster` behaves like any Dask cluster, and leaves nothing behind."""

import asyncio
import os
import signal
import sys

import psutil
import pytest
from distributed import Client, wait
from harness.processes import MARK, marked, send
from harness.waiting import TIMEOUT, wait_until

from elastic_mpi import ElasticCluster, ElasticMPIError, read_history

QUIET = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}


@pytest.fixture(autouse=True)
def nothing_is_left(monkeypatch, tmp_path):
    monkeypatch.setenv(MARK, mark := str(tmp_path))
    monkeypatch.chdir(tmp_path)
    yield
    send(leaked := marked(mark), signal.SIGKILL)
    assert not leaked


def sections(cluster, *states):
    return [s for s in read_history(cluster.scheduler_file)["sections"] if s["state"] in states]


def test_it_scales_like_any_cluster_and_cleans_up(tmp_path):
    with ElasticCluster(ranks=1, name="mine", **QUIET) as cluster, Client(cluster) as client:
        assert client.submit(sum, [1, 2]).result(TIMEOUT) == 3
        cluster.scale(3)
        client.wait_for_workers(3, TIMEOUT)
        assert "workers=3" in repr(cluster)
        assert "wants 3 sections" in cluster._repr_html_()
        cluster.scale(jobs=1)
        wait_until(lambda: len(cluster.scheduler_info["workers"]) == 1, "two sections to leave")
        with pytest.raises(TimeoutError):
            cluster.wait_for_workers(2, timeout=0.2)
        with pytest.raises(ElasticMPIError, match="whole number"):
            cluster.scale(-1)
    assert not cluster.scheduler_file.parent.exists()
    assert not list(tmp_path.glob("scheduler*"))
    with pytest.raises(ElasticMPIError, match="not running"):
        cluster.scale(1)


def test_it_follows_the_backlog_to_its_minimum_through_a_kill_during_the_scale_down(tmp_path):
    def blocked(number):
        wait_until((tmp_path / "go").exists, "the release", timeout=150)
        return bytes(100_000)

    with (
        ElasticCluster(sections=0, ranks=1, nthreads=1, keep=False, **QUIET) as cluster,
        Client(cluster) as client,
    ):
        cluster.adapt(minimum=0, maximum=3)
        persisted = client.map(blocked, range(12))
        client.wait_for_workers(3, TIMEOUT)
        pids = client.run(os.getpid)
        (tmp_path / "go").touch()
        wait(persisted, TIMEOUT)

        wait_until(lambda: sections(cluster, "draining", "left"), "the scale-down to begin")
        (survivor, *_) = sections(cluster, "active")
        for worker, info in list(cluster.scheduler_info["workers"].items()):
            if info["name"].startswith(survivor["name"]):
                victim = psutil.Process(pids[worker])
                send([victim.parent(), victim], signal.SIGKILL)
        wait_until(lambda: sections(cluster, "lost"), "the kill to be noticed")
        assert client.gather(persisted) == [bytes(100_000)] * 12

        client.cancel(persisted)
        live = ("pending", "starting", "active", "draining")
        wait_until(lambda: not sections(cluster, *live), "the fleet to reach its minimum")


def test_waiting_for_workers_raises_the_cause_of_a_pause_and_scale_resumes(tmp_path, monkeypatch):
    (broken := tmp_path / "sitecustomize.py").write_text(
        "import os, sys\nif '--no-scheduler' in sys.orig_argv:\n"
        "    print('<b>libmagic.so</b> is missing', flush=True); os._exit(4)"
    )
    monkeypatch.syspath_prepend(tmp_path)

    async def session():
        async with (
            ElasticCluster(sections=1, ranks=1, asynchronous=True, **QUIET) as cluster,
            Client(cluster, asynchronous=True) as client,
        ):
            with pytest.raises(ElasticMPIError, match="libmagic"):
                await client.wait_for_workers(1, TIMEOUT)
            await asyncio.sleep(0.3)
            assert "&lt;b&gt;libmagic.so" in cluster._repr_html_()
            broken.unlink()
            await cluster.scale(1)
            await client.wait_for_workers(1, TIMEOUT)
            assert await client.submit(sum, [1, 2]) == 3

    asyncio.run(session())


def test_a_cluster_that_was_not_closed_ends_with_its_process(processes):
    code = f"import elastic_mpi; c = elastic_mpi.ElasticCluster(ranks=1, **{QUIET}); "
    done = processes.run("python", [sys.executable, "-c", code + "c.wait_for_workers(2)"])
    assert (done.code, done.family(), done.output) == (0, [], "")


def test_bad_settings_are_refused():
    with pytest.raises(ElasticMPIError, match="Did you mean ranks"):
        ElasticCluster(rank=2)
    with pytest.raises(ElasticMPIError, match="not a readable file"):
        ElasticCluster("missing.sh", interface="lo")


PATCH_SNAPSHOTS = f"""
import copy, inspect, logging, sys
import dask.config, distributed, dask.array
from elastic_mpi import ElasticCluster
from prometheus_client import REGISTRY

def snapshot():
    found = {{"log level": [each.level for each in logging.getLogger("distributed").handlers]}}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in ("dask", "distributed", "importlib"):
            classes = [each for each in vars(module).values() if inspect.isclass(each)]
            for owner in (module, *classes):
                for attribute, value in list(vars(owner).items()):
                    if inspect.isroutine(value) or inspect.isclass(value):
                        found[owner, attribute] = value
    for name in ("asyncio", "distributed"):
        logger = logging.getLogger(name)
        found[name] = [list(each.filters) for each in (logger, *logger.handlers)]
    found["finders"] = [each for each in sys.meta_path if is_ours(each)]
    found["metrics"] = [each.name for each in REGISTRY.collect() if "elastic" in each.name]
    return found

def is_ours(value):
    return str(getattr(value, "__module__", "")).startswith("elastic_mpi")

def changes():
    return sorted(
        key if isinstance(key, str) else key[1]
        for key, value in snapshot().items()
        if (before[key] != value if key in before else is_ours(value))
    )

def use(cluster):
    with distributed.Client(cluster) as client:
        client.submit(abs, -1)

before = snapshot()
config = copy.deepcopy((dask.config.config, dask.config.defaults))
first, second = (ElasticCluster(sections=0, **{QUIET}) for _ in range(2))
use(first)
use(second)
while_open = changes()
assert {{"_materialize_graph", "_normalize_pickle", "error_message"}} <= set(while_open), while_open
assert {{"finders", "metrics"}} <= set(while_open), while_open
assert "_ModuleLockManager" not in while_open
first.close()
assert changes() == while_open, changes()
second.close()
assert changes() == [], changes()

with ElasticCluster(sections=0, **{QUIET}) as third:
    use(third)
    assert changes() == while_open, changes()
assert changes() == [], changes()
assert (dask.config.config, dask.config.defaults) == config, "dask.config has changed"
"""


@pytest.mark.core
def test_no_patch_outlives_the_last_cluster(processes):
    done = processes.run("python", [sys.executable, "-c", PATCH_SNAPSHOTS])
    assert done.code == 0, done.output


EDITS_BETWEEN_CLUSTERS = f"""
import importlib, pathlib, sys
from distributed import Client
from elastic_mpi import ElasticCluster

def write(version):
    for name in ("reloaded", "only_edited"):
        pathlib.Path(name + ".py").write_text(f"N = {{version}}\\ndef get(): return N")

def ask():
    with ElasticCluster(sections=1, ranks=1, **{QUIET}) as cluster, Client(cluster) as client:
        import only_edited, reloaded
        return client.gather([client.submit(each.get) for each in (reloaded, only_edited)])

sys.dont_write_bytecode = True
write(1)
assert ask() == [1, 1]
write(22)
importlib.reload(sys.modules["reloaded"])
assert ask() == [22, 1]
"""


def test_the_next_cluster_runs_the_modules_that_the_script_has_by_then(processes):
    done = processes.run("python", [sys.executable, "-c", EDITS_BETWEEN_CLUSTERS])
    assert done.code == 0, done.output


@pytest.mark.parametrize(
    ("address", "port_is_chosen"),
    [
        ("", False),
        (False, False),
        ("127.0.0.1", True),
        (("127.0.0.1", 0), True),
        ("127.0.0.1:0,127.0.0.1:0", True),
        (["127.0.0.1:0", ("127.0.0.1", 0)], True),
    ],
)
def test_it_takes_each_form_of_dashboard_address_that_dask_takes(address, port_is_chosen):
    with ElasticCluster(sections=0, dashboard=False, dashboard_address=address) as cluster:
        server = cluster.scheduler.http_server
        assert server.address == "127.0.0.1"
        assert not (port_is_chosen and server.port == 8787)

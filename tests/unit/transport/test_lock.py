import errno
import fcntl
import os
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.transport.lock import hold_lock
from elastic_mpi.transport.scheduler_file import Contact, write_contact


@pytest.fixture
def path(tmp_path):
    return tmp_path / "scheduler.json"


@pytest.fixture
def addresses():
    """Give an address that accepts connections, and one of ours that refuses them."""
    with socket.create_server(("127.0.0.1", 0)) as live, socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        yield [f"tcp://127.0.0.1:{each.getsockname()[1]}" for each in (live, dead)]


@pytest.fixture
def no_locks(monkeypatch):
    def flock(*arguments):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", flock)


def test_two_never_hold_the_claim_at_once(path):
    inside = threading.Lock()

    def contend(_):
        won = 0
        for _ in range(200):
            try:
                with hold_lock(path):
                    assert inside.acquire(blocking=False)
                    os.sched_yield()
                    inside.release()
                    won += 1
            except ElasticMPIError as refusal:
                assert "--no-scheduler" in str(refusal)
        return won

    with ThreadPoolExecutor(4) as threads:
        assert sum(threads.map(contend, range(4))) > 0
    assert not list(path.parent.glob("*.lock"))


def test_a_lock_that_is_removed_while_it_is_being_taken_is_taken_again(path, monkeypatch):
    flock = fcntl.flock

    def holder_leaves_first(descriptor, how):
        monkeypatch.setattr(fcntl, "flock", flock)
        os.unlink(f"{path}.lock")
        flock(descriptor, how)

    monkeypatch.setattr(fcntl, "flock", holder_leaves_first)
    with (
        hold_lock(path),
        pytest.raises(ElasticMPIError, match="Another coordinator"),
        hold_lock(path),
    ):
        pass


def test_a_killed_holder_leaves_no_claim_behind(path, processes):
    script = f"""
import pathlib, signal
from elastic_mpi.transport.lock import hold_lock
with hold_lock(pathlib.Path({str(path)!r})):
    print("locked", flush=True)
    signal.pause()
"""
    holder = processes.start("holder", [sys.executable, "-c", script])
    holder.wait_for_output("locked")
    with pytest.raises(ElasticMPIError, match="Another coordinator"), hold_lock(path):
        pass
    holder.kill_all()
    with hold_lock(path):
        pass


def test_without_locks_a_live_pool_is_found_by_its_ports(path, addresses, no_locks):
    live, _ = addresses
    write_contact(path, Contact(live, live, "pool", "node7", 4242), {})
    before = path.read_bytes()
    with pytest.raises(ElasticMPIError, match="process 4242 on node7"), hold_lock(path):
        pass
    assert path.read_bytes() == before


def test_a_live_stock_scheduler_keeps_its_file(path, addresses):
    path.write_text(f'{{"address": "{addresses[0]}"}}')
    with pytest.raises(ElasticMPIError, match="Dask scheduler that is still"), hold_lock(path):
        pass


@pytest.mark.parametrize("port_has_new_owner", [False, True])
def test_a_dead_pools_file_is_taken_over(path, addresses, port_has_new_owner):
    live, dead = addresses
    write_contact(path, Contact(live if port_has_new_owner else dead, dead, "pool"), {})
    with hold_lock(path):
        pass


def test_a_missing_folder_names_the_flag(path):
    with pytest.raises(ElasticMPIError, match="--scheduler-file"), hold_lock(path / "x" / "file"):
        pass

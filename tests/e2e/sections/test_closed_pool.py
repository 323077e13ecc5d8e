"""Who can use a pool under each --protocol. Only the pool's own ports are ever dialled."""

import contextlib
import ctypes
import datetime
import json
import os
import socket
import sys

import psutil
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from distributed import Client, Security
from harness.tripwire import Tripwire
from harness.waiting import TIMEOUT, wait_until

from elastic_mpi.transport import keys
from elastic_mpi.transport.local_peers import user_of_peer

# This address is on loopback, but not where HTTP listens, so that the two can be told apart.
POOL_HOST = "127.0.0.2"
CONNECT = """
import sys, distributed
where = {"address" if ":" in sys.argv[1] else "scheduler_file": sys.argv[1]}
with distributed.Client(**where, timeout=600) as client:
    print("result", client.submit(abs, -7).result())
"""


def listening(processes):
    found = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [c.laddr for c in process.net_connections() if c.status == "LISTEN"]
    return set(found)


def exchange(address, data):
    """Return everything that a port answers before it hangs up."""
    answer = b""
    with socket.create_connection(address, TIMEOUT) as connection:
        connection.sendall(data)
        with contextlib.suppress(ConnectionResetError):
            while more := connection.recv(4096):
                answer += more
    return answer


def run_client(pool, where, env):
    return pool.processes.run("client", [sys.executable, "-c", CONNECT, where], env)


@pytest.mark.core
def test_a_pool_is_closed_by_default(pool, tmp_path):
    pool.flags = ["--scheduler-file", pool.scheduler_file, "--host", POOL_HOST]
    section = pool.section("a", 1)
    argv = ["elastic-mpi", "coordinator", *pool.flags, "--no-dashboard"]
    coordinator = pool.processes.start("coordinator", argv)
    coordinator.wait_for_output("ssh -L")
    client = pool.client(workers=1)
    assert client.scheduler.address.startswith(f"elastic-mpi://{POOL_HOST}:")

    [pid] = client.run(lambda: psutil.Process().pid).values()
    worker = psutil.Process(pid)
    ports = listening([*coordinator.family(), worker, worker.parent()])
    ports -= listening([psutil.Process(section.pid)])  # A rank inherits mpirun's own.
    keyed = {port for port in ports if port.ip == POOL_HOST}
    assert len(keyed) == 3  # These are the scheduler's, the control plane's and the worker's.
    tripwire = Tripwire(tmp_path / "unpickled")
    for port in keyed:
        assert len(exchange(port, tripwire.message)) < 100
    assert not tripwire.path.exists()
    assert {port.ip for port in ports - keyed} == {"127.0.0.1"}
    for port in ports - keyed:
        assert b"200 OK" in exchange(port, b"GET /health HTTP/1.0\r\n\r\n")
    assert client.submit(abs, -1).result(TIMEOUT) == 1

    assert pool.cli("report").code == 0
    key = keys.read_key()
    shown = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    shown.remove(keys.key_path().read_bytes())
    for process in [*coordinator.family(), *section.family()]:
        shown.append(repr((process.cmdline(), process.environ())).encode())
    assert not [data for data in shown if key in data or key.hex().encode() in data]


@pytest.mark.parametrize("problem", ["missing", "wrong"])
def test_the_wrong_key_or_none_fails_at_once_and_names_the_file(pool, tmp_path, problem):
    pool.coordinator()
    other = tmp_path / "other key"
    if problem == "wrong":
        other.touch(0o600)
        other.write_text("ab" * keys.KEY_BYTES)
    env = {keys.KEY_VARIABLE: str(other)}
    # Left to wait, each of these would do so for longer than the test does.
    section = pool.section("a", 2, env=env)
    stop = pool.cli("stop", env=env)
    client = run_client(pool, pool.scheduler_file, env)
    assert 0 not in (section.wait(), stop.code, client.code)
    assert str(other) in client.output.splitlines()[-1]
    for command in (section, stop):
        assert command.output.count(str(other)) == 1
        assert "Traceback" not in command.output
    assert other.exists() == (problem == "wrong")
    assert not pool.history().sections


def test_protocol_tcp_is_open_to_a_bare_address_and_warns_once(pool, tmp_path):
    coordinator = pool.coordinator("--protocol", "tcp")
    section = pool.section("a", 1)
    address = json.loads(pool.scheduler_file.read_text())["address"]
    assert address.startswith("tcp://")
    no_key = {keys.KEY_VARIABLE: str(tmp_path / "absent")}
    assert "result 7" in run_client(pool, address.removeprefix("tcp://"), no_key).output
    assert (coordinator.output + section.output).count("can run code as you") == 1
    assert pool.cli("stop", env=no_key).code != 0  # The control plane stays closed.


def self_signed(path):
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, path.stem)])
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    pem = serialization.Encoding.PEM
    path.write_bytes(
        builder.sign(key, hashes.SHA256()).public_bytes(pem)
        + key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return str(path)


def test_protocol_tls_carries_results_and_needs_a_certificate(pool, tmp_path):
    ours, theirs = self_signed(tmp_path / "ours.pem"), self_signed(tmp_path / "theirs.pem")
    flags = ["--tls-ca-file", ours, "--tls-cert", ours]
    pool.coordinator("--protocol", "tls", *flags)
    section = pool.section("a", 1, *flags)

    def connect(certificate, timeout):
        security = Security(tls_ca_file=ours, tls_client_cert=certificate, require_encryption=True)
        return Client(scheduler_file=str(pool.scheduler_file), security=security, timeout=timeout)

    with connect(ours, TIMEOUT) as client:
        large = client.submit(bytes, 2**20)
        assert client.submit(len, large).result(TIMEOUT) == 2**20
        addresses = [client.scheduler.address, *client.nthreads()]
        assert [address.partition(":")[0] for address in addresses] == ["tls", "tls"]
        wait_until(lambda: pool.history().totals.kept.get("results"), "the copy")
        with pytest.raises(OSError):
            connect(theirs, 5)
        section.kill_all()
        assert large.result(TIMEOUT) == bytes(2**20)


STRANGER = 54321
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")


@contextlib.contextmanager
def as_a_stranger():
    """A socket belongs to the file-system uid of the thread that makes it."""
    libc = ctypes.CDLL(None)
    libc.setfsuid(STRANGER)
    try:
        yield
    finally:
        libc.setfsuid(0)


def page(port, host="127.0.0.1"):
    return exchange((host, port), b"GET /health HTTP/1.0\r\n\r\n")


@as_root
def test_only_its_owner_reads_the_pages_of_a_pool(pool):
    argv = ["elastic-mpi", "coordinator", *pool.flags, "--no-dashboard"]
    coordinator = pool.processes.start("coordinator", argv)
    pool.section("own", 1)
    pool.section("nanny", 1, "--worker-class", "test_nodes.OwnNanny")
    info = pool.client(2).scheduler_info()
    ports = [server["services"]["dashboard"] for server in (info, *info["workers"].values())]
    assert f"ssh -L {ports[0]}:127.0.0.1:{ports[0]} " in coordinator.output
    with as_a_stranger():
        assert [page(port) for port in ports] == [b""] * 3
    assert all(b"200 OK" in page(port) for port in ports)
    coordinator.wait_for_output(f"Refused user {STRANGER} on HTTP port {ports[0]}")


@as_root
@pytest.mark.parametrize("family", [socket.AF_INET, socket.AF_INET6])
def test_a_stranger_who_has_hung_up_does_not_pass_for_root(family):
    host = "127.0.0.1" if family == socket.AF_INET else "::1"
    if host not in {each.address for each in psutil.net_if_addrs()["lo"]}:
        pytest.skip(f"loopback has no {host}")
    with socket.create_server((host, 0), family=family) as server:
        with as_a_stranger():
            caller = socket.create_connection(server.getsockname()[:2])
        with server.accept()[0] as connection:
            assert user_of_peer(connection) == STRANGER
            caller.close()
            assert user_of_peer(connection) is None


@as_root
def test_a_scheduler_file_of_another_user_is_refused(pool):
    pool.coordinator()
    os.chown(pool.scheduler_file, STRANGER, STRANGER)
    second = ["elastic-mpi", "coordinator", *pool.flags, "--no-dashboard"]
    callers = [
        pool.section("a", 1),
        pool.cli("status"),
        pool.cli("map", "--grid", "n=1", "--", "true"),
        pool.processes.run("second", second),
        run_client(pool, pool.scheduler_file, {}),
    ]
    for caller in callers:
        assert caller.wait() != 0
        assert "belongs to another user" in caller.output, caller.name

"""Tests the ZeroMQ control plane against servers that it starts on loopback."""

import contextlib
import random
import re
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import zmq
from harness.waiting import TIMEOUT, wait_until

from elastic_mpi.core.pool.messages import Beat, Goodbye, Reply, Request, Stale
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.transport import codec, control, keys
from elastic_mpi.transport.control import ControlClient, ControlServer, Unreachable, request
from elastic_mpi.transport.scheduler_file import Contact, host_and_port


@pytest.fixture
def key():
    return keys.ensure_key()


@pytest.fixture
def closing():
    with contextlib.ExitStack() as stack:
        yield lambda thing: stack.enter_context(contextlib.closing(thing))


@pytest.fixture
def server(key, closing):
    return closing(ControlServer("127.0.0.1", key))


@pytest.fixture
def rank(server, key, closing):
    rank = closing(ControlClient(server.address, key))
    assert_served(server, rank)
    return rank


def assert_served(server, rank):
    """Check that the rank talks both ways, and that nobody else's message has got through."""
    rank.send(Beat(7))
    assert wait_until(server.receive, "the rank's message") == [(rank.peer, Beat(7))]
    assert server.send(rank.peer, Stale())
    assert wait_until(rank.receive, "the answer") == [Stale()]


def dial(server):
    return socket.create_connection(host_and_port(server.address), TIMEOUT)


def wait_for_hangup(connection):
    with contextlib.suppress(ConnectionResetError):
        while connection.recv(4096):
            pass


def wait_for_event(monitor):
    assert monitor.poll(TIMEOUT * 1000), "the connection was not dropped"
    monitor.close()


def contact_of(server):
    return Contact("elastic-mpi://unused:1", server.address, "pool", "node", 1)


def test_a_closed_peer_is_noticed_by_sending_to_it(server, rank):
    rank.send(Goodbye("done"))
    rank.close(linger=5)
    assert wait_until(server.receive, "the goodbye") == [(rank.peer, Goodbye("done"))]
    wait_until(lambda: server.receive() or not server.send(rank.peer, Stale()), "the hang-up")
    assert not server.send("never connected", Stale())


def test_closing_one_client_of_a_shared_context_spares_the_others(server, key):
    with zmq.Context() as context:
        first, second = (ControlClient(server.address, key, context) for _ in range(2))
        first.close()
        assert_served(server, second)
        second.close()


def test_ends_with_different_keys_hear_nothing_from_each_other(server, rank, closing):
    other = closing(ControlClient(server.address, bytes(32)))
    other.socket.disconnect(server.address)
    dropped = other.socket.get_monitor_socket(zmq.EVENT_DISCONNECTED)
    other.socket.connect(server.address)
    other.send(Request("stop"))
    wait_for_event(dropped)
    assert not server.send(other.peer, Stale())
    assert_served(server, rank)


def test_a_peer_without_curve_is_dropped(server, rank, key):
    with zmq.Context() as context, context.socket(zmq.DEALER) as plain:
        plain.linger = 0
        dropped = plain.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        plain.connect(server.address)
        plain.send(control._password(key) + codec.encode(Request("stop")))
        wait_for_event(dropped)
    assert_served(server, rank)


def test_zeromqs_first_protocol_is_no_way_around_curve(server, rank, key):
    body = control._password(key) + codec.encode(Request("stop"))
    with dial(server) as old:
        old.sendall(b"\x01\x00" + bytes([len(body) + 1, 0]) + body)
        wait_for_hangup(old)
    assert_served(server, rank)


def test_passing_the_handshake_is_not_enough(server, rank, caplog):
    rank.socket.send(bytes(16) + codec.encode(Request("stop")))
    assert_served(server, rank)
    assert "did not prove that it has the key" in caplog.text


def test_garbage_costs_one_line_of_log(server, rank, key, caplog):
    rng = random.Random(3)
    for _ in range(30):
        with dial(server) as stranger:
            stranger.sendall(
                rng.choice([b"", b"\xff" + bytes(8) + b"\x7f\x03"]) + rng.randbytes(99)
            )
        rank.socket.send(
            control._password(key) + codec.VERSION.to_bytes(2, "big") + rng.randbytes(40)
        )
        rank.socket.send_multipart([b"", b"two frames"])
    assert_served(server, rank)
    assert len(caplog.records) == 1


def test_an_oversized_message_costs_its_connection(server, rank, key, closing):
    large = Goodbye("x" * (control.MAX_MESSAGE_BYTES + 100))
    with pytest.raises(ElasticMPIError, match="over the coordinator's limit"):
        rank.send(large)
    careless = closing(ControlClient(server.address, key))
    dropped = careless.socket.get_monitor_socket(zmq.EVENT_DISCONNECTED)
    careless.socket.send(control._password(key) + codec.encode(large))
    wait_for_event(dropped)
    assert_served(server, rank)


def test_the_largest_message_that_a_rank_may_send_arrives(server, rank, key):
    overhead = len(control._password(key) + codec.encode(Goodbye("x" * 2**17))) - 2**17
    largest = Goodbye("x" * (control.MAX_MESSAGE_BYTES - overhead))
    rank.send(largest)
    assert wait_until(server.receive, "the message") == [(rank.peer, largest)]


def test_a_silent_stranger_is_hung_up_on(key, closing, monkeypatch):
    monkeypatch.setattr(control, "HANDSHAKE_TIMEOUT", 1)
    server = closing(ControlServer("127.0.0.1", key))
    with dial(server) as silent:
        assert_served(server, closing(ControlClient(server.address, key)))
        wait_for_hangup(silent)


def test_a_peer_that_stops_reading_blocks_nobody(server, rank, key, closing):
    for _ in range(5 * control.MAX_QUEUED_MESSAGES):
        assert server.send(rank.peer, Reply({"padding": bytes(5000)}))
    assert_served(server, closing(ControlClient(server.address, key)))


def test_a_message_that_cannot_be_encoded_does_not_spoil_the_next(server, rank):
    with pytest.raises(TypeError):
        server.send(rank.peer, Reply({"function": print}))
    assert_served(server, rank)


@pytest.mark.parametrize("version", [codec.VERSION - 1, codec.VERSION + 1])
def test_another_release_is_told_so(server, rank, key, closing, monkeypatch, caplog, version):
    other, ours = closing(ControlClient(server.address, key)), codec.VERSION
    for _ in range(3):
        other.socket.send(control._password(key) + version.to_bytes(2, "big"))
    wait_until(lambda: server.receive() or other.socket.poll(0), "the refusal")
    assert_served(server, rank)
    [logged] = caplog.messages
    assert re.search(rf"protocol {version}, .* has {ours}\. Use the same release", logged)
    monkeypatch.setattr(codec, "VERSION", version)
    with pytest.raises(ElasticMPIError, match=rf"protocol {ours}, .* has {version}.* same release"):
        other.receive()


def test_a_request_gets_its_result_or_its_error(server):
    with ThreadPoolExecutor(1) as thread:

        def answered_with(reply):
            asking = thread.submit(request, contact_of(server), "drain", timeout=TIMEOUT, x=1)
            [(peer, message)] = wait_until(server.receive, "the request")
            assert message == Request("drain", {"x": 1})
            server.send(peer, reply)
            return asking.result()

        assert answered_with(Reply({"sections": ["a"]})) == {"sections": ["a"]}
        with pytest.raises(ElasticMPIError, match="no such section"):
            answered_with(Reply(error="no such section"))


def test_a_request_says_why_nobody_answers(server):
    with pytest.raises(Unreachable, match="very busy or suspended"):
        request(contact_of(server), "ping", timeout=0.2)
    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        contact = Contact("elastic-mpi://unused:1", f"tcp://127.0.0.1:{dead.getsockname()[1]}")
        with pytest.raises(Unreachable, match="The pool has ended"):
            request(contact, "ping")
    with pytest.raises(ElasticMPIError, match="stock Dask scheduler"):
        request(Contact("tcp://unused:1"), "ping")

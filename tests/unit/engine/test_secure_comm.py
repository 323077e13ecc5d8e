"""These tests use `elastic-mpi://` through Dask's `connect` and `listen`, on their own ports."""

import asyncio
import contextlib
import functools
import resource

import pytest
from distributed.comm import CommClosedError, connect, listen, tcp
from distributed.comm.core import FatalCommClosedError
from distributed.comm.registry import get_backend
from harness.mutations import mutations
from harness.tripwire import Tripwire
from harness.waiting import TIMEOUT

from elastic_mpi.engine.comm import keyed as secure_comm
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.transport import handshake, keys

pytestmark = pytest.mark.core


def in_a_loop(test):
    @functools.wraps(test)
    def run(**fixtures):
        asyncio.run(asyncio.wait_for(test(**fixtures), TIMEOUT))

    return run


@pytest.fixture(autouse=True)
def key(private_environment):
    return keys.ensure_key()


@pytest.fixture
def tripwire(tmp_path):
    return Tripwire(tmp_path / "unpickled")


async def echo(comm):
    with contextlib.suppress(CommClosedError):
        while True:
            await comm.write(await comm.read())
    comm.abort()


def listening(scheme="elastic-mpi"):
    return listen(f"{scheme}://127.0.0.1:0", echo)


async def assert_served(address):
    comm = await connect(address)
    await comm.write({"n": 1})
    assert await comm.read() == {"n": 1}
    await comm.close()


@contextlib.asynccontextmanager
async def dialled(listener):
    reader, writer = await asyncio.open_connection(*listener.get_host_port())
    with contextlib.closing(writer):
        yield reader, writer


@contextlib.asynccontextmanager
async def serving(handle):
    """Give the address of a plain server that stands where a listener is expected."""

    async def serve(reader, writer):
        with contextlib.closing(writer):
            await handle(reader, writer)

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        yield f"elastic-mpi://127.0.0.1:{server.sockets[0].getsockname()[1]}"


async def until_hangup(reader):
    try:
        return await reader.read()
    except ConnectionResetError:
        return b""


def relay_to(listener, recorded):
    async def copy(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            while data := await reader.read(4096):
                recorded.append(data)
                writer.write(data)

    async def relay(reader, writer):
        async with dialled(listener) as (far_reader, far_writer):
            await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

    return relay


@in_a_loop
async def test_the_tripwire_fires_on_dasks_open_wire(tripwire):
    async with listening("tcp") as listener, dialled(listener) as (_, writer):
        writer.write(tripwire.message)
        while not tripwire.path.exists():
            await asyncio.sleep(0.01)


@in_a_loop
async def test_a_listener_unpickles_nothing_from_a_caller_without_the_key(tripwire):
    async with listening() as listener:
        async with dialled(listener) as (reader, writer):
            writer.write(tripwire.message)
            assert await until_hangup(reader) == b""
        for make_proof in (
            lambda greeting, answer: handshake.make_proof(bytes(32), greeting, answer),
            # This is the listener's own proof.
            lambda greeting, answer: answer[-handshake.PROOF_BYTES :],
        ):
            async with dialled(listener) as (reader, writer):
                writer.write(greeting := handshake.make_greeting())
                answer = await reader.readexactly(handshake.ANSWER_BYTES)
                writer.write(make_proof(greeting, answer) + tripwire.message)
                assert await until_hangup(reader) == b""
        await assert_served(listener.contact_address)
    assert not tripwire.path.exists()


@in_a_loop
async def test_a_caller_unpickles_nothing_from_a_listener_without_the_key(tripwire):
    heard = asyncio.Future()

    async def pretend(reader, writer):
        greeting = await reader.readexactly(handshake.GREETING_BYTES)
        answer = handshake.make_answer(bytes(32), greeting, writer.get_extra_info("sockname"))
        writer.write(answer + handshake.ACCEPTED + tripwire.message)
        heard.set_result(await until_hangup(reader))

    async with serving(pretend) as address:
        with pytest.raises(ElasticMPIError) as refusal:
            await connect(address)
        assert await heard == b""
    assert f"The key at {keys.key_path()} is not the one" in str(refusal.value)
    assert not tripwire.path.exists()


@in_a_loop
async def test_a_recorded_handshake_shows_no_key_and_works_only_once(key, monkeypatch):
    monkeypatch.setenv(secure_comm.TUNNEL_VARIABLE, "1")
    recorded = []
    async with listening() as listener:
        async with serving(relay_to(listener, recorded)) as tunnel:
            await assert_served(tunnel)
        assert key not in b"".join(recorded)
        greeting, answer, proof = recorded[:3]
        async with dialled(listener) as (reader, writer):
            writer.write(greeting)
            await reader.readexactly(handshake.ANSWER_BYTES)
            writer.write(proof)
            assert await until_hangup(reader) == b""

    async def replay(reader, writer):
        writer.write(answer + handshake.ACCEPTED)
        await until_hangup(reader)

    async with serving(replay) as address:
        with pytest.raises(FatalCommClosedError, match="is not the one"):
            await connect(address)


@in_a_loop
async def test_a_port_that_passes_connections_on_gets_no_proof():
    recorded = []
    async with listening() as listener, serving(relay_to(listener, recorded)) as relay:
        with pytest.raises(ElasticMPIError, match=secure_comm.TUNNEL_VARIABLE):
            await connect(relay)
    assert len(b"".join(recorded)) == handshake.GREETING_BYTES + handshake.ANSWER_BYTES


@in_a_loop
async def test_a_missing_key_is_named_but_a_running_pool_outlives_its_file(tmp_path, monkeypatch):
    async with listening() as listener:
        await assert_served(listener.contact_address)
        keys.key_path().unlink()
        await assert_served(listener.contact_address)
        monkeypatch.setenv(keys.KEY_VARIABLE, str(tmp_path / "absent"))
        with pytest.raises(ElasticMPIError, match=r"no key at .*absent"):
            await connect(listener.contact_address)


@in_a_loop
async def test_another_version_is_told_so_and_named():
    newer = handshake.protocol()[:-1] + b"\x09"
    async with listening() as listener, dialled(listener) as (reader, writer):
        writer.write(newer)
        assert await until_hangup(reader) == handshake.protocol()

    async def answer_as_newer(reader, writer):
        writer.write(newer)
        await until_hangup(reader)

    async with serving(answer_as_newer) as address:
        with pytest.raises(ElasticMPIError, match=r"version 9 .* one release"):
            await connect(address)


@in_a_loop
async def test_an_open_listener_is_not_trusted():
    async with listening("tcp") as listener:
        with pytest.raises(ElasticMPIError, match="another --protocol"):
            await connect(listener.contact_address.replace("tcp", "elastic-mpi"))


@in_a_loop
async def test_garbage_costs_its_connection_and_one_line_of_log(caplog):
    samples = [handshake.protocol() + bytes(64), b"GET / HTTP/1.1\r\n\r\n", b"\xff" * 300]
    async with listening() as listener:
        for data in [*mutations(samples, 200, seed=4), handshake.protocol() + bytes(2**23)]:
            async with dialled(listener) as (reader, writer):
                writer.write(data)
                writer.write_eof()
                with contextlib.suppress(BrokenPipeError):
                    assert len(await until_hangup(reader)) <= handshake.ANSWER_BYTES
        await assert_served(listener.contact_address)
    assert [record.name for record in caplog.records] == ["elastic_mpi.transport.refusals"]


@in_a_loop
async def test_a_slow_stranger_is_hung_up_on_and_a_slow_caller_dials_again(monkeypatch):
    monkeypatch.setattr(secure_comm, "PROOF_TIMEOUT", 0.3)
    async with listening() as listener:
        # Dask's connector returns before the handshake, as for a worker stalled by the GIL.
        location = listener.contact_address.removeprefix(secure_comm.PREFIX)
        stalled = await secure_comm.KeyedConnector().connect(location)
        async with dialled(listener) as (reader, writer):
            writer.write(handshake.protocol())
            assert await until_hangup(reader) == b""
        await stalled.write(stalled.handshake_info())
        assert "pickle-protocol" in await stalled.read()
        await stalled.close()


@in_a_loop
async def test_silent_strangers_cannot_use_up_the_open_files(monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (64, 64))
    async with listening() as listener, contextlib.AsyncExitStack() as stack:
        strangers = [await stack.enter_async_context(dialled(listener)) for _ in range(40)]
        for reader, _ in strangers[:-16]:
            assert await until_hangup(reader) == b""
        await assert_served(listener.contact_address)
        listener.stop()
        assert await until_hangup(strangers[-1][0]) == b""


@in_a_loop
async def test_a_listener_that_only_hangs_up_is_given_up():
    async def hang_up(reader, writer):
        await reader.read(1)

    async with serving(hang_up) as address:
        with pytest.raises(CommClosedError, match="keeps hanging up"):
            await connect(address)


@in_a_loop
async def test_the_private_parts_of_dask_are_as_we_expect():
    assert isinstance(get_backend("elastic-mpi"), secure_comm.KeyedBackend)
    assert tcp.TCPBackend._connector_class is tcp.TCPConnector
    assert tcp.TCPBackend._listener_class is tcp.TCPListener
    # A new way to move bytes would not wait for the handshake.
    public = {name for name in vars(tcp.TCP) if not name.startswith("_")}
    assert {name for name in public if callable(getattr(tcp.TCP, name))} == {
        *("read", "write", "close", "abort", "closed")
    }
    async with listening() as listener:
        comm = await connect(listener.contact_address)
        assert type(comm) is secure_comm.KeyedComm
        assert comm._finalizer.alive
        await comm.close()
    assert listener.tcp_server is None

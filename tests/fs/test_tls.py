"""Bodies over TLS, through OpenSSL's filter and without it."""

import contextlib
import gc
import os
import random
import socket
import ssl
import threading

import pytest

import tfio
from bench.store import Store, self_signed
from tests.cache.support import content
from tfio.fs.backends import tls
from tfio.fs.backends.wire import Wire

DATA = content(3 << 20)


@pytest.fixture(scope="module")
def signed(tmp_path_factory):
    return self_signed(tmp_path_factory.mktemp("tls"))


@pytest.fixture(autouse=True, params=["filter", "turns"])
def way(request, monkeypatch):
    if request.param == "turns":
        monkeypatch.setattr(tls, "_openssl", lambda: None)
    elif tls._openssl() is None:
        pytest.skip("this Python has OpenSSL built in")
    return request.param


@pytest.fixture
def pair(signed):
    """A client, and a function that encrypts bytes for it; the test sends them over `line` as it likes."""
    (near, line), incoming, outgoing = socket.socketpair(), ssl.MemoryBIO(), ssl.MemoryBIO()
    server = signed[0].wrap_bio(incoming, outgoing, server_side=True)

    def greet():
        while not server.version():
            incoming.write(line.recv(1 << 16))
            with contextlib.suppress(ssl.SSLWantReadError):
                server.do_handshake()
            line.sendall(outgoing.read())

    def encrypt(data):
        server.write(data)
        return outgoing.read()

    (thread := threading.Thread(target=greet)).start()
    near.settimeout(10)
    with line, tls.context(signed[1]).wrap_socket(near, server_hostname="127.0.0.1") as client:
        thread.join()
        yield client, encrypt, line


def take(client, size):
    buffer = bytearray(size)
    return bytes(buffer[: client.recv_into(buffer)])


def test_all_the_records_that_have_arrived_come_in_one_call(pair, way):
    client, encrypt, line = pair
    line.sendall(encrypt(DATA[:100_000]))
    assert take(client, 1 << 20) == DATA[:100_000]
    assert (client._filters is not None) == (way == "filter")


def test_any_records_and_reads_keep_the_order(pair):
    (client, encrypt, line), rng, sent, received = pair, random.Random(0), 0, bytearray()
    while sent < len(DATA) - 100_000:
        for _ in range(rng.randint(1, 3)):
            line.sendall(encrypt(DATA[sent : (sent := sent + int(2 ** rng.uniform(0, 15)))]))
        while sent - len(received) > rng.choice([0, 30_000]):
            received += take(client, int(2 ** rng.uniform(0, 17)))
    assert received == DATA[: len(received)]


def test_nothing_comes_from_or_after_a_changed_record(pair):
    client, encrypt, line = pair
    records = [bytearray(encrypt(DATA[at : at + 10_000])) for at in range(0, 50_000, 10_000)]
    records[2][100] ^= 1
    line.sendall(b"".join(records))
    assert take(client, 1 << 20) == DATA[:20_000]
    for _ in range(3):
        with contextlib.suppress(ssl.SSLError):
            assert take(client, 1 << 20) == b""


def test_half_a_record_times_out_and_an_end_is_an_end(pair):
    client, encrypt, line = pair
    line.sendall(encrypt(DATA[:10_000])[:5000])
    client.settimeout(1e-3)
    with pytest.raises(TimeoutError):
        take(client, 1 << 20)
    line.shutdown(socket.SHUT_WR)
    assert take(client, 1 << 20) == b""


def test_a_child_that_drops_a_connection_leaves_it_to_the_parent(signed):
    def get():
        with wire.request("GET", f"{secure.endpoint}/b/k", {}) as reply:
            return reply.read()

    with Store(0, None, tls=signed[0]) as secure:
        secure.put("b/k", DATA)
        wire = Wire(1, 10, signed[1])
        assert get() == DATA
        before = list(map(id, wire._idle))
        if not (child := os.fork()):
            gc.collect()
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        assert (get(), list(map(id, wire._idle))) == (DATA, before)


def test_direct_requests_check_the_certificate_and_resume(store, signed):
    with Store(0, None, tls=signed[0]) as secure:
        options = {**secure.options, "client_kwargs": {"verify": signed[1]}}
        secure.log, troubles = [], ["cut"]
        secure.fault = lambda request: troubles.pop() if troubles and request.method == "GET" else None
        assert tfio.open(secure.put("b/k", DATA), storage_options=options).read() == DATA
        assert secure.counts["bytes_sent"] == len(DATA)
        assert not any("amz-sdk-request" in r.headers for r in secure.log if r.method == "GET")
        with (
            pytest.raises(ssl.SSLCertVerificationError),
            Wire(1, 5).request("GET", f"{secure.endpoint}/b/k", {}),
        ):
            pass

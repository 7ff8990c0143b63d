"""Calls between processes."""

import multiprocessing
import pickle
import socket
import struct
import sys
import time

import pytest
from helpers import eventually

from orchestrator import CheckpointError
from orchestrator.control.link import Link
from orchestrator.control.messages import Join
from orchestrator.control.rpc import (
    Client,
    Endpoint,
    Server,
    allowed_ports,
    background_loop,
    connect,
)

unpickled = []


class Tattletale:
    def __reduce__(self):
        return note, ()


def note():
    unpickled.append(True)


@pytest.fixture
def server():
    """It notes each request, and answers one that is text with that in upper case."""

    def on_request(connection, number, request):
        server.heard.append(request)
        if number and isinstance(request, str):
            connection.write(pickle.dumps(request.upper()), number)

    server = Server(background_loop(), on_request)
    server.heard, server.endpoint = [], server.listen("127.0.0.1")
    yield server
    server.close().result()


def test_large_and_small_messages_keep_their_order(server):
    client, sizes = Client(connect(server.endpoint)), [1, 20 << 20, 0, 3]
    for size in sizes:
        client.send("x" * size)
    assert client.call("y" * (9 << 20)).result(60) == "Y" * (9 << 20)
    assert [*map(len, server.heard)] == [*sizes, 9 << 20]


def test_nothing_is_unpickled_without_the_secret(server):
    host, port, data = server.endpoint.host, server.endpoint.port, pickle.dumps(Tattletale())
    with pytest.raises(ConnectionError, match="secret"):
        connect(Endpoint(host, port, "another job's"))
    with socket.create_connection((host, port), 30) as plain, pytest.raises((OSError, EOFError)):
        plain.sendall(struct.pack("!QQ", len(data), 0) + data)
        while plain.recv(1024):
            pass
        raise EOFError
    assert not unpickled and server.endpoint.secret not in repr(server.endpoint)
    assert Client(connect(server.endpoint)).call("still here").result(60) == "STILL HERE"


def test_a_client_that_stops_reading_holds_up_no_other(server):
    with connect(server.endpoint) as frozen:
        data = pickle.dumps("x" * (32 << 20))
        frozen.sendall(struct.pack("!QQ", len(data), 1) + data)
        eventually(lambda: server.heard)
        assert Client(connect(server.endpoint)).call("next").result(60) == "NEXT"


def test_a_forked_child_does_not_keep_a_connection_open(server):
    connected = connect(server.endpoint)
    assert Client(connected).call("hello").result(60) == "HELLO"
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(connected.fileno() != -1)
    )
    child.start()
    child.join()
    assert child.exitcode == 0 and connected.fileno() != -1


def test_a_coordinator_that_is_silent_gone_or_out_of_reach_is_an_error(server):
    link, message = Link.to(server.endpoint, 0), Join(0, 0, "", 1, ())
    with pytest.raises(CheckpointError, match="has not answered for 0.1 s"):
        link.request(message, 0.1)
    server.close().result()
    with pytest.raises(CheckpointError, match="the coordinator is gone"):
        link.request(message, 60)
    with pytest.raises(CheckpointError, match="out of reach.*firewall.*ORCHESTRATOR_PORTS"):
        Link.to(server.endpoint, 0)


@pytest.mark.parametrize("text", ["29600-29601", " 29600 - 29601\n", "29600:29601"])
def test_ports_as_people_write_them(monkeypatch, text):
    monkeypatch.setenv("ORCHESTRATOR_PORTS", text)
    assert [*allowed_ports()] == [29600, 29601]


@pytest.mark.parametrize("text", ["0", "70000", "9-8", "many", "1,2"])
def test_other_ports_are_refused(monkeypatch, text):
    monkeypatch.setenv("ORCHESTRATOR_PORTS", text)
    with pytest.raises(CheckpointError, match="must be a port, or a range"):
        allowed_ports()


def test_the_programs_default_time_out_does_not_apply(server):
    socket.setdefaulttimeout(0.01)
    try:
        clients = Client(server.socket_pair()), Client(connect(server.endpoint))
    finally:
        socket.setdefaulttimeout(None)
    time.sleep(0.1)
    assert [client.call("a").result(10) for client in clients] == ["A", "A"]
